"""ROUGE, as computed by `rouge-score`."""

import re
import statistics
from collections.abc import Iterable

from rouge_score import rouge_scorer, tokenizers

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


def rouge(pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
    """Returns the mean F1 of each kind, from 0 to 100, over `(reference, summary)` pairs.

    Words are stemmed. For `rougeLsum`, a sentence ends at a newline or at `.`, `!` or `?` before
    white space.
    """
    scorer = rouge_scorer.RougeScorer(KINDS, tokenizer=tokenizers.DefaultTokenizer(True))
    scores = [scorer.score(*(_SENTENCE_END.sub("\n", text) for text in pair)) for pair in pairs]
    return {name: 100 * statistics.fmean(s[name].fmeasure for s in scores) for name in KINDS}
