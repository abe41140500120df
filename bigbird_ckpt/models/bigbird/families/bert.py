"""BERT, from which the other encoders derive."""

from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.functional.primitives import get_activation
from bigbird_ckpt.models.bigbird.families.base import BigBirdFamily
from bigbird_ckpt.models.family import (
    ANSWERER,
    CLASSIFIER,
    MASKED_LM,
    NO_HEAD,
    PRETRAINING,
    TAGGER,
    Json,
    Names,
    layer_names,
    module_names,
)

_SAME_KEYS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "initializer_range": 0.02,
}
_LAYER = (
    *(f"attention/self/{part}" for part in ("query", "key", "value")),
    *("attention/output/dense", "attention/output/LayerNorm"),
    *("intermediate/dense", "output/dense", "output/LayerNorm"),
)


class Bert(BigBirdFamily):
    """A post-norm encoder with full attention."""

    model_type, class_name, prefix = "bert", "Bert", "bert."
    keys: Mapping[str, tuple[str, Any]] = {
        **{name: (name, default) for name, default in _SAME_KEYS.items()},
        "pad_id": ("pad_token_id", 0),
        "layer_norm_epsilon": ("layer_norm_eps", 1e-12),
    }
    # Early checkpoints describe their pooler and their sizes again, and nothing reads that.
    harmless_keys = """
        directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers
        pooler_size_per_head pooler_type embedding_size
    """
    implied: Json = {
        "norm_type": "postnorm",
        "use_bias": True,
        "norm_before_dropout": True,
        "rescale_embedding": False,
        "attention_type": "original_full",
        "block_size": 64,  # for when the model is made longer
    }
    tied_words: tuple[str, ...] = ("cls.predictions.decoder.weight",)
    pooler = "pooler.dense"

    def body_names(self, config: BigBirdConfig) -> Names:
        tables = [f"{name}_embeddings" for name in ("word", "position", "token_type")]
        modules = {path: path.replace("/", ".") for path in _LAYER}
        return (
            {f"embeddings/{table}": f"embeddings.{table}.weight" for table in tables}
            | module_names({"encoder/LayerNorm": "embeddings.LayerNorm"})
            | layer_names("encoder", "encoder.layer", config.num_hidden_layers, modules)
        )

    def pooler_names(self, config: BigBirdConfig, prefix: str) -> Names:
        return module_names({"pooler/dense": prefix + self.pooler})

    def head_names(self, config: BigBirdConfig) -> dict[str, Names]:
        pooler = self.pooler_names(config, self.prefix)
        transform = "cls.predictions.transform"
        words = masked_lm_names(
            f"{transform}.dense", f"{transform}.LayerNorm", "cls.predictions.bias"
        )
        sentences = {
            "cls/seq_relationship/output_weights": "cls.seq_relationship.weight",
            "cls/seq_relationship/output_bias": "cls.seq_relationship.bias",
        }
        return {
            CLASSIFIER: pooler | module_names({"classifier": "classifier"}),
            TAGGER: module_names({"tagger": "classifier"}),
            ANSWERER: module_names({"qa_outputs": "qa_outputs"}),
            MASKED_LM: words,
            PRETRAINING: pooler | words | sentences,
        }

    def takes(self, config: BigBirdConfig, head: str) -> bool:
        is_alike = config.norm_before_dropout
        if head == CLASSIFIER:
            wanted = self.pooler_activation(config, head)
            is_alike = get_activation(config.pooler_act) is get_activation(wanted)
        return (
            is_alike
            and head in (NO_HEAD, *self.head_names(config))
            and (config.attention_type, config.norm_type) == ("original_full", "postnorm")
            and not config.rescale_embedding
        )


def masked_lm_names(dense: str, norm: str, bias: str) -> Names:
    """Returns the weights of the head that scores words, given their names for its parts."""
    path = "cls/predictions"
    transform = {f"{path}/transform/dense": dense, f"{path}/transform/LayerNorm": norm}
    return module_names(transform) | {f"{path}/output_bias": bias}
