"""Trains and evaluates a summarizer. As a script, it is `bigbird-ckpt summarize`."""

# ruff: noqa: E402

if __name__ == "__main__":
    # Ahead of the imports, so that --help and bad flags do not wait for TensorFlow.
    import sys

    from bigbird_ckpt import cli

    sys.exit(cli.main(["summarize", *sys.argv[1:]]))

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.core import flags
from bigbird_ckpt.tasks.summarization.inputs import input_fn_builder
from bigbird_ckpt.tasks.summarization.loss import padded_cross_entropy_loss
from bigbird_ckpt.tasks.summarization.task import SummarizationTask
from bigbird_ckpt.training import trainer
from bigbird_ckpt.training.task import Results

__all__ = ["FLAGS", "input_fn_builder", "main", "padded_cross_entropy_loss", "run"]

FLAGS = flags.FLAGS


def run(params: Params) -> Results | None:
    """Runs with `params` over the flags' defaults, and returns the evaluation's results if any."""
    return trainer.run(SummarizationTask, params)


def main(_: object = None) -> None:
    """Runs with the values of `FLAGS`. Suits `absl.app.run` and notebooks."""
    run(flags.as_dictionary("summarization"))
