"""The fields of a pre-training example, under the names of BERT's TFRecords."""

from typing import Any, NamedTuple

from bigbird_ckpt.data.examples import Shape


class Features(NamedTuple):
    """One example or a batch. A weight is 1 for a prediction and 0 for padding.

    A next-sentence label is 0 if the second segment follows the first, and 1 if it is another's.
    """

    input_ids: Any
    segment_ids: Any
    masked_lm_positions: Any
    masked_lm_ids: Any
    masked_lm_weights: Any
    next_sentence_labels: Any


def feature_shapes(length: int, max_predictions: int) -> tuple[Shape, ...]:
    """Returns the shape of each field in a batch row."""
    tokens, predictions = (length,), (max_predictions,)
    return tokens, tokens, predictions, predictions, predictions, ()
