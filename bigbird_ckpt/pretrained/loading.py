"""Loads weights into a model by name, all or nothing."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

import keras
import numpy as np

from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.layers import lora
from bigbird_ckpt.models.backbone import scope_of
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.recompute.runtime.shards import assign_whole, read_whole, whole_shape


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """Names that were loaded, that only the model has (`new`) and that only the file has."""

    loaded: tuple[str, ...]
    new: tuple[str, ...]
    ignored: tuple[str, ...]

    def without(self, unread: Collection[keras.Variable]) -> "LoadReport":
        """Leaves out of the new weights those that the model never reads."""
        paths = {weight.path for weight in unread}
        return dataclasses.replace(self, new=tuple(name for name in self.new if name not in paths))

    def __str__(self) -> str:
        return (
            f"{len(self.loaded)} weights loaded, {len(self.new)} left new{_preview(self.new)}, "
            f"{len(self.ignored)} in the file ignored{_preview(self.ignored)}"
        )


def load_weights(model: keras.layers.Layer, path: PathLike) -> LoadReport:
    """Gives each weight of `model` the value that a checkpoint holds under its `variable.path`.

    Args:
        model: Any Keras layer or model whose weights exist.
        path: One of our `ckpt-<step>.npz` files, the prefix of a name-based TensorFlow checkpoint,
            a folder or run, whose newest checkpoint is taken, or a Hugging Face model's name or
            folder. For that, `from_pretrained` also builds the matching model. A run's LoRA
            adapters are merged into the weights, and the model's own then start from zero.

    Returns:
        The names that were `loaded`, that stay `new` because the file lacks them, and that were
        `ignored` because the model lacks them.

    Raises:
        ValueError: If no name matches, a shape conflicts, a value is not finite or the file is
            damaged. The model is then unchanged.

    Example:
        This gives an encoder the weights of a run with the same sizes::

            model = bigbird_ckpt.BertModel(params)
            print(bigbird_ckpt.load_weights(model, "runs/reviews"))
    """
    return load_source(model, open_source(path))


def load_source(
    model: keras.layers.Layer,
    source: WeightSource,
    skipped: Collection[str] = (),
    is_new: bool = False,
) -> LoadReport:
    """Does what `load_weights` does, with a checkpoint that is open. `skipped` paths stay new.

    The values are read twice, to check them and to assign them, unless the model `is_new` and so
    has nothing to lose.
    """
    weights = _base_weights_by_path(model)
    if source.adapted:
        shapes = {name: whole_shape(weight) for name, weight in weights.items()}
        source = source.adapted(scope_of(model), shapes)
    elif any(map(lora.is_adapter, source.names)):
        source = _with_adapters_merged(source)
    stored = set(source.names)
    wanted = [name for name in weights if name not in skipped]
    keys = {name: key for name in wanted for key in _spellings(name) if key in stored}
    matched = {key: weights[name] for name, key in keys.items()}
    if not matched:
        raise ValueError(
            f"{source.path} has none of the model's weights{_preview(tuple(weights))}, only "
            f"others{_preview(tuple(source.names))}; check the model's scope, and that the "
            "checkpoint is name-based."
        )
    for name, variable in () if is_new else matched.items():
        _checked(source.read(name), name, variable, source.path)
    assign_each(matched, source.read, source.path)
    for layer in lora.adapted_layers(model):
        if layer.kernel.path in keys:  # its adapter was trained for another kernel
            layer.lora_b.assign(np.zeros(layer.lora_b.shape))
    return LoadReport(
        loaded=tuple(keys),
        new=tuple(name for name in weights if name not in keys),
        ignored=tuple(name for name in source.names if name not in matched),
    )


def _spellings(path: str) -> list[str]:
    """Returns the names under which a checkpoint may hold a weight, the preferred one last."""
    if path.startswith("cls/predictions/transform/"):
        return [path.removeprefix("cls/predictions/"), path]
    return [path]


def weights_by_path(model: keras.layers.Layer) -> dict[str, keras.Variable]:
    """Returns the model's weights by path, or raises `ValueError` if paths do not identify them."""
    if not model.weights:
        raise ValueError(f"{model.name} has no weights yet; build it or call it once.")
    [(path, count)] = collections.Counter(w.path for w in model.weights).most_common(1)
    if count > 1:
        raise ValueError(f"{count} weights have the path {path!r}; name their layers differently.")
    return {weight.path: weight for weight in model.weights}


def _base_weights_by_path(model: keras.layers.Layer) -> dict[str, keras.Variable]:
    base_ids = set(map(id, lora.base_weights(model)))
    return {path: w for path, w in weights_by_path(model).items() if id(w) in base_ids}


def weight_readers(
    model: keras.layers.Layer, merged: bool = True
) -> dict[str, Callable[[], np.ndarray]]:
    """Returns, by path, a function that reads each weight but LoRA's, which are `merged` in."""
    weights = _base_weights_by_path(model)
    readers = {path: functools.partial(read_whole, weight) for path, weight in weights.items()}
    layers = lora.adapted_layers(model) if merged else []
    return readers | {x.kernel.path: functools.partial(lora.merged_kernel, x) for x in layers}


def _with_adapters_merged(source: WeightSource) -> WeightSource:
    """Lets a model with no adapters, or with new ones, start from a run that trained some."""
    config = lora.LoraConfig.from_params(source.flags)
    assert config is not None

    def read(name: str) -> np.ndarray:
        first, second = (name.removesuffix("kernel") + part for part in ("lora_a", "lora_b"))
        if first not in source.names:
            return source.read(name)
        update = source.read(first) @ source.read(second)
        return source.read(name) + np.float32(config.alpha / config.rank) * update

    return dataclasses.replace(
        source, names=[n for n in source.names if not lora.is_adapter(n)], read=read
    )


def assign_each(
    variables: Mapping[str, keras.Variable], read: Callable[[str], np.ndarray], origin: PathLike
) -> None:
    """Checks `read(name)` and assigns it to its variable, holding one value at a time."""
    for name, variable in variables.items():
        assign_whole(variable, _checked(read(name), name, variable, origin))


def _checked(
    value: np.ndarray, name: str, variable: keras.Variable, origin: PathLike
) -> np.ndarray:
    if value.shape != whole_shape(variable):
        raise ValueError(
            f"{name} has shape {value.shape} in {origin} but {whole_shape(variable)} in the "
            "model; build the model with the checkpoint's sizes."
        )
    if value.dtype.kind in "OSU":
        raise ValueError(f"{name} in {origin} does not hold numbers; use another checkpoint.")
    if not np.isfinite(value).all():
        raise ValueError(f"{name} in {origin} holds NaN or infinity; use another checkpoint.")
    return value


def _preview(names: tuple[str, ...]) -> str:
    return f" ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})" if names else ""
