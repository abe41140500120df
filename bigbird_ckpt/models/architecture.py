"""What an architecture's folder provides, and finding that by its name or its family."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from bigbird_ckpt.config.architecture_table import ARCHITECTURES, import_architecture
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.models.backbone import Backbone
from bigbird_ckpt.models.family import Family, Json


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The value of `ARCHITECTURE` in a module that `config.architecture_table` lists.

    Attributes:
        encoder: Its backbone for every task but summarization.
        encoder_decoder: Its backbone for summarization, if it has one.
        families: The Hugging Face models that it runs. An export is of the first that takes it.
    """

    encoder: type[Backbone]
    encoder_decoder: type[Backbone] | None = None
    families: Sequence[Family] = ()


def architecture_of(params: Params) -> Architecture:
    """Returns the architecture that `params` name, or raises `ValueError`."""
    return import_architecture(params)


def all_architectures() -> list[Architecture]:
    """Imports every architecture, which also registers its layers for Keras' loaders."""
    return [architecture_of({"architecture": name}) for name in ARCHITECTURES]


def backbone_class(params: Params, has_decoder: bool) -> type[Backbone]:
    """Returns the backbone of the architecture that `params` name, or raises `ValueError`."""
    architecture = architecture_of(params)
    if not has_decoder:
        return architecture.encoder
    if architecture.encoder_decoder is None:
        raise ValueError(
            f"The architecture {params['architecture']} has no decoder, so it cannot summarize; "
            "use an encoder and a decoder, such as BART."
        )
    return architecture.encoder_decoder


def make_backbone(params: Params, has_decoder: bool = False, **kwargs: Any) -> Backbone:
    """Returns a backbone with random weights. `kwargs` are those of a Keras layer."""
    return backbone_class(params, has_decoder)(params, **kwargs)


def family_of(config: Json, origin: str) -> Family:
    """Returns the family that a `config.json` names, or raises `ValueError`."""
    families = {family.model_type: family for x in all_architectures() for family in x.families}
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in families:
        raise ValueError(
            f"{origin} has the model_type {model_type!r}, which cannot be loaded; use a model of "
            f"type {', '.join(sorted(families))}."
        )
    return families[model_type]
