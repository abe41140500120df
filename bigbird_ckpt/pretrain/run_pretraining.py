"""Pre-trains an encoder. As a script, it is `bigbird-ckpt pretrain`."""

# ruff: noqa: E402

if __name__ == "__main__":
    # Ahead of the imports, so that --help and bad flags do not wait for TensorFlow.
    import sys

    from bigbird_ckpt import cli

    sys.exit(cli.main(["pretrain", *sys.argv[1:]]))

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.core import flags
from bigbird_ckpt.tasks.pretraining.heads import MaskedLMLayer, NSPLayer
from bigbird_ckpt.tasks.pretraining.inputs import input_fn_builder
from bigbird_ckpt.tasks.pretraining.task import PretrainingTask
from bigbird_ckpt.training import trainer
from bigbird_ckpt.training.task import Results

__all__ = ["FLAGS", "MaskedLMLayer", "NSPLayer", "input_fn_builder", "main", "run"]

FLAGS = flags.FLAGS


def run(params: Params) -> Results | None:
    """Runs with `params` over the flags' defaults, and returns the evaluation's results if any."""
    return trainer.run(PretrainingTask, params)


def main(_: object = None) -> None:
    """Runs with the values of `FLAGS`. Suits `absl.app.run` and notebooks."""
    run(flags.as_dictionary("pretraining"))
