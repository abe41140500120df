"""The flags of `flag_table` as absl flags, usable with or without a command line.

    from bigbird_ckpt.core import flags

    flags.FLAGS.use_gradient_checkpointing = True
    params = flags.as_dictionary()

Importing this module defines the flags on absl's global `FLAGS` and marks it as parsed. A script's
own flag of the same name, defined before or after, takes the place of ours.
"""

import json
from collections.abc import Mapping
from typing import Any

from absl import flags as absl_flags
from absl.flags import FLAGS, DEFINE_bool, DEFINE_enum, DEFINE_float, DEFINE_integer, DEFINE_string

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.flag_parsing import define
from bigbird_ckpt.config.flag_table import CONFIG_VERSION, GIVEN, defaults
from bigbird_ckpt.config.presets import flags_that_are_set
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.files.writing import write_json
from bigbird_ckpt.text.vocabulary import SHORTCUTS, Vocabulary, vocabulary_path

__all__ = [
    "FLAGS",
    "DEFINE_bool",
    "DEFINE_enum",
    "DEFINE_float",
    "DEFINE_integer",
    "DEFINE_string",
    "as_dictionary",
    "defaults",
    "define",
    "load",
    "save",
]


def as_dictionary(task: str | None = None, values: absl_flags.FlagValues = FLAGS) -> dict[str, Any]:
    """Returns the flags that `task` takes: the `params` of the models and of the trainer.

    A flag that was never set has that task's default. Without a task, the flags of all tasks are
    returned, and shared ones have the classifier's defaults. With a `vocab_model_file` and no
    `init_checkpoint`, `vocab_size` is read from the file, and `gpt2` or `pegasus` becomes the
    file's path, in the flag too.
    """
    params = defaults(task)
    chosen = {name: x for name, x in flags_that_are_set(values).items() if name in params}
    params |= {**chosen, GIVEN: sorted(chosen)}
    if params["vocab_model_file"] and not params["init_checkpoint"]:
        file = vocabulary_path(params["vocab_model_file"])
        if params["vocab_model_file"] in SHORTCUTS:  # Google's notebooks then open that file
            params["vocab_model_file"] = values["vocab_model_file"].value = str(file)
        size = len(Vocabulary.from_file(file))
        if values["vocab_size"].present and params["vocab_size"] != size:
            raise ValueError(
                f"--vocab_size is {params['vocab_size']}, but {params['vocab_model_file']} has "
                f"{size} pieces; leave --vocab_size out."
            )
        params["vocab_size"] = size
    return params


def save(path: PathLike, task: str | None = None) -> dict[str, Any]:
    """Writes `as_dictionary(task)` to `path` as JSON and returns it."""
    params = as_dictionary(task)
    write_json(local_path(path, "The config's path"), params)
    return params


def load(path: PathLike) -> dict[str, Any]:
    """Sets every flag that a saved config names, and returns all of the file's entries.

    Google's configs load too. If any value is invalid, no flag changes.
    """
    try:
        config = json.loads(local_path(path, "The config's path").read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it holds no JSON object")
        parsed = _parse_config(config)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Cannot load the config {path}: {error}") from error
    given = config[GIVEN] if isinstance(config.get(GIVEN), list) else parsed
    for name, value in parsed.items():
        if name in given or value != FLAGS[name].default:
            setattr(FLAGS, name, value)
        else:  # a pretrained model may still bring its own value
            FLAGS[name].unparse()
    return config


def _parse_config(config: Mapping[str, Any]) -> dict[str, Any]:
    version = config.get("config_version", CONFIG_VERSION)
    if version not in range(1, CONFIG_VERSION + 1):
        raise ValueError(f"its config_version is {version!r}; upgrade bigbird-ckpt.")
    parsed = {}
    for name, value in config.items():
        if name not in FLAGS:
            continue
        try:
            unset = value is None and FLAGS[name].default is None
            parsed[name] = None if unset else FLAGS[name].parser.parse(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is {value!r}: {error}") from error
    return parsed


define(flag_table.flags_of(None), FLAGS)
FLAGS.mark_as_parsed()
