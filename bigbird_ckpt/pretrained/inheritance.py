"""Combines a pretrained model's own settings with those that the user chose."""

from typing import Any

from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.fields import Inherit, Params
from bigbird_ckpt.config.flag_table import settings_of
from bigbird_ckpt.pretrained.weight_source import WeightSource


def reading_flags(source: WeightSource, task: str | None, same_columns: bool) -> dict[str, Any]:
    """Returns the flags with which a model that this package trained reads text as it did then.

    They overrule the architecture's `run_defaults`, which are all that a published model gets. With
    `same_columns`, the model also reads pairs of texts if it was trained on pairs.
    """
    flags = dict(model_config(source.params).run_defaults) if task and source.params else {}
    flags |= {"max_encoder_length": source.length} if source.length else {}
    if task is None or task != source.task:
        return flags
    declared = settings_of(task, source.flags).values()
    names = [x.name for x in declared if x.inherit is Inherit.SAME_TASK]
    names += ["text_pair_column"] * same_columns
    return flags | {name: source.flags[name] for name in names if name in source.flags}


def inherited(source: WeightSource, given: Params, length: int) -> dict[str, Any]:
    """Returns the source's settings that `given` leaves open, for inputs of `length` tokens.

    A Hugging Face model that is shorter than that is stretched, if its architecture can be.
    """
    for name in source.refusals.keys() - given.keys():
        raise ValueError(source.refusals[name])
    stored = dict(source.params)
    for name, declared in settings_of(None, stored).items():
        is_required = declared.inherit is Inherit.REQUIRED and name in given and name in stored
        if is_required and given[name] != stored[name]:
            raise ValueError(
                f"{name} is {given[name]!r}, but {source.path} has {stored[name]!r}; leave it out."
            )
    if "num_labels" in given and given["num_labels"] != stored.get("num_labels"):
        stored.pop("label_names", None)
    if source.adapted:
        stored |= model_config(stored).stretched(length, given)
    return {name: value for name, value in stored.items() if name not in given}
