"""The registry of architectures."""

import importlib
from typing import Any

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.model import BigBirdConfig, ModelConfig

# For each value of the setting `architecture`, the module whose `ARCHITECTURE` describes it.
ARCHITECTURES = {
    "bigbird": "bigbird_ckpt.models.bigbird.architecture",
    "modernbert": "bigbird_ckpt.models.modernbert.architecture",
}


def import_architecture(params: Params) -> Any:
    """Returns the `models.architecture.Architecture` that `params` name, or raises `ValueError`."""
    name = params.get("architecture") or ModelConfig.architecture
    if name not in ARCHITECTURES:
        raise ValueError(
            f"There is no architecture {name!r}; use one of {', '.join(ARCHITECTURES)}, or upgrade "
            "bigbird-ckpt."
        )
    return importlib.import_module(ARCHITECTURES[name]).ARCHITECTURE


def config_class(params: Params) -> type[ModelConfig]:
    """Returns the class of the config of the architecture that `params` name."""
    return import_architecture(params).encoder.config_class


def model_config(params: Params) -> ModelConfig:
    """Returns that config. Raises `ValueError` if `params` set what only BigBird would follow."""
    config = config_class(params).from_params(params)
    for name, declared in BigBirdConfig.declared().items():
        is_set = declared.is_flag and params.get(name, declared.default) != declared.default
        if is_set and name not in config.declared():
            raise ValueError(
                f"{name} has no effect on the architecture {config.architecture}; leave it out."
            )
    return config
