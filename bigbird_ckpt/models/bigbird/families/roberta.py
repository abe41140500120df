"""RoBERTa."""

from typing import Any

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.functional.primitives import gelu_erf, get_activation
from bigbird_ckpt.models.bigbird.families.bert import Bert, masked_lm_names
from bigbird_ckpt.models.family import (
    ANSWERER,
    CLASSIFIER,
    MASKED_LM,
    TAGGER,
    Json,
    Names,
    module_names,
)

# This head's own dense layer is our pooler.
CLASSIFIER_NAMES = module_names(
    {"pooler/dense": "classifier.dense", "classifier": "classifier.out_proj"}
)


class Roberta(Bert):
    """BERT with other heads. Its positions count real tokens, from just after the padding id."""

    model_type, class_name, prefix = "roberta", "Roberta", "roberta."
    keys = {**Bert.keys, "vocab_size": ("vocab_size", 50265), "pad_id": ("pad_token_id", 1)}
    implied = {**Bert.implied, "positions_skip_padding": True}
    tied_words = ("lm_head.decoder.weight",)

    def position_offset(self, pad_id: int) -> int:
        return pad_id + 1

    def to_params(self, config: Json, origin: str) -> dict[str, Any]:
        """Its `max_position_embeddings` includes the rows that no real token uses."""
        params = super().to_params(config, origin)
        if params["pad_id"] in (config.get("bos_token_id"), config.get("eos_token_id")):
            raise ValueError(
                f"{origin} has pad_token_id={params['pad_id']}, which also starts or ends a text, "
                "so that token has no position there; use another model."
            )
        params["max_position_embeddings"] -= self.position_offset(params["pad_id"])
        return params

    def to_config(self, config: BigBirdConfig, head: str) -> dict[str, Any]:
        theirs = super().to_config(config, head)
        theirs["max_position_embeddings"] += self.position_offset(config.pad_id)
        return theirs

    def head_names(self, config: BigBirdConfig) -> dict[str, Names]:
        berts = super().head_names(config)
        heads = {CLASSIFIER: CLASSIFIER_NAMES, TAGGER: berts[TAGGER], ANSWERER: berts[ANSWERER]}
        if get_activation(config.hidden_act) is gelu_erf:  # which this head has in any case
            heads[MASKED_LM] = masked_lm_names(
                "lm_head.dense", "lm_head.layer_norm", "lm_head.bias"
            )
        return heads

    def takes(self, config: BigBirdConfig, head: str) -> bool:
        is_roberta = config.positions_skip_padding or config.family == self.model_type
        return is_roberta and super().takes(config, head)
