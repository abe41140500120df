"""SQuAD's JSON, in which articles hold paragraphs and those hold questions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bigbird_ckpt.data.formats import json_files
from bigbird_ckpt.data.records import Reading, Record


def read_squad(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields a record for each question of an article, and any other object as it is."""
    articles = json_files.read_wrapped(path, reading, "data") or json_files.read_json(path, reading)
    for record in articles:
        yield from _questions(record, reading) if record.has("paragraphs") else [record]


def _questions(article: Record, reading: Reading) -> Iterator[Record]:
    def objects(name: str, listed: Any) -> list[dict[str, Any]]:
        if not (isinstance(listed, list) and all(isinstance(x, dict) for x in listed)):
            raise article.error(f"{name!r} must be a list of objects, as in SQuAD's files.")
        return listed

    for number, paragraph in enumerate(objects("paragraphs", article.value("paragraphs")), 1):
        context = [("context", paragraph["context"])] if "context" in paragraph else []
        for count, question in enumerate(objects("qas", paragraph.get("qas")), 1):
            place = f"{article.place}, paragraph {number}, question {count}"
            yield reading.record([*context, *question.items()], place)
