"""Keeping compiled programs between commands. They can be deleted at any time."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
from pathlib import Path

import numpy

from bigbird_ckpt.recompute.runtime.cache_folder import cache_folder

_VERSION = 1
_TENSORFLOW = ("tensorflow", "tf_nightly", "tf-nightly")
_MOST_BYTES = 2**29
_CACHE_FLAG = "--tf_xla_persistent_cache_directory"


def keep_compilations() -> Path | None:
    """Has TensorFlow store and reuse its CPU programs. Call it before TensorFlow is imported.

    Returns:
        The folder; None if it cannot be used, or if `TF_XLA_FLAGS` has a say of its own.
    """
    flags = os.environ.get("TF_XLA_FLAGS", "")
    key = repr([_VERSION, _machine(), flags, os.environ.get("XLA_FLAGS")])
    folder = cache_folder().absolute() / "xla" / hashlib.sha256(key.encode()).hexdigest()[:16]
    names_a_file = flags.strip() and not flags.lstrip().startswith("-")
    if _CACHE_FLAG in flags or names_a_file or "'" in str(folder):
        return None
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _drop_oldest(folder.parent)
    if not os.access(folder, os.W_OK):
        return None
    own = f"{_CACHE_FLAG}='{folder}' --tf_xla_persistent_cache_device_types=CPU"
    os.environ["TF_XLA_FLAGS"] = f"{flags} {own}"
    return folder


def _machine() -> list[object]:
    """Returns what decides the compiled code besides the program. A home folder may be shared."""
    packages = importlib.metadata.distributions()
    versions = sorted(p.version for p in packages if (p.name or "").startswith(_TENSORFLOW))
    return [
        versions,
        platform.node(),
        os.cpu_count(),
        numpy.show_config("dicts")["SIMD Extensions"],
    ]


def _drop_oldest(root: Path) -> None:
    total = 0
    for file in sorted(root.glob("*/*"), key=lambda file: -file.stat().st_mtime):
        total += file.stat().st_size
        if total > _MOST_BYTES:
            file.unlink()
