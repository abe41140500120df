"""`bigbird-ckpt predict` from Python: `predict.run({"run_dir": ..., "input_file": ...})`."""

from bigbird_ckpt.commands.predict import run

__all__ = ["run"]
