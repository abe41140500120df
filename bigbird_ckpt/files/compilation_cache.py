"""Keeping compiled programs between commands. They can be deleted at any time."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import numpy
from google.protobuf import empty_pb2, message, unknown_fields

from bigbird_ckpt.recompute.runtime.cache_folder import cache_folder

_VERSION = 1
_TENSORFLOW = ("tensorflow", "tf_nightly", "tf-nightly")
_MOST_BYTES = 2**29
_LEAST_FREE_BYTES = 2**28
_EXECUTABLE_FIELD = 3  # the last in a stored program, which is a protocol buffer
_CACHE_FLAG = "--tf_xla_persistent_cache_directory"
# What TensorFlow says, without naming the file, when a stored program is damaged.
_DAMAGE = re.compile(
    "Serialized (cache key|HLO) does not match|No binary found in serialized entry"
    "|Failed to parse serialized CpuAotCompilationResult|Failed to load AOT result"
    "|AOT compilation result does not have|No program shape found in the proto"
    "|Target arch mismatch|Invalid target machine features|Unknown opcode"
    "|Failed to materialize symbols|Failed to call host kernel"
    r"|Failed to add object file to dylib|Symbols not found: \[|not found \(type id: "
)


def keep_compilations() -> Path | None:
    """Has TensorFlow store and reuse its CPU programs. Call it before TensorFlow is imported.

    TensorFlow stops at a program that it cannot read or write. So files that are cut short are
    deleted first, and on a disk that is nearly full no new ones are stored.

    Returns:
        The folder; None if it cannot be used, or if `TF_XLA_FLAGS` has a say of its own.
    """
    flags = os.environ.get("TF_XLA_FLAGS", "")
    key = repr([_VERSION, _machine(), flags, os.environ.get("XLA_FLAGS")])
    folder = cache_folder().absolute() / "xla" / hashlib.sha256(key.encode()).hexdigest()[:16]
    names_a_file = flags.strip() and not flags.lstrip().startswith("-")
    if _CACHE_FLAG in flags or names_a_file or "'" in str(folder):
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # another command is doing the same
            _drop_oldest(folder.parent)
        for file in folder.glob("*.pb"):
            if not _is_whole(file):
                file.unlink(missing_ok=True)
        has_room = shutil.disk_usage(folder).free >= _LEAST_FREE_BYTES
    except OSError:
        return None
    if not os.access(folder, os.W_OK):
        return None
    cache_flags = f"{_CACHE_FLAG}='{folder}' --tf_xla_persistent_cache_device_types=CPU"
    cache_flags += "" if has_room else " --tf_xla_persistent_cache_read_only=true"
    os.environ["TF_XLA_FLAGS"] = f"{flags} {cache_flags}"
    return folder


def is_from_cache(error_message: str, folder: Path) -> bool:
    """Tells whether an error of TensorFlow's is known to come from the programs in this folder."""
    return str(folder) in error_message or bool(_DAMAGE.search(error_message))


def run_again_without(folder: Path) -> NoReturn:
    """Empties the cache, and replaces this process with the same command with the cache off."""
    shutil.rmtree(folder, ignore_errors=True)
    flags = os.environ["TF_XLA_FLAGS"].partition(_CACHE_FLAG)[0]
    sys.stderr.flush()
    environment = {**os.environ, "TF_XLA_FLAGS": f"{flags}{_CACHE_FLAG}="}
    os.execve(sys.executable, sys.orig_argv, environment)


def _is_whole(file: Path) -> bool:
    try:
        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(file.read_bytes()))
    except (OSError, message.DecodeError):
        return False
    return any(field.field_number == _EXECUTABLE_FIELD for field in fields)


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
