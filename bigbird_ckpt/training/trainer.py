"""Runs a task from files to results, resuming wherever its folder left off."""

import logging
import math
from pathlib import Path

import numpy as np

from bigbird_ckpt.core import flag_table
from bigbird_ckpt.core.files import local_path, write_atomically, write_json
from bigbird_ckpt.core.vocabulary import Vocabulary
from bigbird_ckpt.data.batches import training_batches
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.data.readers import Split
from bigbird_ckpt.pretrained.archive import Archive, list_archives
from bigbird_ckpt.pretrained.loading import load_source
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.recompute.policy_options import as_flags
from bigbird_ckpt.training import checkpoints, export, inference, settings, steps
from bigbird_ckpt.training.progress import progress
from bigbird_ckpt.training.task import Evaluation, Params, Task

RESULTS_VERSION = 1

_log = logging.getLogger(__name__)


def run(task: Task, params: Params) -> dict[str, float] | None:
    """Trains, evaluates and exports as `params`, a full dictionary of flags, says.

    Settings, data and checkpoints are all checked before anything is written.

    Returns:
        The content of `eval_results.json` with `do_eval`, and otherwise None.
    """
    params = flag_table.completed(task.name, as_flags(params))
    settings.check_request(params)
    folder = local_path(params["output_dir"], "output_dir").absolute()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"output_dir {str(folder)!r} is not a folder; choose another.")
    if params["do_export"]:
        export.check_destination(folder / "export")
    train_split, eval_split = (
        Split(params["data_dir"], name, task.plain_text) if params[wanted] else None
        for name, wanted in (("train", "do_train"), (task.eval_split, "do_eval"))
    )
    saved = list_archives(folder / "checkpoints")
    checkpoint = Archive(saved[-1]) if saved else None
    if checkpoint:
        params = settings.from_checkpoint(task, params, checkpoint)
        settings.check_same_run(checkpoint, task.name, params)
    elif not train_split and not params["init_checkpoint"]:
        raise ValueError(
            f"{folder} holds no checkpoint to evaluate or export; "
            "give --do_train or --init_checkpoint."
        )

    source = None
    if not checkpoint and params["init_checkpoint"]:
        source = open_source(params["init_checkpoint"])
        params = settings.from_source(task, params, source)
    settings.check_model(task, params)
    vocabulary = settings.existing_vocabulary(checkpoint or source, params)
    if vocabulary is None:
        assert train_split is not None
        _log.info("Training a vocabulary on %s.", train_split)
        vocabulary = Vocabulary.train(task.texts(train_split, params), params["vocab_size"])
    vocabulary_file = folder / vocabulary.file_name
    known = checkpoint.manifest["params"] if checkpoint else source.params if source else {}
    params = settings.with_vocabulary(params, vocabulary, known.get("vocab_size"))
    params = {**params, "vocab_model_file": str(vocabulary_file)}

    model = steps.build_model(task, params)
    train_step = steps.TrainStep(task, model, params) if train_split else None
    state = checkpoints.named_state(model, train_step.optimizer if train_step else None)
    position = checkpoints.Position()
    if checkpoint:
        position = checkpoints.restore(checkpoint, state)
        _log.info("Restored step %d from %s.", position.step, checkpoint.path)
    elif source:
        _log.info("%s: %s.", params["init_checkpoint"], load_source(model, source))
    train_store = task.tokenize(train_split, vocabulary, params) if train_split else None
    eval_store = task.tokenize(eval_split, vocabulary, params) if eval_split else None

    if train_step and train_store:
        if checkpoint and checkpoint.manifest["data_fingerprint"] != train_store.fingerprint:
            _log.warning("The training examples differ from those of %s.", checkpoint.path)
        if position.step >= params["num_train_steps"]:
            _log.info("Training is complete; raise --num_train_steps to go on.")
        else:
            with write_atomically(vocabulary_file) as file:
                file.write(vocabulary.serialized)
            write_json(folder / task.config_file, params)
            writer = checkpoints.CheckpointWriter(
                folder / "checkpoints",
                state,
                vocabulary,
                task.name,
                params,
                train_store.fingerprint,
            )
            position = _train(train_step, train_store, position, writer, folder / "logs", params)
    results = None
    if eval_split and eval_store:
        scores = inference.score(task, model, eval_store, params)
        results = task.results(Evaluation(scores, eval_split, vocabulary, params, folder))
        results["examples"] = len(next(iter(scores.values())))
        results |= {"step": position.step, "format_version": RESULTS_VERSION}
        write_json(folder / "eval_results.json", results)
    if params["do_export"]:
        export.export(task, model, vocabulary, params, position.step, folder / "export")
        _log.info("Exported step %d to %s.", position.step, folder / "export")
    return results


def _train(
    train_step: steps.TrainStep,
    store: Examples,
    position: checkpoints.Position,
    writer: checkpoints.CheckpointWriter,
    log_dir: Path,
    params: Params,
) -> checkpoints.Position:
    size, count = params["train_batch_size"], params["gradient_accumulation_steps"]
    last_step = params["num_train_steps"]
    stream = iter(training_batches(store, size, params["seed"], position.examples_seen))
    with progress(log_dir, position.step, last_step) as report:
        for step in range(position.step + 1, last_step + 1):
            batches = [next(stream) for _ in range(count)]
            learning_rate = float(train_step.schedule(step - 1))
            loss = train_step(batches)
            if not math.isfinite(loss):
                raise checkpoints.diverged(f"the loss is {loss}", step)
            position = checkpoints.Position(step, position.examples_seen + size * count)
            tokens = sum(int(np.count_nonzero(batch[0] != params["pad_id"])) for batch in batches)
            report(step, loss, learning_rate, tokens)
            if step % params["save_checkpoints_steps"] == 0 or step == last_step:
                writer.save(position)
    return position
