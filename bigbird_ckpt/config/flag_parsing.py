"""Command lines and help texts for a table of flags."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from absl import flags as absl_flags

from bigbird_ckpt.config.fields import Setting

Groups = Mapping[str, Sequence[Setting]]


def define(table: Iterable[Setting], values: absl_flags.FlagValues) -> None:
    """Defines on `values` each flag of `table` that it does not have yet."""
    for flag in table:
        if flag.name in values:
            continue
        options: dict[str, Any] = {"flag_values": values, "allow_override": True}
        if flag.choices:
            absl_flags.DEFINE_enum(flag.name, flag.default, flag.choices, flag.help, **options)
        elif flag.value_type is bool:
            absl_flags.DEFINE_bool(flag.name, flag.default, flag.help, **options)
        elif flag.value_type is str:
            absl_flags.DEFINE_string(flag.name, flag.default, flag.help, **options)
        elif flag.value_type is list:
            absl_flags.DEFINE_list(flag.name, flag.default, flag.help, **options)
        else:
            define_number: Any = (
                absl_flags.DEFINE_integer if flag.value_type is int else absl_flags.DEFINE_float
            )
            define_number(flag.name, flag.default, flag.help, flag.low, flag.high, **options)


def parse(groups: Groups, arguments: Sequence[str]) -> absl_flags.FlagValues:
    """Parses absl's syntax, with hyphens allowed in names, and leaves the global `FLAGS` alone."""
    values = absl_flags.FlagValues()
    values.set_gnu_getopt()
    define((flag for group in groups.values() for flag in group), values)
    try:
        expanded = values.read_flags_from_files(list(arguments))
        _, *stray = values(["", *_join_modules([_respell(word, values) for word in expanded])])
    except absl_flags.Error as error:
        raise ValueError(f"{str(error).rstrip('.')} (see --help)") from error
    if stray:
        raise ValueError(f"Unexpected argument {stray[0]!r}; write flags as --name=value.")
    return values


def _respell(argument: str, values: absl_flags.FlagValues) -> str:
    match = re.fullmatch(r"--([\w-]+)(=.*)?", argument, re.DOTALL)
    if not match:
        return argument
    name = match[1].replace("-", "_")
    if name not in values:
        name = re.sub("^no_", "no", name)
    return f"--{name}{match[2] or ''}"


def _join_modules(words: list[str]) -> list[str]:
    """Megatron separates the values of `--recompute-modules` with spaces."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        if last.partition("=")[0] == "--recompute_modules" and not word.startswith("-"):
            joined[-1] += ("," if "=" in last else "=") + word
        else:
            joined.append(word)
    return joined


def describe(groups: Groups) -> str:
    """Returns the flags with their defaults and help, group by group."""
    lines = []
    for title, group in groups.items():
        lines += ["", f"{title}:"]
        for flag in group:
            usage = f"--[no]{flag.name}" if flag.value_type is bool else f"--{flag.name}"
            choices = f" One of {', '.join(flag.choices)}." if flag.choices else ""
            default = "" if flag.default is None else f" Default: {_shown(flag.default)}."
            lines += textwrap.wrap(
                flag.help + choices + default,
                width=100,
                initial_indent=f"  {usage:<34}",
                subsequent_indent=" " * 36,
            )
    return "\n".join(lines)


def _shown(default: object) -> str:
    return "one space" if default == " " else str(default)
