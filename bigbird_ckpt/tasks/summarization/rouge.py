"""ROUGE, as computed by `rouge-score`."""

import statistics
import unicodedata
from collections.abc import Iterable

import regex
from rouge_score import rouge_scorer, tokenizers

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_SENTENCE_END = regex.compile(r"(?<=[.!?\u061f\u0964])\s+|(?<=[\u3002\uff01\uff1f])\s*")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|(?:[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]\p{{M}}*)+",
    regex.V1,
)


class _AnyScript(tokenizers.DefaultTokenizer):
    """The library's own tokenizer drops all but the letters a to z and digits."""

    def tokenize(self, text: str) -> list[str]:
        words, stems = (
            _WORD.findall(unicodedata.normalize("NFKC", text).casefold()),
            super().tokenize,
        )
        return [token for word in words for token in (stems(word) if word.isascii() else [word])]


def rouge(pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
    """Returns the mean F1 of each kind, from 0 to 100, over `(reference, summary)` pairs.

    English words are stemmed. In scripts without spaces, each character counts as a word. For
    `rougeLsum`, a sentence ends at a newline or at its closing mark.
    """
    scorer = rouge_scorer.RougeScorer(KINDS, tokenizer=_AnyScript(use_stemmer=True))
    scores = [scorer.score(*(_SENTENCE_END.sub("\n", text) for text in pair)) for pair in pairs]
    return {name: 100 * statistics.fmean(s[name].fmeasure for s in scores) for name in KINDS}
