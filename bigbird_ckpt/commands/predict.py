"""`bigbird-ckpt predict`: answers for new documents, from a run or a published model."""

import json
from collections.abc import Iterator

from bigbird_ckpt.commands.documents import Documents, checked_files, model_origin, report_written
from bigbird_ckpt.commands.table import PREDICTION_OVERRIDES
from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.commands import DocumentSettings
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.run import DataSettings
from bigbird_ckpt.data.formats.writers import Row, writer_for
from bigbird_ckpt.data.records import Reading
from bigbird_ckpt.files.writing import write_atomically
from bigbird_ckpt.tasks.loading import load_trained
from bigbird_ckpt.training.prediction import Predictor
from bigbird_ckpt.training.stepping.devices import report_devices

FORMAT_VERSION = 1


def run(params: Params) -> None:
    """Writes an answer for each document of `input_file`, in order.

    Every document is checked before the first is answered, and `output_file` appears only whole.
    """
    flag_table.check_values(params)
    options, data = DocumentSettings.from_params(params), DataSettings.from_params(params)
    source, target = checked_files(options, data)
    writer = target and writer_for(target)
    given = {name: params[name] for name in PREDICTION_OVERRIDES if params.get(name) is not None}
    task, model, vocabulary = load_trained(model_origin(options), given)
    columns = dict(task.input_columns())
    if data.text_column is not None:  # which then has to be there
        columns[next(iter(columns))] = [data.text_column]
    reading = Reading(columns, data.encoding, task.counts_characters)
    documents = Documents(source, reading, options.id_column)
    report_devices()
    answers = Predictor(task, model, vocabulary).answers(documents)

    is_table = bool(writer and writer.is_table)
    version = task.table_version if is_table else FORMAT_VERSION

    def rows() -> Iterator[Row]:
        for number, (record, answer) in enumerate(answers, 1):
            key = documents.table_key(record, number) if is_table else documents.key(record)
            for row in task.table_rows(answer) if is_table else [answer]:
                if clash := key.keys() & {*row, "format_version"}:
                    raise ValueError(
                        f"The answers have a {clash.pop()!r} too; rename that id column."
                    )
                yield {**key, **row, "format_version": version}

    if not (target and writer):
        for row in rows():
            print(json.dumps(row))  # ASCII, which every terminal and pipe can take.
        return
    with write_atomically(target) as file:
        writer.write(
            file, rows(), [options.id_column or "id", *task.table_columns, "format_version"]
        )
    report_written("answers", target)
