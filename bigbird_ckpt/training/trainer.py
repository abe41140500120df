"""Runs a task from files to results, resuming wherever its folder left off."""

import contextlib
import dataclasses
import logging
import os
import zlib
from pathlib import Path
from typing import Any

import keras

from bigbird_ckpt.config.fields import Params, Resume
from bigbird_ckpt.config.flag_table import warn_of_near_misses
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.files.paths import local_path
from bigbird_ckpt.files.writing import write_json
from bigbird_ckpt.pretrained import archive
from bigbird_ckpt.recompute.runtime import heap
from bigbird_ckpt.training import (
    allocator,
    flag_checks,
    inference,
    inheritance,
    loop,
    resolution,
    resuming,
)
from bigbird_ckpt.training.resolution import Job, TokenizedSplit
from bigbird_ckpt.training.sizing import footprint, limit
from bigbird_ckpt.training.stepping import devices, steps
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.storage import checkpoints, export, run_folder
from bigbird_ckpt.training.task import Evaluation, Results, Task

RESULTS_VERSION = 1

_EVALUATION_FILE, _VALIDATION_FILE = "eval_results.json", "validation_results.json"

_log = logging.getLogger(__name__)


def run(task_class: type[Task], params: Params, is_command: bool = False) -> Results | None:
    """Trains, evaluates and exports as `params`, over the flags' defaults, says.

    Settings, data and checkpoints are all checked before anything is written. `is_command` says
    that the flags were typed for this run, so that one without effect is refused.

    Returns:
        In the chief worker, the content of `eval_results.json` with `do_eval`, or else that of
        `validation_results.json` if the run validates. Otherwise None.
    """
    params = {n: os.fspath(x) if isinstance(x, os.PathLike) else x for n, x in params.items()}
    settings = Settings.from_flags(params, task_class.name)
    warn_of_near_misses(settings.params)
    flag_checks.check_request(settings)
    folder = local_path(str(settings.run.output_dir), "output_dir").absolute()
    flag_checks.check_folder(folder)
    layout = Layout.from_settings(settings.devices)
    lock = run_folder.locked(folder) if layout.is_chief else contextlib.nullcontext()
    with lock, layout.watching_workers():
        settings = settings.replace(replicas=layout.copies)
        job = resolution.resolve(task_class, settings, folder, is_command)
        devices.report_devices(layout.strategy)
        return _Run(job, folder, layout).run()


