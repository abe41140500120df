"""Google's module name for the models."""

from bigbird_ckpt.models.bigbird.bert import BertModel
from bigbird_ckpt.models.bigbird.seq2seq import TransformerModel

__all__ = ["BertModel", "TransformerModel"]
