"""Upstream's two helpers for starting a model."""

from bigbird_ckpt.config.model_defaults import get_default_config
from bigbird_ckpt.layers.base import create_initializer

__all__ = ["create_initializer", "get_default_config"]
