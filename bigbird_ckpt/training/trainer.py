"""Runs a task from files to results, resuming wherever its folder left off."""

import contextlib
import logging
import zlib
from pathlib import Path
from typing import Any

import keras

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.files.paths import local_path
from bigbird_ckpt.files.writing import write_atomically, write_json
from bigbird_ckpt.pretrained.archive import newest_archive
from bigbird_ckpt.pretrained.loading import load_source
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import checkpoints, export, inference, loop, run_folder, settings, steps
from bigbird_ckpt.training.layout import Layout
from bigbird_ckpt.training.task import Evaluation, Params, Task

RESULTS_VERSION = 1

_log = logging.getLogger(__name__)


def run(task: Task, params: Params) -> dict[str, float] | None:
    """Trains, evaluates and exports as `params`, over the flags' defaults, says.

    Settings, data and checkpoints are all checked before anything is written.

    Returns:
        The content of `eval_results.json` with `do_eval`, in the chief worker, and otherwise None.
    """
    params = flag_table.completed(task.name, settings.plain(as_flags(params)))
    settings.check_request(params)
    folder = local_path(params["output_dir"], "output_dir").absolute()
    settings.check_folder(folder)
    layout = Layout.from_params(params)
    params |= {"replicas": layout.copies}  # with which the batch grows
    lock = run_folder.locked(folder) if layout.is_chief else contextlib.nullcontext()
    with lock, layout.watching_workers():
        return _Run(task, params, folder, layout).finish()


class _Run:
    """A run whose settings, vocabulary and starting point are settled."""

    def __init__(self, task: Task, params: Params, folder: Path, layout: Layout) -> None:
        self.task, self.folder, self.layout = task, folder, layout
        self.train_split, self.eval_split = (
            Split(params["data_dir"], name, task.columns(params), task.plain_text)
            if params[wanted]
            else None
            for name, wanted in (("train", "do_train"), (task.eval_split, "do_eval"))
        )
        self.checkpoint, self.source = newest_archive(folder / "checkpoints"), None
        if self.checkpoint:
            params = settings.from_checkpoint(task, params, self.checkpoint)
        elif params["init_checkpoint"]:
            self.source = open_source(params["init_checkpoint"])
            params = settings.from_source(task, params, self.source)
        elif not self.train_split:
            raise ValueError(
                f"{folder} holds no checkpoint to evaluate or export; "
                "give --do_train or --init_checkpoint."
            )
        settings.check_model(task, params)
        if self.train_split:
            found = task.survey(self.train_split, self.eval_split, params)
            params = settings.with_derived(params, found)
        if self.checkpoint:
            settings.check_same_run(self.checkpoint, task.name, params)
        self.vocabulary = self._vocabulary(params)
        known = self.checkpoint.manifest["params"] if self.checkpoint else {}
        rows = (self.source.params if self.source else known).get("vocab_size")
        params = settings.with_vocabulary(params, self.vocabulary, rows)
        self.params = {**params, "vocab_model_file": str(folder / self.vocabulary.file_name)}
        self.position = checkpoints.Position()

    def _vocabulary(self, params: Params) -> Vocabulary:
        if vocabulary := settings.existing_vocabulary(self.checkpoint or self.source, params):
            return vocabulary
        assert self.train_split is not None
        _log.info("Training a vocabulary on %s.", self.train_split)
        return Vocabulary.train(self.task.texts(self.train_split, params), params["vocab_size"])

    def finish(self) -> dict[str, float] | None:
        task, params, results = self.task, self.params, None
        layout = self.layout if self.train_split else self.layout.unsplit()
        with layout.scope():
            model = steps.build_model(task, params)
        if params["do_export"]:
            export.check(model, params, self.folder)
        train_examples, eval_examples = (
            split and task.tokenize(split, self.vocabulary, params)
            for split in (self.train_split, self.eval_split)
        )
        if train_examples:
            self._train(model, train_examples)
        else:
            self._restore(model, checkpoints.named_state(model))
        if layout.ranks.size > 1 and (eval_examples or params["do_export"]):
            model = steps.moved(task, params, model, layout := layout.unsplit())
        if eval_examples:
            results = self._evaluate(model, eval_examples, layout)
        if params["do_export"] and layout.is_chief:
            model = steps.moved(task, params, model, Layout()) if layout.strategy else model
            export.export(task, model, self.vocabulary, params, self.position.step, self.folder)
        layout.of_workers(0)  # a worker that left early would look lost to the others
        return results

    def _restore(self, model: keras.layers.Layer, state: dict[str, keras.Variable]) -> None:
        if self.checkpoint:
            self.position = checkpoints.restore(self.checkpoint, state)
            _log.info("Restored step %d from %s.", self.position.step, self.checkpoint.path)
        elif self.source:
            report = load_source(model, self.source, self.task.unfit(self.source, self.params))
            _log.info("%s: %s.", self.source.path, report)

    def _train(self, model: keras.layers.Layer, examples: Examples) -> None:
        task, params, folder, layout = self.task, self.params, self.folder, self.layout
        train_step = steps.TrainStep(task, model, params, layout)
        state = checkpoints.named_state(model, train_step.optimizer)
        self._restore(model, state)
        self._check_workers_agree(examples)
        if self.checkpoint and self.checkpoint.manifest["data_fingerprint"] != examples.fingerprint:
            _log.warning("The training examples differ from those of %s.", self.checkpoint.path)
        if self.position.step >= params["num_train_steps"]:
            _log.info("Training is complete; raise --num_train_steps to go on.")
            return
        writer = checkpoints.CheckpointWriter(
            folder / "checkpoints" if layout.is_chief else None,
            *(state, self.vocabulary, task.name, params, examples.fingerprint),
        )
        if layout.is_chief:
            with write_atomically(folder / self.vocabulary.file_name) as file:
                file.write(self.vocabulary.serialized)
            write_json(folder / task.config_file, params)
            checkpoints.set_aside_after(folder / "checkpoints", self.position.step)
        self.position = loop.train(train_step, examples, self.position, writer, folder / "logs")

    def _check_workers_agree(self, examples: Examples) -> None:
        names = flag_table.names_in("Architecture", "Attention", "Optimization")
        names += ["seed", "save_checkpoints_steps", "max_encoder_length", "tensor_parallel_size"]
        own: dict[str, Any] = {
            "checkpoints; give all the same --output_dir, on a disk that they share": self.position,
            "data; give all the same files": examples.fingerprint,
            "flags; give all the same command": [self.params[name] for name in names],
        }
        codes = self.layout.of_workers(*(zlib.crc32(repr(x).encode()) for x in own.values()))
        for cause, column in zip(own, codes.T, strict=True):
            if len(set(column)) > 1:
                raise ValueError(f"The workers have different {cause}.")

    def _evaluate(
        self, model: keras.layers.Layer, examples: Examples, layout: Layout
    ) -> dict[str, float] | None:
        assert self.eval_split is not None
        self._check_workers_agree(examples)
        scores = inference.score(self.task, model, examples, self.params, layout)
        if not layout.is_chief:
            return None
        evaluation = Evaluation(scores, self.eval_split, self.vocabulary, self.params, self.folder)
        results = self.task.results(evaluation)
        results["examples"] = len(next(iter(scores.values())))
        results |= {"step": self.position.step, "format_version": RESULTS_VERSION}
        write_json(self.folder / "eval_results.json", results)
        return results
