"""The entry point of `bigbird-ckpt`. The package sees it, and puts off importing TensorFlow."""

from bigbird_ckpt.cli import main

__all__ = ["main"]
