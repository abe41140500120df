"""Writes docs/api.md from the docstrings, and the tables of docs/flags.md from the settings.

Run it after changing a public docstring or a flag. A test fails if either page is out of date.
"""

import pathlib
import re
import textwrap
from collections.abc import Iterator

import griffe

import bigbird_ckpt
from bigbird_ckpt.commands.table import COMMANDS
from bigbird_ckpt.config.fields import Setting
from bigbird_ckpt.config.flag_table import GROUPS

ROOT = pathlib.Path(__file__).parents[1]
GENERATED = "<!-- scripts/write_reference.py writes everything below this line. -->"
TITLES = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Errors"}
LONGEST_LINE = 100


def signature(name: str, function: griffe.Function) -> str:
    """Returns a function's arguments with their defaults, without annotations or `self`."""
    words, kinds = [], griffe.ParameterKind
    for parameter in function.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not any(x.startswith("*") for x in words):
            words.append("*")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        if parameter.name not in ("self", "cls"):
            words.append(f"{stars}{parameter.name}{default}")
    line = f"{name}({', '.join(words)})"
    return textwrap.fill(line, LONGEST_LINE, subsequent_indent="    ", break_long_words=False)


def example(text: str) -> str:
    """Turns an `Example:` section into Markdown. Its code follows `::`, or starts with `>>>`."""
    prose, code = re.fullmatch(r"(?s)(.*?)(?::\n\n(?= )|(?=>>>))(.*)", text).groups()
    return f"Example: {prose}".strip() + f"\n\n```text\n{textwrap.dedent(code).strip()}\n```"


def paragraphs(docstring: griffe.Docstring) -> Iterator[str]:
    """Yields the sections of a docstring in Google's style as Markdown."""
    for section in docstring.parse("google", warnings=False, returns_multiple_items=False):
        section_name = section.kind.value
        if section_name == "text":
            yield section.value
        elif section_name == "admonition":
            yield example(section.value.contents)
        elif section_name in TITLES:
            names = (getattr(x, "name", None) or x.annotation for x in section.value)
            texts = (" ".join(x.description.split()) for x in section.value)
            items = (f"- `{name}`: {text}" for name, text in zip(names, texts, strict=True))
            yield f"{TITLES[section_name]}:\n\n" + "\n".join(items)
        else:
            yield f"{section_name.capitalize()}: " + " ".join(x.description for x in section.value)


def entry(name: str, member: griffe.Object | griffe.Alias, level: int) -> Iterator[str]:
    """Yields the heading, the signature and the documentation of a class or function."""
    yield f"{'#' * level} {name}"
    function = member.all_members.get("__init__") if member.is_class else member
    if function is not None:
        yield f"```text\n{signature(name, function)}\n```"
    yield from paragraphs(member.docstring)


def api_reference() -> Iterator[str]:
    """Covers each public name, and those of its methods whose docstring gives an example."""
    package = griffe.load("bigbird_ckpt", search_paths=[ROOT])
    names, described = sorted(bigbird_ckpt.__all__, key=str.lower), {}
    yield ", ".join(f"[{name}](#{name.lower()})" for name in names)
    for name in names:
        member = package[f"_api.{name}"].final_target
        yield from entry(name, member, 2)
        shared = []
        for method in member.all_members.values() if member.is_class else ():
            if method.is_function and method.docstring and "Example:" in method.docstring.value:
                title = f"{name}.{method.name}"
                first = described.setdefault(method.docstring.value, title)
                if first == title:
                    yield from entry(title, method, 3)
                else:
                    shared.append(f"[{method.name}](#{first.lower().replace('.', '')})")
        if shared:
            yield f"It also has the methods {', '.join(shared)}."


def flag_row(flag: Setting) -> str:
    """Returns a table's row, with the names of other settings and of files as code."""
    meaning = re.sub(r"\b\w+(?:[_*]\w*|\.\*)(?:[=,*./]?[\w*])*", r"`\g<0>`", flag.help)
    choices = f" One of {', '.join(f'`{x}`' for x in flag.choices)}." if flag.choices else ""
    return f"| `{flag.name}` | `{flag.default}` | {meaning}{choices} |"


def flag_tables() -> Iterator[str]:
    """Covers the flags of training, and then those that only another command has."""
    groups, of_training = dict(GROUPS), {x.name for group in GROUPS.values() for x in group}
    for name, command in COMMANDS.items():
        flags = (flag for group in command.groups.values() for flag in group)
        groups[f"Only for `{name}`"] = tuple(x for x in flags if x.name not in of_training)
    for title, flags in groups.items():
        if flags:
            yield f"## {title}"
            yield "\n".join(
                ["| Flag | Default | Meaning |", "|---|---|---|", *map(flag_row, flags)]
            )


def pages() -> dict[pathlib.Path, str]:
    """Returns what each generated page should hold. Its hand-written start stays."""
    parts = {ROOT / "docs/api.md": api_reference(), ROOT / "docs/flags.md": flag_tables()}
    return {
        path: "\n\n".join([path.read_text("utf-8").partition(GENERATED)[0] + GENERATED, *rest])
        + "\n"
        for path, rest in parts.items()
    }


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content, "utf-8")
