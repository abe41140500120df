"""Running any block of layers in tiles, and saying what was done with it."""

import collections
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Computation, NotTileable
from bigbird_ckpt.recompute.graphs.reading import fingerprint, read_graph
from bigbird_ckpt.recompute.graphs.stages import Stages, divide
from bigbird_ckpt.recompute.graphs.tracing import Trace, trace
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.structures import tensors_in
from bigbird_ckpt.recompute.tiling.programs import TiledProgram
from bigbird_ckpt.recompute.tiling.tiles import check_tile_size

_COMPILED_SHAPES = 4  # for each block; its further shapes run on TensorFlow's ordinary kernels
_KEPT_PROGRAMS = 32
_MANY_PAIRS = 2**22
_NO_PRODUCT = "it has no attention, and no matrix product over positions"


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The choice of tiles over whole recomputation. A `tile_size` of None suits the device."""

    tile_size: int | None = None

    @classmethod
    def from_arguments(
        cls, granularity: str = "full", tile_size: int | None = None
    ) -> "Tiling | None":
        """Checks the two public arguments, and returns None for whole recomputation."""
        if granularity not in ("full", "tiled"):
            raise ValueError(f"granularity must be 'full' or 'tiled', not {granularity!r}.")
        check_tile_size("tile_size", tile_size)
        if granularity == "full" and tile_size is not None:
            raise ValueError("tile_size has no effect unless granularity is 'tiled'.")
        return cls(tile_size and int(tile_size)) if granularity == "tiled" else None

    def to_arguments(self) -> dict[str, Any]:
        """Returns the public arguments, as a saved config holds them."""
        return {"granularity": "tiled", "tile_size": self.tile_size}


@dataclasses.dataclass(frozen=True)
class BlockReport:
    """What was done with one block when it last ran in training.

    Attributes:
        name: The block's layer, or its first and last.
        granularity: "tiled", or "full" if the block was recomputed whole.
        attentions: How many attention computations ran in tiles.
        reason: Why it was not tiled, or what it holds whole although it was. Empty if neither.
    """

    name: str
    granularity: str
    attentions: int = 0
    reason: str = ""

    def __str__(self) -> str:
        if self.granularity == "full":
            return f"{self.name}: recomputed whole, because {self.reason}."
        count = f"{self.attentions or 'no'} attention{'s' * (self.attentions > 1)}"
        return f"{self.name}: tiled, with {count}. {self.reason}".strip()


@dataclasses.dataclass
class _History:
    reports: dict[str, BlockReport] = dataclasses.field(default_factory=dict)
    compiled: dict[str, set[str]] = dataclasses.field(default_factory=dict)


_HISTORIES: weakref.WeakKeyDictionary[keras.layers.Layer, _History] = weakref.WeakKeyDictionary()
_PROGRAMS: collections.OrderedDict[tuple[object, ...], TiledProgram] = collections.OrderedDict()
_LOCK = threading.RLock()


def block_reports(owner: keras.layers.Layer) -> dict[str, BlockReport]:
    """Returns, by name, the reports on the blocks that this layer has run."""
    return _HISTORIES.setdefault(owner, _History()).reports


def program_for(
    traced: Trace,
    into_stages: Callable[[Computation], Stages],
    tile_size: int | None,
    owner: keras.layers.Layer,
    name: str,
) -> TiledProgram:
    """Returns the program for a trace. Equal traces share one, whichever layer they come from."""
    if any(0 in x.shape for x in traced.inputs if x.shape.rank):
        raise NotTileable("one of its inputs is empty")
    shapes = repr([traced.inputs[number].shape for number in sorted(traced.activations)])
    with _LOCK:
        compiled = _HISTORIES.setdefault(owner, _History()).compiled.setdefault(name, set())
        if len(compiled) < _COMPILED_SHAPES:
            compiled.add(shapes)
        options = tile_size, internals.in_xla_context(), shapes in compiled
        graph = traced.graph, traced.inputs, traced.outputs
        key = (fingerprint(*graph), traced.activations, into_stages, *options)
        if key not in _PROGRAMS:
            stages = into_stages(read_graph(*graph, traced.activations))
            _PROGRAMS[key] = TiledProgram(stages, *options)
            if len(_PROGRAMS) > _KEPT_PROGRAMS:
                _PROGRAMS.popitem(last=False)
        _PROGRAMS.move_to_end(key)
        return _PROGRAMS[key]


def _is_long(x: tf.Tensor) -> bool:
    """Tells whether the scores for this input may be large, even without a backward pass."""
    batch, *rest = (x.shape.as_list() if x.shape.rank else []) + [1]
    length = tf.TensorShape(rest[:-2] or rest[:1]).num_elements()
    return length is None or (batch or 1) * length**2 >= _MANY_PAIRS


@internals.unconverted
def run_block(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    name: str,
    training: bool,
    tiling: Tiling | None,
    owner: keras.layers.Layer,
    layers: Sequence[keras.layers.Layer] = (),
) -> Any:
    """Calls a function of Keras layers in tiles if that is asked and possible, or else as a region.

    Args:
        owner: The layer under which the report is filed.
        layers: The layers that `function` calls, if that is not just `owner`.
    """
    needs_gradient = training or internals.is_recording()
    is_worth_it = tiling and (needs_gradient or any(map(_is_long, tensors_in([args, kwargs]))))
    if not (tiling and is_worth_it) or internals.in_symbolic_call() or not may_recompute():
        return run_region(function, args, kwargs, name, training=training)
    try:
        with trace(function, args, kwargs, layers or [owner]) as traced:
            program = program_for(traced, divide, tiling.tile_size, owner, name)
            stages = program.stages
            if not stages.attended and not any(loop.dimensions for loop in stages.loops):
                raise NotTileable(_NO_PRODUCT)
    except NotTileable as obstacle:
        report = BlockReport(name, "full", reason=str(obstacle))
    else:
        report = BlockReport(name, "tiled", len(stages.attended), " ".join(stages.notes))
    if needs_gradient:
        reports = block_reports(owner)
        if report.reason not in ("", _NO_PRODUCT) and reports.get(name) != report:
            warnings.warn(f"Tiled recomputation of {report}", stacklevel=2)
        reports[name] = report
    if report.granularity == "full":
        return run_region(function, args, kwargs, name, training=training)
    return traced.finish(program(traced.values))
