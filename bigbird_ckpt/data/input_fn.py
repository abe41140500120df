"""What the `input_fn_builder`s of all tasks share."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from bigbird_ckpt.data.batches import evaluation_batches, training_batches
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.text.vocabulary import Vocabulary

InputFn = Callable[[Mapping[str, Any]], tf.data.Dataset]


def build_input_fn(
    tokenize: Callable[[Vocabulary, PathLike | None], Examples],
    vocab_model_file: PathLike,
    is_training: bool,
    tmp_dir: PathLike | None,
) -> InputFn:
    """Calls `tokenize(vocabulary, tmp_dir)` at once, and returns a function that batches that."""
    if not vocab_model_file:
        raise ValueError("vocab_model_file is missing; give the path of a SentencePiece model.")
    vocabulary = Vocabulary.from_file(vocab_model_file)
    if tmp_dir is not None:
        tmp_dir = local_path(tmp_dir, "tmp_dir")
        tmp_dir.mkdir(parents=True, exist_ok=True)
    examples = tokenize(vocabulary, tmp_dir)

    def input_fn(params: Mapping[str, Any]) -> tf.data.Dataset:
        if params["batch_size"] < 1:
            raise ValueError(f"batch_size is {params['batch_size']}; use at least 1.")
        if is_training:
            return training_batches(examples, params["batch_size"], params.get("seed", 0))
        return evaluation_batches(examples, params["batch_size"])

    return input_fn
