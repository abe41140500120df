"""Saves and restores all that a run needs to go on as if it had never stopped."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

from bigbird_ckpt.data.holdout import Ledger
from bigbird_ckpt.layers.lora import adapted_layers, base_weights
from bigbird_ckpt.pretrained import archive
from bigbird_ckpt.pretrained.loading import assign_each, weights_by_path
from bigbird_ckpt.recompute.runtime.shards import read_whole
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.storage import run_folder
from bigbird_ckpt.training.task import Results, Task

_log = logging.getLogger(__name__)
_RANDOM, _LOSS_SCALE = "random/", "loss_scale/"
_TRAINED, _HELD_OUT = "documents/trained", "documents/held_out"


@dataclasses.dataclass(frozen=True)
class Best:
    """The step with the best validation results so far."""

    step: int
    results: Results


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a run has come: updates made, training examples drawn, and epochs validated."""

    step: int = 0
    examples_seen: int = 0
    best: Best | None = None
    epochs_since_best: int = 0

    @property
    def best_step(self) -> int:
        """The step whose weights the run stands for."""
        return self.best.step if self.best else self.step


@dataclasses.dataclass(frozen=True)
class CheckpointWriter:
    """Writes the checkpoints of one run into `folder`, keeping only the newest and their best.

    A worker that does not write has no folder. It still takes part in joining split variables.
    The variables named in `frozen` are written once, into a file of their own.
    """

    folder: Path | None
    variables: Mapping[str, keras.Variable]
    vocabulary: Vocabulary
    task: Task
    data_fingerprint: str
    validation_fingerprint: str | None = None
    ledger: Ledger | None = None
    frozen: Sequence[str] = ()

    def save(self, position: Position) -> None:
        """Raises `ValueError`, and writes no checkpoint, if any value is not finite."""
        folder, names = self.folder, [n for n in self.variables if n not in self.frozen]
        files = []
        if position.best and position.best.step == position.step:
            files.append((archive.best_path, [n for n in names if n.startswith(archive.WEIGHTS)]))
        files.append((archive.archive_path, names))
        if folder is None:
            for _, members in files:
                collections.deque(self._arrays(members, position), maxlen=0)
            return
        manifest = {
            **dataclasses.asdict(position),
            "task": self.task.name,
            "params": dict(self.task.settings.params),
            "data_fingerprint": self.data_fingerprint,
            "validation_fingerprint": self.validation_fingerprint,
        }
        ledger = self.ledger
        documents = [(_TRAINED, ledger.trained), (_HELD_OUT, ledger.held_out)] if ledger else []
        run_folder.keep_vocabulary(folder.parent, self.vocabulary)
        if self.frozen:
            arrays = self._arrays(self.frozen, position)
            manifest["frozen"] = archive.keep_frozen(folder, arrays, self.vocabulary)
        for path_of, members in files:
            arrays = itertools.chain(self._arrays(members, position), documents)
            archive.write_archive(path_of(folder, position.step), arrays, manifest, self.vocabulary)
        archive.prune(folder, self.task.settings.run.keep_checkpoint_max)

    def _arrays(self, names: Sequence[str], position: Position) -> Iterator[tuple[str, np.ndarray]]:
        for name in names:
            value = read_whole(self.variables[name])
            if not np.isfinite(value).all():
                raise diverged(f"{name} is not finite", position.step)
            yield name, value


def frozen_names(model: keras.layers.Layer) -> list[str]:
    """Names the weights that LoRA leaves alone, as `named_state` does, if the model has LoRA."""
    if not adapted_layers(model):
        return []
    frozen = {id(weight) for weight in base_weights(model) if not weight.trainable}
    return [name for name, weight in named_state(model).items() if id(weight) in frozen]


def read_ledger(checkpoint: archive.Archive) -> Ledger | None:
    """Returns the documents that a checkpoint trained on and held out, if it lists them."""
    if _TRAINED not in checkpoint.names:
        return None
    return Ledger(checkpoint.read(_TRAINED), checkpoint.read(_HELD_OUT))


def set_aside_after(folder: Path, step: int) -> None:
    """Renames the damaged checkpoints after `step`, or they would count as the newest."""
    for path in archive.list_archives(folder):
        if archive.step_of(path) > step:
            path.replace(path.with_name(f"{path.name}.damaged"))


def diverged(symptom: str, step: int) -> ValueError:
    return ValueError(
        f"Training diverged at step {step}: {symptom}. Earlier checkpoints are intact; "
        "run again with a lower --learning_rate."
    )


def named_state(
    model: keras.layers.Layer, optimizer: keras.optimizers.Optimizer | None = None
) -> dict[str, keras.Variable]:
    """Returns the variables to save, under names that no recompute policy changes.

    Without an optimizer, that is the weights alone.
    """
    state = {archive.WEIGHTS + path: weight for path, weight in weights_by_path(model).items()}
    if optimizer is None:
        return state
    # The states of seed generators have no unique paths, but their order is stable.
    weights = {id(weight) for weight in model.weights}
    seeds = [variable for variable in model.variables if id(variable) not in weights]
    state |= {f"{_RANDOM}{index}": variable for index, variable in enumerate(seeds)}
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    slots = {id(variable) for variable in inner.variables}
    for variable in optimizer.variables:
        state[("optimizer/" if id(variable) in slots else _LOSS_SCALE) + variable.name] = variable
    return state


def restore(checkpoint: archive.Archive, variables: Mapping[str, keras.Variable]) -> Position:
    """Assigns `variables`, one at a time, and returns the run's position.

    Only the loss scale and the dropout state may be absent, since other settings have none.
    """
    stored = set(checkpoint.names)
    missing = [name for name in variables if name not in stored]
    for name in missing:
        if not name.startswith((_RANDOM, _LOSS_SCALE)):
            raise ValueError(
                f"{checkpoint.path} has no {name}, so it is another model's; "
                "choose another --output_dir."
            )
    if missing:
        _log.warning("%s has no %s; that state starts afresh.", checkpoint.path, ", ".join(missing))
    present = {name: variable for name, variable in variables.items() if name in stored}
    assign_each(present, checkpoint.read, checkpoint.path)
    return position_of(checkpoint)


def position_of(checkpoint: archive.Archive) -> Position:
    """Returns how far the run had come when it wrote a checkpoint."""
    manifest = checkpoint.manifest
    best = Best(**manifest["best"]) if manifest.get("best") else None
    since = manifest.get("epochs_since_best", 0)
    return Position(manifest["step"], manifest["examples_seen"], best, since)
