"""Combines a pretrained model's own settings with those that the user chose."""

from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.pretrained.weight_source import WeightSource

# With another value the weights would not fit, or would compute something else.
_FIXED = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "norm_type", "type_vocab_size"),
    *("rescale_embedding", "use_bias"),
)


def inherited(source: WeightSource, given: Mapping[str, Any], length: int) -> dict[str, Any]:
    """Returns the source's settings that `given` leaves open, for inputs of `length` tokens.

    A Hugging Face model that is shorter than that gets more positions, and sparse attention.
    """
    own = dict(source.params)
    for name in _FIXED:
        if name in given and given[name] != own.get(name, given[name]):
            raise ValueError(
                f"{name} is {given[name]!r}, but {source.path} has {own[name]!r}; leave it out."
            )
    if "num_labels" in given and given["num_labels"] != own.get("num_labels"):
        own.pop("label_names", None)
    if source.adapted:
        needed = max(length, given.get("max_decoder_length", 0))
        if length > own["max_position_embeddings"]:
            own["attention_type"] = "block_sparse"
        if needed > own["max_position_embeddings"]:
            own["max_position_embeddings"] = needed + -needed % (given.get("block_size") or 64)
    return {name: value for name, value in own.items() if name not in given}
