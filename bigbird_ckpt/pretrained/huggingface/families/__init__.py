"""The registry of pretrained families. Each has one file here."""

from bigbird_ckpt.pretrained.huggingface.families.bart import Bart
from bigbird_ckpt.pretrained.huggingface.families.bert import Bert
from bigbird_ckpt.pretrained.huggingface.families.big_bird import BigBird
from bigbird_ckpt.pretrained.huggingface.families.bigbird_pegasus import BigBirdPegasus
from bigbird_ckpt.pretrained.huggingface.families.distilbert import DistilBert
from bigbird_ckpt.pretrained.huggingface.families.roberta import Roberta
from bigbird_ckpt.pretrained.huggingface.families.xlm_roberta import XlmRoberta
from bigbird_ckpt.pretrained.huggingface.family import Family, Json

# An export is of the first family that takes the model, so the more particular ones come first.
FAMILIES: dict[str, Family] = {
    family.model_type: family()
    for family in (DistilBert, Roberta, XlmRoberta, Bert, BigBird, Bart, BigBirdPegasus)
}


def family_of(config: Json, origin: str) -> Family:
    """Returns the family that a `config.json` names, or raises `ValueError`."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(
            f"{origin} has the model_type {model_type!r}, which cannot be loaded; use a model of "
            f"type {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]
