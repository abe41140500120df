"""The optimizers by name."""

from collections.abc import Mapping
from typing import Any

import keras

from bigbird_ckpt.optimizers.adafactor import Adafactor
from bigbird_ckpt.optimizers.adam import AdamWeightDecay


def get_optimizer(params: Mapping[str, Any], learning_rate: Any) -> keras.optimizers.Optimizer:
    """Returns the optimizer that `params["optimizer"]` names, for a rate or a schedule."""
    name = params["optimizer"]
    if name == "SGD":
        return keras.optimizers.SGD(learning_rate)
    if name == "Adafactor":
        return Adafactor(learning_rate)
    if name not in ("Adam", "AdamWeightDecay"):
        raise ValueError(
            f"optimizer {name!r} is not supported; use AdamWeightDecay, Adafactor, Adam or SGD."
        )
    moments = {
        "beta_1": params["optimizer_beta1"],
        "beta_2": params["optimizer_beta2"],
        "epsilon": params["optimizer_epsilon"],
    }
    if name == "Adam":
        return keras.optimizers.Adam(learning_rate, **moments)
    return AdamWeightDecay(learning_rate, params["weight_decay_rate"], **moments)
