"""Reading a policy's options as people write them, and mending those that do not go together."""

import decimal
import difflib
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Options = dict[str, Any]
Problem = tuple[str, Options]  # the cause, and the changes that remove it

GRANULARITIES = ("full", "selective", "tiled")
MODULES = ("core_attn", "mlp", "layernorm")
METHODS = ("uniform", "block")
# A policy's fields, and their names as flags and in `params`.
NAMES = {
    "granularity": "recompute_granularity",
    "tile_size": "recompute_tile_size",
    "modules": "recompute_modules",
    "method": "recompute_method",
    "num_layers": "recompute_num_layers",
    "nested_groups": "recompute_nested_groups",
    "offload": "offload_saved_activations",
    "memory_budget": "recompute_memory_budget",
}
POLICY_FLAGS = (*NAMES.values(), "recompute_activations", "use_gradient_checkpointing")
_MOST_LAYERS = 100_000


def is_set(value: Any) -> bool:
    """Tells whether an option was given. The number 0 was, though it may be out of range."""
    return not (value is None or value is False or (isinstance(value, Sequence) and not value))


def _words(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [word for word in re.split(r"[,\s]+", re.sub(r"\s*\*\s*", "*", value)) if word]
    return list(value) if isinstance(value, Sequence) else [value]


def _number(word: Any) -> Any:
    if isinstance(word, str) and re.fullmatch(r"-?[0-9]{1,9}", word):
        return int(word)
    return int(word) if isinstance(word, numbers.Integral) and word is not True else word


def _granularity(value: Any) -> Any:
    each = []
    for word in _words(value):
        name, star, count = str(word).lower().partition("*")
        times = _number(count) if star else 1
        if not _is_count(times) or times > _MOST_LAYERS:
            name, times = str(word), 1
        each += [None if name == "none" else name] * times
    return each[0] if len(each) == 1 and isinstance(value, str) else tuple(each) or None


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return int(value) if isinstance(value, float) and value.is_integer() else _number(value)
    text = value.strip().lower()
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b", text)
    if not match:
        return text if text == "auto" else value
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return int(decimal.Decimal(match[1]) * unit)


_READERS: dict[str, Callable[[Any], Any]] = {
    "granularity": _granularity,
    "tile_size": _number,
    "modules": lambda value: tuple(dict.fromkeys(str(word).lower() for word in _words(value))),
    "method": lambda value: str(value).lower(),
    "num_layers": _number,
    "nested_groups": lambda value: tuple(map(_number, _words(value))),
    "offload": lambda value: value,
    "memory_budget": _bytes,
}


def read(given: Mapping[str, Any]) -> Options:
    """Returns the options that are set, in the form that a policy holds."""
    options = {name: _READERS[name](value) for name, value in given.items() if is_set(value)}
    return {name: value for name, value in options.items() if is_set(value)}


def granularities(options: Options) -> set[str | None]:
    """Returns the granularities in use, which the other options imply where none is named."""
    if "granularity" in options:
        granularity = options["granularity"]
        return set(granularity) if isinstance(granularity, tuple) else {granularity}
    if "modules" in options:
        return {"selective"}
    return {"tiled"} if options and "memory_budget" not in options else set()


def size_text(size: int) -> str:
    """Writes a number of bytes exactly, in the largest unit that divides it."""
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "B": 1}
    return next(f"{size // unit}{name}" for name, unit in units.items() if size % unit == 0)


def text(name: str, value: Any) -> Any:
    """Returns an option's value as a flag or `params` holds it."""
    if name == "memory_budget" and type(value) is int:
        return size_text(value)
    if not isinstance(value, tuple):
        return value
    if name != "granularity":
        return ",".join(map(str, value))
    runs: list[list[Any]] = []
    for granularity in value:
        if not runs or runs[-1][0] != granularity:
            runs.append([granularity, 0])
        runs[-1][1] += 1
    return ",".join(
        f"{granularity or 'none'}*{count}".removesuffix("*1") for granularity, count in runs
    )


def as_flags(params: Mapping[str, Any]) -> dict[str, Any]:
    """Copies `params`, with a policy's keys and values spelled as flags hold them."""
    spelled = dict(params)
    for name in POLICY_FLAGS:
        if (hyphenated := name.replace("_", "-")) in spelled:
            spelled[name] = spelled.pop(hyphenated)
    given = {field: spelled[name] for field, name in NAMES.items() if name in spelled}
    empty = {NAMES[field]: None for field, value in given.items() if isinstance(value, Sequence)}
    return spelled | empty | {NAMES[field]: text(field, x) for field, x in read(given).items()}


def command(options: Options) -> str:
    """Writes options as command-line flags."""
    words = []
    for name in NAMES.keys() & options.keys():
        value = str(text(name, options[name]))
        value = f"'{value}'" if "*" in value else value
        words.append(f"--{NAMES[name]}" + ("" if name == "offload" else f"={value}"))
    order = [f"--{flag}" for flag in NAMES.values()]
    return " ".join(sorted(words, key=lambda word: order.index(word.partition("=")[0])))


