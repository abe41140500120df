"""Sharing one tiled program, and so its compilations, among equal traces."""

import collections
import contextlib
import contextvars
import logging
import threading
import weakref
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Computation, NotTileable
from bigbird_ckpt.recompute.graphs.lookups import has_lookup, mark_lookups
from bigbird_ckpt.recompute.graphs.printing import describe_loops
from bigbird_ckpt.recompute.graphs.rounding import mark_thresholds
from bigbird_ckpt.recompute.graphs.row_order import read_by_rows
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.graphs.tracing import Trace
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.context_variables import holding
from bigbird_ckpt.recompute.tiling.programs import TiledProgram
from bigbird_ckpt.recompute.tiling.spatial_stages import SpatialTiling

_LOGGER = logging.getLogger(__name__)
_COMPILED_SHAPES = 4  # for each block; its further shapes run on TensorFlow's ordinary kernels
_KEPT_PROGRAMS = 32

_SHAPES: weakref.WeakKeyDictionary[keras.layers.Layer, dict[str, set[str]]] = (
    weakref.WeakKeyDictionary()
)
_PROGRAMS: collections.OrderedDict[tuple[object, ...], TiledProgram] = collections.OrderedDict()
_LOCK = threading.RLock()
_SHAPES_ARE_FEW = contextvars.ContextVar("shapes_are_few", default=False)


@contextlib.contextmanager
def compiling_every_shape() -> Iterator[None]:
    """Lifts the limit on a block's compiled shapes, for a caller that rounds its lengths."""
    with holding(_SHAPES_ARE_FEW, True):
        yield


def program_for(
    traced: Trace,
    into_stages: Callable[[Computation], Stages],
    tile_size: int | None,
    owner: keras.layers.Layer,
    name: str,
    into_fallback: Callable[[Computation], Stages] | None = None,
) -> TiledProgram:
    """Returns the program for a trace. Equal traces share one, whichever layer they come from.

    `into_fallback` gives the stages of its `fallback`, should it need one.
    """
    if any(0 in x.shape for x in traced.inputs if x.shape.rank):
        raise NotTileable("one of its inputs is empty")
    shapes = repr([traced.inputs[number].shape for number in sorted(traced.activations)])
    tables = traced.tables if has_lookup(traced.graph) else frozenset()
    is_eager = bool(tables) and tf.executing_eagerly()

    reader = into_stages.read if isinstance(into_stages, SpatialTiling) else read_by_rows

    def read(may_broadcast: bool) -> Computation:
        computation = reader(traced, may_broadcast)
        mark_lookups(computation, tables, is_eager)
        mark_thresholds(computation)
        return computation

    with _LOCK:
        compiled = _SHAPES.setdefault(owner, {}).setdefault(name, set())
        if len(compiled) < _COMPILED_SHAPES or _SHAPES_ARE_FEW.get():
            compiled.add(shapes)
        options = tile_size, internals.in_xla_context(), shapes in compiled
        key = (traced.fingerprint, traced.activations, tables, is_eager, into_stages, *options)
        if key not in _PROGRAMS:
            computation = read(may_broadcast=False)
            program = TiledProgram(into_stages(computation), *options, _PROGRAMS.values())
            if into_fallback and computation.assumed:
                cautious = read(may_broadcast=True)
                if len(cautious.assumed) < len(computation.assumed):
                    program.fallback = TiledProgram(into_fallback(cautious), *options[:2], False)
            _PROGRAMS[key] = program
            _log(_PROGRAMS[key], name, tile_size)
            if len(_PROGRAMS) > _KEPT_PROGRAMS:
                _PROGRAMS.popitem(last=False)
        _PROGRAMS.move_to_end(key)
        return _PROGRAMS[key]


def _log(program: TiledProgram, name: str, tile_size: int | None) -> None:
    if _LOGGER.isEnabledFor(logging.DEBUG):
        size = f"is {tile_size}" if tile_size else "follows from the device"
        lines = describe_loops(program.stages) + program.describe_compilation()
        _LOGGER.debug("Made a program for %s. Its tile size %s.\n%s", name, size, "\n".join(lines))
