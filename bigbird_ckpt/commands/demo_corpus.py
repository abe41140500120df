"""Long documents that every machine has: the standard library's source, labelled by package."""

import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from bigbird_ckpt.files.writing import write_atomically

PACKAGES = ("asyncio", "email", "encodings", "multiprocessing", "xml")

_DOCUMENT_LENGTH = 16_000  # Characters: about 4096 tokens.
_MIN_LENGTH = 3_000
_FILES_PER_PACKAGE = 28


def write_corpus(folder: Path) -> None:
    """Writes `train.jsonl` and `test.jsonl`.

    Long files are cut into several documents. Every fourth file goes to the test set whole, so no
    file is on both sides.
    """
    splits: dict[str, list[dict]] = {"train": [], "test": []}
    for package in PACKAGES:
        for index, (name, source) in enumerate(_sources(package)):
            splits["test" if index % 4 == 1 else "train"] += [
                {"text": text, "label": package, "file": name} for text in _documents(source)
            ]
    for split, examples in splits.items():
        with write_atomically(folder / f"{split}.jsonl") as file:
            file.writelines(json.dumps(example).encode() + b"\n" for example in examples)


def _sources(package: str) -> list[tuple[str, str]]:
    root = Path(sysconfig.get_path("stdlib"))
    sources = [
        (path.relative_to(root).as_posix(), source)
        for path in sorted((root / package).rglob("*.py"))
        if len(source := path.read_text("utf-8", "replace")) >= _MIN_LENGTH
    ]
    if len(sources) < 4:
        raise ValueError(
            f"The demo reads the source files in {root / package}, which this Python lacks; "
            "run it with a full installation."
        )
    return sources[:: max(1, len(sources) // _FILES_PER_PACKAGE)][:_FILES_PER_PACKAGE]


def _documents(source: str) -> Iterator[str]:
    for start in range(0, len(source) - _MIN_LENGTH + 1, _DOCUMENT_LENGTH):
        yield source[start : start + _DOCUMENT_LENGTH]
