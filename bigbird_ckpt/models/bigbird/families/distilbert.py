"""DistilBERT."""

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.models.bigbird.families.bert import Bert, masked_lm_names
from bigbird_ckpt.models.family import (
    ANSWERER,
    CLASSIFIER,
    MASKED_LM,
    TAGGER,
    Names,
    layer_names,
    module_names,
)

_EPSILON = 1e-12
_LAYER = {
    "attention/self/query": "attention.q_lin",
    "attention/self/key": "attention.k_lin",
    "attention/self/value": "attention.v_lin",
    "attention/output/dense": "attention.out_lin",
    "attention/output/LayerNorm": "sa_layer_norm",
    "intermediate/dense": "ffn.lin1",
    "output/dense": "ffn.lin2",
    "output/LayerNorm": "output_layer_norm",
}


class DistilBert(Bert):
    """BERT under other names, without token types. Only its classifier has a pooler."""

    model_type, class_name, prefix = "distilbert", "DistilBert", "distilbert."
    keys = {
        **{name: Bert.keys[name] for name in ("vocab_size", "max_position_embeddings")},
        **{name: Bert.keys[name] for name in ("initializer_range", "pad_id")},
        "hidden_size": ("dim", 768),
        "num_hidden_layers": ("n_layers", 6),
        "num_attention_heads": ("n_heads", 12),
        "intermediate_size": ("hidden_dim", 3072),
        "hidden_act": ("activation", "gelu"),
        "hidden_dropout_prob": ("dropout", 0.1),
        "attention_probs_dropout_prob": ("attention_dropout", 0.1),
    }
    aliases = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    # A table of sinusoids is among the weights, and nothing reads `hidden_act`.
    harmless_keys = "qa_dropout seq_classif_dropout sinusoidal_pos_embds tie_weights_ hidden_act"
    implied = {
        **Bert.implied,
        "type_vocab_size": 0,
        "layer_norm_epsilon": _EPSILON,
        "pooler_act": "relu",
    }
    tied_words = ("vocab_projector.weight",)

    def body_names(self, config: BigBirdConfig) -> Names:
        tables = ("word_embeddings", "position_embeddings")
        return (
            {f"embeddings/{table}": f"embeddings.{table}.weight" for table in tables}
            | module_names({"encoder/LayerNorm": "embeddings.LayerNorm"})
            | layer_names("encoder", "transformer.layer", config.num_hidden_layers, _LAYER)
        )

    def pooler_names(self, config: BigBirdConfig, prefix: str) -> Names:
        return {}

    def head_names(self, config: BigBirdConfig) -> dict[str, Names]:
        berts = super().head_names(config)
        return {
            CLASSIFIER: module_names(
                {"pooler/dense": "pre_classifier", "classifier": "classifier"}
            ),
            TAGGER: berts[TAGGER],
            ANSWERER: berts[ANSWERER],
            MASKED_LM: masked_lm_names(
                "vocab_transform", "vocab_layer_norm", "vocab_projector.bias"
            ),
        }

    def pooler_activation(self, config: BigBirdConfig, head: str) -> str:
        return "relu"

    def takes(self, config: BigBirdConfig, head: str) -> bool:
        """Its config can state neither token types nor an epsilon, so a model must have its own."""
        can_state = (config.type_vocab_size, config.layer_norm_epsilon) == (0, _EPSILON)
        return (
            config.family in (None, self.model_type) and can_state and super().takes(config, head)
        )
