"""BigBird's encoder, which is also what any sparse encoder is exported as."""

import functools

import numpy as np

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.functional.primitives import Activation
from bigbird_ckpt.models.bigbird.families.bert import Bert
from bigbird_ckpt.models.bigbird.families.roberta import CLASSIFIER_NAMES
from bigbird_ckpt.models.family import (
    ANSWERER,
    CLASSIFIER,
    GENERATOR,
    MASKED_LM,
    TAGGER,
    Json,
    Names,
    Readers,
    module_names,
)

SPARSE_KEYS = {
    "attention_type": ("attention_type", "block_sparse"),
    "block_size": ("block_size", 64),
    "num_rand_blocks": ("num_random_blocks", 3),
}
# Before `qa_outputs` it has one more feed-forward, with a residual and a norm as in a layer.
_EXPAND, _CONTRACT, _NORM = (
    f"qa_classifier/{part}" for part in ("intermediate/dense", "output/dense", "output/LayerNorm")
)


class BigBird(Bert):
    """BERT with block-sparse attention and RoBERTa's classifier."""

    model_type, class_name = "big_bird", "BigBird"
    keys = {
        **Bert.keys,
        **SPARSE_KEYS,
        "vocab_size": ("vocab_size", 50358),
        "hidden_act": ("hidden_act", "gelu_new"),
        "max_position_embeddings": ("max_position_embeddings", 4096),
        "rescale_embedding": ("rescale_embeddings", False),
    }
    translated_keys = "use_bias"
    implied = {"norm_type": "postnorm", "use_bias": True}
    pooler = "pooler"
    tokenizer_classes = (*Bert.tokenizer_classes, "BigBird")
    sentencepiece_file = "spiece.model"
    special_tokens = {"pad": "<pad>", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}

    def head_names(self, config: BigBirdConfig) -> dict[str, Names]:
        modules = {path: path.replace("/", ".") for path in (_EXPAND, _CONTRACT, _NORM)}
        answerer = module_names(modules | {"qa_outputs": "qa_classifier.qa_outputs"})
        return super().head_names(config) | {CLASSIFIER: CLASSIFIER_NAMES, ANSWERER: answerer}

    def names(self, config: BigBirdConfig, head: str) -> list[tuple[str, str]]:
        """Most of its classes keep a pooler that their head does not read."""
        unread = self.pooler_names(config, self.prefix)
        keeps_pooler = head in (CLASSIFIER, TAGGER, MASKED_LM)
        return [*(unread.items() if keeps_pooler else ()), *super().names(config, head)]

    def absent_biases(self, config: Json) -> tuple[str, ...]:
        return () if config.get("use_bias", True) else ("query/bias", "key/bias", "value/bias")

    def pooler_activation(self, config: BigBirdConfig, head: str) -> str | Activation:
        return config.hidden_act if head == CLASSIFIER else "tanh"

    def sees_token_types(self, options: Json, head: str) -> bool:
        """Its tokenizer gives none unless asked, which matters only to a trained classifier."""
        return head != CLASSIFIER or "token_type_ids" in options.get("model_input_names", ())

    def takes(self, config: BigBirdConfig, head: str) -> bool:
        return head != GENERATOR and config.norm_type == "postnorm"

    def with_stand_ins(self, readers: Readers, config: BigBirdConfig, head: str) -> Readers:
        """A head without the feed-forward gets one of zeros, and the last layer's gain and shift.

        That layer then only normalizes, and normalizing twice changes a value by a share of about
        `layer_norm_epsilon`.
        """
        if head != ANSWERER or f"{_NORM}/gamma" in readers:
            return readers
        width, inner = config.hidden_size, config.intermediate_size
        last = f"encoder/layer_{config.num_hidden_layers - 1}/output/LayerNorm"
        zeros = {
            f"{_EXPAND}/kernel": (width, inner),
            f"{_EXPAND}/bias": (inner,),
            f"{_CONTRACT}/kernel": (inner, width),
            f"{_CONTRACT}/bias": (width,),
            f"{last}/beta": (width,),
        }
        gain = np.sqrt(1 - config.layer_norm_epsilon)  # so that the second norm divides by 1
        return {
            **readers,
            **{f"{_NORM}/{part}": readers[f"{last}/{part}"] for part in ("gamma", "beta")},
            **{path: functools.partial(np.zeros, size, np.float32) for path, size in zeros.items()},
            f"{last}/gamma": functools.partial(np.full, width, gain, np.float32),
        }
