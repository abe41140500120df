"""Checks examples that were tokenized and masked beforehand, as for BERT."""

from bigbird_ckpt.data.records import Record
from bigbird_ckpt.tasks.pretraining.features import Features


def read_features(
    record: Record,
    length: int,
    max_predictions: int,
    vocab_size: int,
    type_vocab_size: int,
    use_nsp: bool,
    pad_id: int = 0,
) -> Features:
    """Returns a record's fields without their padding, which may be of any length."""
    ids = record.integers("input_ids", vocab_size, "the vocabulary's size")
    segments = record.integers("segment_ids", type_vocab_size, "--type_vocab_size")
    positions = record.integers("masked_lm_positions", len(ids), "the length of input_ids")
    targets = record.integers("masked_lm_ids", vocab_size, "the vocabulary's size")
    weights = record.integers("masked_lm_weights", 2)
    if len(ids) != len(segments) or not len(positions) == len(targets) == len(weights):
        raise record.error(
            f"input_ids and segment_ids have {len(ids)} and {len(segments)} values, and the "
            f"masked_lm fields {len(positions)}, {len(targets)} and {len(weights)}; give each "
            "group one length."
        )
    used = max((place + 1 for place, token in enumerate(ids) if token != pad_id), default=0)
    if used > length:
        raise record.error(f"input_ids has {used} tokens; raise --max_encoder_length to that.")
    kept = [place for place, weight in enumerate(weights) if weight]
    if len(kept) > max_predictions:
        raise record.error(
            f"there are {len(kept)} predictions; raise --max_predictions_per_seq to that."
        )
    positions, targets = [positions[i] for i in kept], [targets[i] for i in kept]
    if padded := [position for position in positions if ids[position] == pad_id]:
        raise record.error(f"position {padded[0]} is padding; give it the masked_lm_weight 0.")
    name, labels = "next_sentence_labels", [0]
    if use_nsp or record.has(name):
        labels = record.integers(name, 2)
        if len(labels) != 1:
            raise record.error(f"{name!r} has {len(labels)} values; give one.")
    return Features(ids[:used], segments[:used], positions, targets, [1] * len(kept), labels)