def _is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


def _closest(word: Any, known: Sequence[str], default: str) -> str:
    return next(iter(difflib.get_close_matches(str(word), known, 1, 0.5)), default)


def _bad_values(options: Options) -> Iterator[Problem]:
    for name, known, default in (
        ("granularity", GRANULARITIES, "tiled"),
        ("modules", MODULES, "core_attn"),
        ("method", METHODS, "uniform"),
    ):
        value = options.get(name)
        words = value if isinstance(value, tuple) else (value,)
        if unknown := [word for word in words if word not in (None, *known)]:
            fixed = tuple(
                None if word is None else _closest(word, known, default) for word in words
            )
            cause = f"{NAMES[name]} must be one of {', '.join(known)}, not {unknown[0]!r}"
            yield cause, {name: fixed if isinstance(value, tuple) else fixed[0]}
    for name, fix in (("tile_size", None), ("num_layers", 1)):
        if name in options and not _is_count(options[name]):
            yield f"{NAMES[name]} must be a whole number from 1, not {options[name]!r}", {name: fix}
    sizes = options.get("nested_groups", ())
    if sizes != (falling := tuple(sorted({n for n in sizes if _is_count(n, 2)}, reverse=True))):
        cause = "recompute_nested_groups must be falling whole numbers from 2"
        yield f"{cause}, not {text('nested_groups', sizes)}", {"nested_groups": falling}
    if options.get("offload", True) is not True:
        cause = f"offload_saved_activations must be True or False, not {options['offload']!r}"
        yield cause, {"offload": True}
    budget = options.get("memory_budget", "auto")
    if budget != "auto" and not _is_count(budget):
        cause = "recompute_memory_budget must be auto or a size with a unit, such as 700MiB or 6GB"
        guesses = [_bytes(f"{budget}{unit}") for unit in ("MiB", "B")]
        nearest = next((size for size in guesses if _is_count(size)), "auto")
        yield f"{cause}, not {budget!r}", {"memory_budget": nearest}


def _conflicts(options: Options) -> Iterator[Problem]:
    used, is_mix = granularities(options), isinstance(options.get("granularity"), tuple)
    shown = f"recompute_granularity={text('granularity', options.get('granularity', 'selective'))}"
    grouping = [name for name in ("method", "num_layers") if name in options]
    if "memory_budget" in options:
        if fixed := [name for name in options if name not in ("memory_budget", "offload")]:
            cause = f"recompute_memory_budget chooses the policy, so {NAMES[fixed[0]]} cannot"
            yield f"{cause} be given too", dict.fromkeys(fixed)
        return
    if grouping and (is_mix or used == {"selective"}):
        cause = "A mix of granularities" if is_mix else "Selective recomputation"
        yield f"{cause} takes no {NAMES[grouping[0]]}", dict.fromkeys(grouping)
    if grouping == ["method"]:
        yield "recompute_method needs recompute_num_layers", {"num_layers": 1}
    if grouping == ["num_layers"]:
        yield "recompute_num_layers needs recompute_method", {"method": "uniform"}
    for name, needed in (("modules", "selective"), ("tile_size", "tiled")):
        if name in options and needed not in used:
            yield f"{NAMES[name]} has no effect with {shown}", {name: None}
    if "offload" in options and used == {None}:
        yield f"offload_saved_activations has no effect with {shown}", {"granularity": "tiled"}


def _out_of_range(options: Options, counts: Sequence[int]) -> Iterator[Problem]:
    most, each = max(counts), options.get("granularity")
    if options.get("num_layers", 1) > most:
        cause = f"recompute_num_layers is {options['num_layers']}, but there are {most} layers"
        yield cause, {"num_layers": most}
    sizes = options.get("nested_groups", ())
    if sizes and sizes[0] >= most:
        cause = f"recompute_nested_groups has groups of {sizes[0]}, but there are {most} layers"
        yield cause, {"nested_groups": tuple(size for size in sizes if size < most)}
    if isinstance(each, tuple) and len(each) != sum(counts) and {len(each)} != set(counts):
        total, have = sum(counts), " + ".join(map(str, counts))
        cause = f"recompute_granularity names {len(each)} layers, but there are {have}"
        yield cause, {"granularity": (each + each[-1:] * total)[:total]}


def check(options: Options, counts: Sequence[int] = (), cause: str | None = None) -> None:
    """Raises `ValueError`, with the nearest valid command, unless the options suit the stacks.

    `counts` are the stacks' numbers of layers, if known. `cause` is a fault found already.
    """

    def problems() -> Iterator[Problem]:
        yield from _bad_values(options)
        yield from _conflicts(options)
        if counts:
            yield from _out_of_range(options, counts)

    while problem := next(problems(), None):
        cause = cause or problem[0]
        options = {name: value for name, value in (options | problem[1]).items() if is_set(value)}
    if cause:
        nearest = command(options) or "--use_gradient_checkpointing"
        raise ValueError(f"{cause}. Nearest valid: {nearest}")
