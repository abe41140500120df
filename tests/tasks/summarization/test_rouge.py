import pytest
from rouge_score import rouge_scorer

from bigbird_ckpt.tasks.summarization.rouge import KINDS, rouge


@pytest.mark.parametrize(
    ("reference", "other"),
    [
        ("Кошка спит дома", "кошка спит здесь"),
        ("बिल्ली सोती है", "बिल्ली सोती थी"),
        ("猫在家。", "猫在此。"),
        ("Müller übt öfter", "Müller übt öder"),
    ],
)
def test_every_script_counts(reference, other):
    assert rouge([(reference, reference)]) == dict.fromkeys(KINDS, 100)
    assert rouge([(reference, other)])["rouge1"] == pytest.approx(200 / 3)


def test_english_gets_the_librarys_figures():
    pair = "The cats_2 weren't running, at 3.5 km/h", "A cat runs at 5 km"
    theirs = rouge_scorer.RougeScorer(KINDS, use_stemmer=True).score(*pair)
    assert rouge([pair]) == pytest.approx({name: 100 * x.fmeasure for name, x in theirs.items()})
