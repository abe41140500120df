"""Saves and restores all that a run needs to go on as if it had never stopped."""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import keras
import numpy as np

from bigbird_ckpt.pretrained import archive
from bigbird_ckpt.pretrained.loading import assign_all, weights_by_path
from bigbird_ckpt.recompute.runtime.shards import read_whole
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Params

_log = logging.getLogger(__name__)
_RANDOM, _LOSS_SCALE = "random/", "loss_scale/"


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a run has come: updates made, and training examples drawn."""

    step: int = 0
    examples_seen: int = 0


@dataclasses.dataclass(frozen=True)
class CheckpointWriter:
    """Writes the checkpoints of one run into `folder`, keeping only the newest.

    A worker that does not write has no folder. It still takes part in joining split variables.
    """

    folder: Path | None
    variables: Mapping[str, keras.Variable]
    vocabulary: Vocabulary
    task: str
    params: Params
    data_fingerprint: str

    def save(self, position: Position) -> None:
        """Raises `ValueError`, and writes nothing, if any value is not finite."""
        if self.folder is None:
            collections.deque(self._arrays(position), maxlen=0)
            return
        manifest = {
            **dataclasses.asdict(position),
            "task": self.task,
            "params": dict(self.params),
            "data_fingerprint": self.data_fingerprint,
        }
        path = archive.archive_path(self.folder, position.step)
        archive.write_archive(path, self._arrays(position), manifest, self.vocabulary)
        for old in archive.list_archives(self.folder)[: -self.params["keep_checkpoint_max"]]:
            old.unlink()
        for unfinished in self.folder.glob("ckpt-*.npz.partial"):
            unfinished.unlink()

    def _arrays(self, position: Position) -> Iterator[tuple[str, np.ndarray]]:
        for name, variable in self.variables.items():
            value = read_whole(variable)
            if not np.isfinite(value).all():
                raise diverged(f"{name} is not finite", position.step)
            yield name, value


def set_aside_after(folder: Path, step: int) -> None:
    """Renames the damaged checkpoints after `step`, or they would count as the newest."""
    for path in archive.list_archives(folder):
        if int(path.stem.partition("-")[2]) > step:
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
    """Assigns all of `variables` or none, and returns the run's position.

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
    assign_all(present, checkpoint.read, checkpoint.path)
    return Position(checkpoint.manifest["step"], checkpoint.manifest["examples_seen"])
