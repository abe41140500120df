"""Exact gradient checkpointing for TensorFlow and Keras 3, and BigBird models that use it."""

import sys
from typing import TYPE_CHECKING

__version__ = "0.2.0"

_RUN_AS_COMMANDS = (
    "bigbird_ckpt",
    "bigbird_ckpt.classifier.run_classifier",
    "bigbird_ckpt.pretrain.run_pretraining",
    "bigbird_ckpt.summarization.run_summarization",
)


def _is_own_command() -> bool:
    """Our commands check their flags and answer `--help` before TensorFlow is imported."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") in _RUN_AS_COMMANDS
    return "bigbird_ckpt_launcher" in sys.modules


if TYPE_CHECKING or not _is_own_command():
    from bigbird_ckpt._api import *  # noqa: F403
    from bigbird_ckpt._api import __all__ as __all__
