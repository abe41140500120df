"""Exact gradient checkpointing for TensorFlow and Keras 3, and BigBird models that use it."""

import importlib.util
import pathlib
import sys
from typing import TYPE_CHECKING, Any


def _is_own_command() -> bool:
    """The commands check their flags and answer `--help` before TensorFlow is imported."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run
        return __name__ in sys.orig_argv[-len(sys.argv)]
    return bool(sys.argv) and pathlib.Path(sys.argv[0]).stem == "bigbird-ckpt"


if TYPE_CHECKING or not _is_own_command():
    from bigbird_ckpt._api import *  # noqa: F403
    from bigbird_ckpt._api import __all__ as __all__
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}"):
            raise AttributeError(name)  # a submodule, which the import system will now load
        return getattr(importlib.import_module(f"{__name__}._api"), name)