class _Run:
    """The phases of one run. Each lets go of its memory before the next begins."""

    def __init__(self, job: Job, folder: Path, layout: Layout) -> None:
        self.job, self.folder = job, folder
        self.layout = layout if job.train else layout.unsplit()
        self.task, self._guard = limit.within_limit(job.task, self.layout)
        self.position = checkpoints.Position()
        footprint.choose_allocator(self.task.settings)

    def run(self) -> Results | None:
        with self._guard.watching() if self._guard else contextlib.nullcontext():
            return self._run_phases()

    def _run_phases(self) -> Results | None:
        job, task, layout = self.job, self.task, self.layout
        exports = task.settings.run.do_export
        self._check_files()
        if job.checkpoint:
            self._check_stored_run(job.checkpoint)
        if job.train:
            footprint.compile_ahead(task, job.train.examples, layout)
        with layout.scope(), allocator.unpooled():
            model = task.build_model()
        if exports:
            export.check(task, model, self.folder)
        if job.train:
            self._train(model, job.train)
        else:
            self._restore(model, checkpoints.named_state(model))
        self._restore_best(model)
        heap.release()
        results = self._report_validation()
        if layout.ranks.size > 1 and (job.evaluation or exports):
            model = steps.copy_to(layout := layout.unsplit(), task, model)
        if job.evaluation:
            self._check_workers_agree(job.evaluation)
            scorer = inference.Scorer(task, model, layout)
            with footprint.allocation(task.settings):
                results = self._evaluate(scorer, job.evaluation, self.folder)
            self._write_results(_EVALUATION_FILE, results)
        if exports and layout.is_chief:
            model = steps.copy_to(Layout(), task, model) if layout.strategy else model
            heap.release()
            export.export(task, model, job.vocabulary, self.position.best_step, self.folder)
        layout.of_workers(0)  # a worker that left early would look lost to the others
        if results and layout.is_chief:
            task.review(results)
        return results if layout.is_chief else None

    def _check_files(self) -> None:
        job, names = self.job, []
        if job.train:
            names += [self.task.config_file, *[_VALIDATION_FILE] * bool(job.validation)]
            if not job.checkpoint:
                run_folder.check_vocabulary(self.folder, job.vocabulary)
        if job.evaluation:
            names += filter(None, [_EVALUATION_FILE, self.task.answers_file])
        run_folder.check_replaceable(self.folder, names)

    def _check_stored_run(self, checkpoint: archive.Archive) -> None:
        """Refuses a command whose model, data or flags the stored run would ignore."""
        settings, split = self.task.settings, self.job.train
        position = checkpoints.position_of(checkpoint)
        has_ended = bool(split and loop.why_complete(position, settings.optimizer))
        with allocator.unpooled():
            resuming.check_same_start(checkpoint, settings.run, has_ended)
        if split and checkpoint.manifest["data_fingerprint"] != split.examples.fingerprint:
            if has_ended:
                raise ValueError(
                    f"The run in {self.folder} has ended, and its training examples were not those "
                    f"of {split.records}. To train on these, give another --output_dir or make the "
                    "run longer; to only score or export it, give --nodo_train."
                )
            _log.warning("The training examples differ from those of %s.", checkpoint.path)
        if has_ended:
            resuming.check_ended_alike(checkpoint, settings)

    def _restore(self, model: keras.layers.Layer, state: dict[str, keras.Variable]) -> None:
        checkpoint, source = self.job.checkpoint, self.job.source
        with allocator.unpooled():
            if checkpoint:
                self.position = checkpoints.restore(checkpoint, state)
                _log.info("Restored step %d from %s.", self.position.step, checkpoint.path)
            elif source:
                _log.info("%s: %s.", source.path, self.task.load(model, source))

    def _restore_best(self, model: keras.layers.Layer) -> None:
        step = self.position.best_step
        if step != self.position.step:
            self.layout.of_workers(0)  # the chief has written it
            best = archive.Archive(archive.best_path(self.folder / "checkpoints", step))
            with allocator.unpooled():
                checkpoints.restore(best, checkpoints.named_state(model))
            _log.info("Going on with the best model, that of step %d.", step)

    def _train(self, model: keras.layers.Layer, split: TokenizedSplit) -> None:
        job, task, folder, layout = self.job, self.task, self.folder, self.layout
        with allocator.unpooled():
            train_step = steps.TrainStep(task, model, layout)
        state = checkpoints.named_state(model, train_step.optimizer)
        self._restore(model, state)
        self._check_workers_agree(split)
        fingerprint = split.examples.fingerprint
        cause = loop.why_complete(self.position, task.settings.optimizer)
        validation, validation_fingerprint = None, None
        if held_out := job.validation:
            scorer = inference.Scorer(task, model, layout)
            validation = loop.Validation(
                job.steps_per_epoch, lambda: self._evaluate(scorer, held_out, None)
            )
            validation_fingerprint = held_out.examples.fingerprint
            self._rescore_best(model, validation, validation_fingerprint)
        if cause:
            _log.info("%s", cause)
            return
        if not validation:  # an earlier best epoch could never be beaten
            self.position = dataclasses.replace(self.position, best=None, epochs_since_best=0)
        writer = checkpoints.CheckpointWriter(
            folder / "checkpoints" if layout.is_chief else None,
            *(state, job.vocabulary, task, fingerprint, validation_fingerprint, job.ledger),
            frozen=checkpoints.frozen_names(model),
        )
        if layout.is_chief:
            write_json(folder / task.config_file, dict(task.settings.params))
            checkpoints.set_aside_after(folder / "checkpoints", self.position.step)
        with footprint.allocation(task.settings):
            self.position = loop.train(
                train_step, split.examples, self.position, writer, folder / "logs", validation
            )

    def _rescore_best(
        self, model: keras.layers.Layer, validation: loop.Validation, fingerprint: str
    ) -> None:
        """Gives the best epoch the figures of the present validation examples, if they are new."""
        checkpoint, best = self.job.checkpoint, self.position.best
        if (
            not (checkpoint and best)
            or checkpoint.manifest.get("validation_fingerprint") == fingerprint
        ):
            return
        self._restore_best(model)
        with footprint.allocation(self.task.settings):
            best = checkpoints.Best(best.step, validation.evaluate())
        self.position = dataclasses.replace(self.position, best=best)
        if best.step != self.position.step:
            with allocator.unpooled():
                checkpoints.restore(checkpoint, checkpoints.named_state(model))

    def _check_workers_agree(self, split: TokenizedSplit) -> None:
        params = self.task.settings.params
        rules = Resume.FIXED, Resume.KEPT, Resume.OPTIMIZER, Resume.SCHEDULE
        names = inheritance.names_marked(self.task.name, params, *rules)
        names += ["seed", "eval_batch_size", "tensor_parallel_size"]
        names += ["save_checkpoints_steps", "save_checkpoints_secs"]
        compared: dict[str, Any] = {
            "checkpoints; give all the same --output_dir, on a disk that they share": (
                self.position.step,
                self.position.examples_seen,
            ),
            "data; give all the same files": split.examples.fingerprint,
            "flags; give all the same command": [params.get(n) for n in names],
        }
        codes = self.layout.of_workers(*(zlib.crc32(repr(x).encode()) for x in compared.values()))
        for cause, column in zip(compared, codes.T, strict=True):
            if len(set(column)) > 1:
                raise ValueError(f"The workers have different {cause}.")

    def _evaluate(
        self, scorer: inference.Scorer, split: TokenizedSplit, folder: Path | None
    ) -> Results:
        scores, chiefs_folder = scorer(split.examples), folder if self.layout.is_chief else None
        results = self.task.results(
            Evaluation(scores, split.records, self.job.vocabulary, chiefs_folder)
        )
        count = results.get("examples", len(next(iter(scores.values()))))
        return (
            results
            | {"examples": count}
            | ({"trained_examples": count} if split.is_trained_on else {})
        )

    def _report_validation(self) -> Results | None:
        if not (self.job.validation and self.position.best):
            return None
        results = dict(self.position.best.results)
        self._write_results(_VALIDATION_FILE, results)
        return results

    def _write_results(self, name: str, results: Results) -> None:
        results |= {"step": self.position.best_step, "format_version": RESULTS_VERSION}
        if self.layout.is_chief:
            write_json(self.folder / name, results)
