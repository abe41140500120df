"""Google's two helpers for starting a model."""

from typing import Any

from bigbird_ckpt.config import model_defaults
from bigbird_ckpt.layers.base import create_initializer

__all__ = ["create_initializer", "get_default_config"]


def get_default_config() -> dict[str, Any]:
    """Returns Google's `params` of a base-size model, whose `alpha` is not that of the flag."""
    return model_defaults.get_default_config() | {"alpha": 0.7}
