"""Low-rank adaptation (Hu et al., 2021): frozen weights, with small trained matrices beside."""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from bigbird_ckpt.layers.base import Dense
from bigbird_ckpt.recompute.runtime.internals import sublayers
from bigbird_ckpt.recompute.runtime.ranks import current_ranks

# The end of each target's path. The attention's names stand for cross-attention's too.
TARGETS = {
    "query": "/query",
    "key": "/key",
    "value": "/value",
    "projection": r"/attention/\w*output/dense",
    "expand": "/intermediate/dense",
    "contract": r"/layer_\d+/output/dense",
}


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """The adapters' rank, their `alpha`, and the dense layers that get one."""

    rank: int
    alpha: float
    targets: tuple[str, ...]

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> "LoraConfig | None":
        """Returns None without a `lora_rank`."""
        rank, alpha, named = (params.get(f"lora_{key}") for key in ("rank", "alpha", "targets"))
        if rank is None:
            if alpha is not None or named:
                raise ValueError("lora_alpha and lora_targets have no effect without lora_rank.")
            return None
        if not isinstance(rank, numbers.Integral) or int(rank) < 1:
            raise ValueError(f"lora_rank must be a whole number from 1, not {rank!r}.")
        alpha = 2 * int(rank) if alpha is None else alpha
        if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
            raise ValueError(f"lora_alpha must be a number above 0, not {alpha!r}.")
        words = [x.strip() for x in (named.split(",") if isinstance(named, str) else named or ())]
        if unknown := [word for word in words if word not in (*TARGETS, "all")]:
            raise ValueError(
                f"lora_targets has {unknown[0]!r}; use any of {', '.join(TARGETS)}, or all."
            )
        targets = tuple(TARGETS if "all" in words else words or ("query", "value"))
        return cls(int(rank), float(alpha), targets)


def add_lora(model: keras.layers.Layer, params: Mapping[str, Any]) -> None:
    """If `params` ask for it, freezes all but a new model's pooler and adds the adapters."""
    config = LoraConfig.from_params(params)
    if config is None:
        return
    if current_ranks().size > 1:
        raise ValueError(
            "LoRA's adapters are not split over tensor-parallel ranks; use data parallelism "
            "alone, or leave --lora_rank out."
        )
    for weight in model.weights:
        weight.trainable = weight.trainable and "/pooler/" in weight.path
    pattern = re.compile(f"({'|'.join(TARGETS[name] for name in config.targets)})/kernel$")
    for layer in sublayers(model):
        if isinstance(layer, Dense) and pattern.search(layer.kernel.path):
            layer.add_adapter(config.rank, config.alpha / config.rank)


def adapted_layers(model: keras.layers.Layer) -> list[Dense]:
    """Lists the dense layers that apply an adapter."""
    return [x for x in sublayers(model) if isinstance(x, Dense) and x.lora_scale is not None]


def merged_kernel(layer: Dense) -> np.ndarray:
    """Returns the kernel that gives, with no adapter, what the layer does."""
    return layer.kernel.numpy() + layer.lora_scale * layer.lora_a.numpy() @ layer.lora_b.numpy()


def merge_lora(model: keras.layers.Layer) -> None:
    """Moves each adapter into its kernel, for inference. The adapters train no more after it."""
    for layer in adapted_layers(model):
        layer.kernel.assign(merged_kernel(layer))
        layer.lora_b.assign(np.zeros(layer.lora_b.shape))
        layer.lora_scale = None
