"""XLM-RoBERTa."""

from bigbird_ckpt.models.bigbird.families.roberta import Roberta
from bigbird_ckpt.models.family import ROBERTA_TEMPLATES, Json
from bigbird_ckpt.text.tokenization import SentencePieceModel, replace_first_pieces


class XlmRoberta(Roberta):
    """RoBERTa with a SentencePiece model. It is exported as a RoBERTa, which computes the same."""

    model_type, class_name = "xlm-roberta", "XLMRoberta"
    keys = {**Roberta.keys, "vocab_size": ("vocab_size", 30522)}
    tokenizer_classes = ("XLMRoberta",)
    sentencepiece_file = "sentencepiece.bpe.model"
    special_tokens = {"pad": "<pad>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"}
    templates = ROBERTA_TEMPLATES

    def arrange_pieces(self, model: SentencePieceModel, options: Json) -> None:
        """Its ids begin with fairseq's four special ones."""
        replace_first_pieces(model, 3, ["<s>", "<pad>", "</s>", "<unk>"])
