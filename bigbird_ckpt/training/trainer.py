"""Runs a task from files to results, resuming wherever its folder left off."""

import contextlib
import logging
import os
import zlib
from pathlib import Path
from typing import Any

import keras

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.model import warn_of_near_misses
from bigbird_ckpt.config.settings import DeviceSettings, Params
from bigbird_ckpt.files.paths import local_path
from bigbird_ckpt.files.writing import write_atomically, write_json
from bigbird_ckpt.pretrained import archive
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.recompute.runtime import heap
from bigbird_ckpt.training import flag_checks, inference, loop, resolution
from bigbird_ckpt.training.resolution import Job, Part
from bigbird_ckpt.training.sizing import footprint, limit
from bigbird_ckpt.training.stepping import devices, steps
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.storage import checkpoints, export, run_folder
from bigbird_ckpt.training.task import Evaluation, Results, Task

RESULTS_VERSION = 1

_log = logging.getLogger(__name__)


def run(kind: type[Task], params: Params) -> Results | None:
    """Trains, evaluates and exports as `params`, over the flags' defaults, says.

    Settings, data and checkpoints are all checked before anything is written.

    Returns:
        In the chief worker, the content of `eval_results.json` with `do_eval`, or else that of
        `validation_results.json` if the run validates. Otherwise None.
    """
    params = {n: os.fspath(x) if isinstance(x, os.PathLike) else x for n, x in params.items()}
    params = flag_table.completed(kind.name, as_flags(params))
    warn_of_near_misses(params)
    flag_checks.check_request(params)
    folder = local_path(params["output_dir"], "output_dir").absolute()
    flag_checks.check_folder(folder)
    layout = Layout.from_settings(DeviceSettings.from_params(params))
    lock = run_folder.locked(folder) if layout.is_chief else contextlib.nullcontext()
    with lock, layout.watching_workers():
        job = resolution.resolve(kind, params | {"replicas": layout.copies}, folder)
        devices.report_devices(layout.strategy)
        return _Run(job, folder, layout).run()


class _Run:
    """The phases of one run. Each lets go of its memory before the next begins."""

    def __init__(self, job: Job, folder: Path, layout: Layout) -> None:
        self.job, self.folder = job, folder
        self.layout = layout if job.train else layout.unsplit()
        self.task = limit.within_limit(job.task, self.layout)
        self.position = checkpoints.Position()
        footprint.choose_allocator(self.task.settings)

    def run(self) -> Results | None:
        job, task, layout = self.job, self.task, self.layout
        exports = task.settings.run.do_export
        if job.train:
            footprint.compile_ahead(task, job.train.examples, layout)
        with layout.scope(), heap.unpooled():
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
            self._write_results("eval_results.json", results)
        if exports and layout.is_chief:
            model = steps.copy_to(Layout(), task, model) if layout.strategy else model
            heap.release()
            export.export(task, model, job.vocabulary, self.position.best_step, self.folder)
        layout.of_workers(0)  # a worker that left early would look lost to the others
        if results and layout.is_chief:
            task.review(results)
        return results if layout.is_chief else None

    def _restore(self, model: keras.layers.Layer, state: dict[str, keras.Variable]) -> None:
        checkpoint, source = self.job.checkpoint, self.job.source
        with heap.unpooled():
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
            with heap.unpooled():
                checkpoints.restore(best, checkpoints.named_state(model))
            _log.info("Going on with the best model, that of step %d.", step)

    def _train(self, model: keras.layers.Layer, part: Part) -> None:
        job, task, folder, layout = self.job, self.task, self.folder, self.layout
        with heap.unpooled():
            train_step = steps.TrainStep(task, model, layout)
        state = checkpoints.named_state(model, train_step.optimizer)
        self._restore(model, state)
        self._check_workers_agree(part)
        fingerprint = part.examples.fingerprint
        if job.checkpoint and job.checkpoint.manifest["data_fingerprint"] != fingerprint:
            _log.warning("The training examples differ from those of %s.", job.checkpoint.path)
        if cause := loop.why_complete(self.position, task.settings.optimizer):
            _log.info("%s", cause)
            return
        writer = checkpoints.CheckpointWriter(
            folder / "checkpoints" if layout.is_chief else None,
            *(state, job.vocabulary, task, fingerprint),
        )
        if layout.is_chief:
            with write_atomically(folder / job.vocabulary.file_name) as file:
                file.write(job.vocabulary.serialized)
            write_json(folder / task.config_file, dict(task.settings.params))
            checkpoints.set_aside_after(folder / "checkpoints", self.position.step)
        validation = None
        if held_out := job.validation:
            scorer = inference.Scorer(task, model, layout)
            validation = loop.Validation(
                job.steps_per_epoch, lambda: self._evaluate(scorer, held_out, None)
            )
        with footprint.allocation(task.settings):
            self.position = loop.train(
                train_step, part.examples, self.position, writer, folder / "logs", validation
            )

    def _check_workers_agree(self, part: Part) -> None:
        names = flag_table.names_in("Architecture", "Attention", "Optimization", "LoRA")
        names += ["seed", "save_checkpoints_steps", "max_encoder_length", "tensor_parallel_size"]
        own: dict[str, Any] = {
            "checkpoints; give all the same --output_dir, on a disk that they share": (
                self.position.step,
                self.position.examples_seen,
            ),
            "data; give all the same files": part.examples.fingerprint,
            "flags; give all the same command": [self.task.settings.params[n] for n in names],
        }
        codes = self.layout.of_workers(*(zlib.crc32(repr(x).encode()) for x in own.values()))
        for cause, column in zip(own, codes.T, strict=True):
            if len(set(column)) > 1:
                raise ValueError(f"The workers have different {cause}.")

    def _evaluate(self, scorer: inference.Scorer, part: Part, folder: Path | None) -> Results:
        scores, own_folder = scorer(part.examples), folder if self.layout.is_chief else None
        results = self.task.results(
            Evaluation(scores, part.records, self.job.vocabulary, own_folder)
        )
        return results | {"examples": results.get("examples", len(next(iter(scores.values()))))}

    def _report_validation(self) -> Results | None:
        if not (self.job.validation and self.position.best):
            return None
        results = dict(self.position.best.results)
        self._write_results("validation_results.json", results)
        return results

    def _write_results(self, name: str, results: Results) -> None:
        results |= {"step": self.position.best_step, "format_version": RESULTS_VERSION}
        if self.layout.is_chief:
            write_json(self.folder / name, results)
