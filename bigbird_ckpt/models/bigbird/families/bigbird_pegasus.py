"""BigBirdPegasus."""

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.models.bigbird.families.bart import Bart
from bigbird_ckpt.models.bigbird.families.big_bird import SPARSE_KEYS
from bigbird_ckpt.models.family import Json, Names
from bigbird_ckpt.text.tokenization import SentencePieceModel, replace_first_pieces

_FROM_BART = ("layer_norm_epsilon", "separate_decoder_positions", "use_logits_bias", "text_rules")


class BigBirdPegasus(Bart):
    """A pre-norm BART with a block-sparse encoder, whose attention usually has no biases."""

    model_type, class_name = "bigbird_pegasus", "BigBirdPegasus"
    keys = {
        **Bart.keys,
        **SPARSE_KEYS,
        "vocab_size": ("vocab_size", 96103),
        "num_hidden_layers": ("encoder_layers", 16),
        "num_decoder_layers": ("decoder_layers", 16),
        "hidden_act": ("activation_function", "gelu_new"),
        "max_position_embeddings": ("max_position_embeddings", 4096),
        "rescale_embedding": ("scale_embedding", True),
        "use_bias": ("use_bias", False),
        "pad_id": ("pad_token_id", 0),
        "end_id": ("eos_token_id", 1),
    }
    aliases = {**Bart.aliases, "attention_probs_dropout_prob": "attention_dropout"}
    older_keys = {}
    implied = {
        **{name: Bart.implied[name] for name in _FROM_BART},
        "scope": "pegasus",
        "norm_type": "prenorm",
    }
    norms = ("attention/self", "intermediate", "attention/encdec")
    encoder_attention = {
        **{f"attention/self/{x}": f"self_attn.self.{x}" for x in ("query", "key", "value")},
        "attention/output/dense": "self_attn.output",
    }
    tokenizer_classes = ("Pegasus",)
    sentencepiece_file = "spiece.model"
    special_tokens = {"pad": "<pad>", "end": "</s>"}
    templates = ("$A {end}", "$A $B {end}")

    def position_offset(self, pad_id: int) -> int:
        return 0

    def body_names(self, config: BigBirdConfig) -> Names:
        return {
            path: name
            for path, name in super().body_names(config).items()
            if config.use_bias or not ("/attention/" in path and path.endswith("/bias"))
        }

    def arrange_pieces(self, model: SentencePieceModel, options: Json) -> None:
        """Pegasus' vocabulary gets `offset` reserved ids after the first two; BigBird's none."""
        if offset := options.get("offset"):
            reserved = ["<mask_1>", "<mask_2>", *(f"<unk_{i}>" for i in range(2, offset))]
            replace_first_pieces(model, 2, ["<pad>", "</s>", *reserved])
