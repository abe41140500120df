"""Low-rank adaptation (Hu et al., 2021): frozen weights, with small trained matrices beside."""

import dataclasses

import keras
import numpy as np

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.run import LoraSettings
from bigbird_ckpt.layers.adapted_dense import AdaptedDense
from bigbird_ckpt.layers.base import Dense
from bigbird_ckpt.recompute.runtime.internals import sublayers

# The roles of the dense layers that can get an adapter.
TARGETS = ("query", "key", "value", "projection", "expand", "contract")


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """The adapters' rank, their `alpha`, and the dense layers that get one."""

    rank: int
    alpha: float
    targets: tuple[str, ...]

    @classmethod
    def from_params(cls, params: Params) -> "LoraConfig | None":
        """Returns None without a `lora_rank`."""
        settings = LoraSettings.from_params(params)
        settings.check_values()
        rank, alpha, named = settings.lora_rank, settings.lora_alpha, settings.lora_targets
        if rank is None:
            if alpha is not None or named:
                raise ValueError("lora_alpha and lora_targets have no effect without lora_rank.")
            return None
        alpha = 2 * int(rank) if alpha is None else alpha
        if not alpha:
            raise ValueError(f"lora_alpha must be a number above 0, not {alpha!r}.")
        words = [x.strip() for x in (named.split(",") if isinstance(named, str) else named or ())]
        if unknown := [word for word in words if word not in (*TARGETS, "all")]:
            raise ValueError(
                f"lora_targets has {unknown[0]!r}; use any of {', '.join(TARGETS)}, or all."
            )
        targets = tuple(TARGETS if "all" in words else words or ("query", "value"))
        return cls(int(rank), float(alpha), targets)


def is_adapter(path: str) -> bool:
    """Tells whether a stored weight is one of the two matrices of an adapter."""
    return path.endswith(("/lora_a", "/lora_b"))


def add_adapter(layer: keras.layers.Layer, config: LoraConfig) -> None:
    """Gives an adapter to our `Dense` or to Keras'. Raises `ValueError` for any other layer."""
    scale = config.alpha / config.rank
    if isinstance(layer, Dense):
        layer.add_adapter(config.rank, scale)
    elif type(layer) is not keras.layers.Dense or layer.lora_enabled or layer.quantization_mode:
        raise ValueError(
            f"LoRA cannot adapt the {type(layer).__name__} {layer.name}; let lora_targets return "
            "only plain keras.layers.Dense layers, neither quantized nor with Keras' own LoRA."
        )
    elif not layer.built:
        raise ValueError(f"{layer.name} has no kernel to adapt yet; build it before add_adapters.")
    else:
        AdaptedDense.adapt(layer, config.rank, scale)


def _layers_with_adapters(model: keras.layers.Layer) -> list[Dense | AdaptedDense]:
    dense_layers = (x for x in sublayers(model) if isinstance(x, Dense | AdaptedDense))
    return [layer for layer in dense_layers if hasattr(layer, "lora_a")]


def adapted_layers(model: keras.layers.Layer) -> list[Dense | AdaptedDense]:
    """Lists the dense layers that apply an adapter."""
    return [layer for layer in _layers_with_adapters(model) if layer.lora_scale is not None]


def base_weights(model: keras.layers.Layer) -> list[keras.Variable]:
    """Lists a model's weights without those of its adapters, merged or not."""
    adapters = {id(w) for x in _layers_with_adapters(model) for w in (x.lora_a, x.lora_b)}
    return [weight for weight in model.weights if id(weight) not in adapters]


def merged_kernel(layer: Dense | AdaptedDense) -> np.ndarray:
    """Returns the kernel that gives, with no adapter, what the layer does."""
    return layer.kernel.numpy() + layer.lora_scale * layer.lora_a.numpy() @ layer.lora_b.numpy()


def merge_lora(model: keras.layers.Layer) -> None:
    """Moves each adapter into its kernel, for inference. The adapters train no more after it."""
    for layer in adapted_layers(model):
        layer.kernel.assign(merged_kernel(layer))
        layer.lora_b.assign(np.zeros(layer.lora_b.shape))
        layer.lora_scale = None
