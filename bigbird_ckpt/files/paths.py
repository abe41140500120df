"""Paths as users give them."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def local_path(path: PathLike, name: str) -> Path:
    """Returns `path` with `~` expanded. A URL is refused, in a message that calls it `name`."""
    text = os.fspath(path)
    if "://" in text:
        raise ValueError(
            f"{name} is {text!r}, but {text.partition('://')[0]}:// locations are not supported; "
            "save the files locally and give their path."
        )
    return Path(os.path.expanduser(text))
