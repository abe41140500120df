"""The flags that a call of `from_pretrained` stands for."""

from typing import Any

import keras

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.flag_table import GIVEN
from bigbird_ckpt.config.model import DecoderSettings
from bigbird_ckpt.config.presets import flags_that_are_set, still_open
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.recompute.policies.policy_options import as_flags, is_set
from bigbird_ckpt.training.inheritance import head_settings
from bigbird_ckpt.training.setting_effects import REMEDIES, settings_in_python


def chosen_flags(
    source: WeightSource, task: str | None, keywords: Params, takes_strings: bool
) -> dict[str, Any]:
    """Returns a call's `keywords` over the flags that were set on `FLAGS` and act on its model.

    The model's own architecture and head are not taken from `FLAGS`, which may describe another
    model of the same program. With a `seed` among the flags, this seeds Python, NumPy and Keras.

    Raises:
        ValueError: For a keyword that would have no effect on this model, or for a bad value.
    """
    keywords, acting = as_flags(keywords), settings_in_python(source.params, task, takes_strings)
    usual = flag_table.defaults() | flag_table.defaults(task)
    # Google's users pass on all the flags of a program, as `as_dictionary` gave them.
    for name in () if GIVEN in keywords else sorted(keywords.keys() & usual.keys() - acting):
        if is_set(keywords[name]):
            remedy = REMEDIES.get(name, "leave it out") if takes_strings else "leave it out"
            raise ValueError(f"{name} has no effect on this model; {remedy}.")
    of_the_weights = {flag.name for flag in flag_table.GROUPS["Architecture"]} | {"vocab_size"}
    of_the_weights |= DecoderSettings.declared().keys() - {"max_decoder_length"}
    of_the_weights |= {*head_settings(task)} & source.params.keys() if task else set()
    on_flags = {n: x for n, x in flags_that_are_set().items() if n in acting - of_the_weights}
    flags = still_open(on_flags, keywords) | keywords
    declared = flag_table.settings_of(None, source.params)
    for name in flags.keys() & declared.keys():
        if declared[name].value_type is list and isinstance(flags[name], str):
            flags[name] = [word.strip() for word in flags[name].split(",")]  # as its flag does
    flag_table.check_values(flags)
    if "seed" in flags and GIVEN not in flags:
        keras.utils.set_random_seed(flags["seed"])
    return flags
