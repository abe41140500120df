"""Measures the classifier's training step in a process of its own."""

import json
import os
import subprocess
import sys

import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.recompute.runtime.memory import step_memory
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.training.stepping import steps


def measure(params: Params) -> int:
    """Returns the step memory, in bytes, of the trainer's own step on a batch with no padding."""
    script = f"import {__name__} as memory; memory._serve()"
    child = subprocess.run(
        [sys.executable, "-c", script],
        input=json.dumps(params),
        # oneDNN's allocator pools freed tensors, so a warm step would seem to need no memory.
        env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2]
        raise OSError(f"Measuring memory failed with exit status {child.returncode}: {cause}")
    return int(child.stdout.split()[-1])


def _serve() -> None:
    task = ClassifierTask(json.load(sys.stdin))
    step, settings = steps.TrainStep(task, task.build_model()), task.settings
    shape = (settings.optimizer.train_batch_size, settings.data.max_encoder_length)
    ids = tf.random.uniform(shape, 1, settings.data.vocab_size, tf.int32)
    print(step_memory(lambda: step.gradients((ids, tf.zeros(shape[0], tf.int32)))))
