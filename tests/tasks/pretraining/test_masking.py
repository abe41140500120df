import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.data.batches import evaluation_batches, training_batches
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.tasks.pretraining.masking import MaskedDocuments, Masking

CLS, SEP, MASK, FIRST, SIZE = 65, 66, 67, 102, 4000


class EvenStarts:
    """A vocabulary in which the even ids start words."""

    def special(self, role):
        return {"pad": 0, "cls": CLS, "sep": SEP, "mask": MASK}[role]

    def word_starts(self):
        return [i % 2 == 0 for i in range(SIZE)]

    def ordinary_ids(self):
        return list(range(101, SIZE))


def masked(documents, *flags):
    """Each document is a list of word lengths. No id occurs twice, and ids rise."""
    texts, last = [], FIRST
    for sizes in documents:
        texts.append([])
        for size in sizes:
            texts[-1] += [last, *range(last + 1, last + 2 * size - 1, 2)]
            last += 2 * size
    store = TokenStore(([ids] for ids in texts), [(1,)])
    return texts, MaskedDocuments(store, EvenStarts(), Masking(*flags))


def unmasked(example):
    ids = np.array(example.input_ids)
    ids[example.masked_lm_positions] = example.masked_lm_ids
    return ids.tolist()


words = st.lists(st.integers(1, 4), min_size=1, max_size=40)


@given(words, st.integers(6, 60), st.floats(0.01, 1), st.integers(4, 20), st.integers(0, 99))
def test_spans_and_masks_are_whole_words_within_the_limits(sizes, length, share, most, epoch):
    [text], examples = masked([sizes], length, share, most)
    example = examples.example(0, (0, epoch))
    first, *span, last = ids = unmasked(example)
    start = text.index(span[0])
    assert (first, last, span) == (CLS, SEP, text[start : start + len(span)])
    assert span[0] % 2 == [*text, 0][start + len(span)] % 2 == 0
    assert len(ids) <= length
    assert span == text if len(text) <= length - 2 else len(span) > length - 2 - 4
    chosen = set(example.masked_lm_positions)
    assert 1 <= len(chosen) <= min(most, max(4, round(share * len(span))))
    assert chosen <= set(range(1, len(ids) - 1))
    for place in range(2, len(ids) - 1):
        if ids[place] % 2:
            assert (place in chosen) == (place - 1 in chosen)


@settings(max_examples=50)
@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=6), min_size=2, max_size=4))
def test_any_documents_give_pairs_that_fit(documents):
    for length in (5, 30):
        _, examples = masked(documents, length, 0.15, 3, True)
        ids, segments, _, _, weights, _ = examples.rows([(i, (0, 1)) for i in range(len(examples))])
        assert ((ids == SEP).sum(1) == 2).all() and (segments.sum(1) >= 2).all()
        assert weights.any(1).all()


def test_the_shares_of_masked_random_and_kept_and_the_reach_of_spans():
    [text], examples = masked([[1, 2, 3] * 50], 202, 0.15, 75)
    drawn = [examples.example(0, (0, epoch)) for epoch in range(300)]
    shown = np.concatenate([e.input_ids[e.masked_lm_positions] for e in drawn])
    hidden = np.concatenate([e.masked_lm_ids for e in drawn])
    assert len(shown) / (300 * 200) == pytest.approx(0.15, abs=0.003)
    assert np.mean(shown == MASK) == pytest.approx(0.8, abs=0.015)
    assert np.mean(shown == hidden) == pytest.approx(0.1, abs=0.015)
    assert shown[shown != MASK].min() > 100
    assert {i for e in drawn for i in unmasked(e)} == {CLS, SEP, *text}


def test_text_without_spaces_is_masked_piece_by_piece():
    _, examples = masked([[500]], 102, 0.15, 75)
    assert len(examples.example(0).masked_lm_positions) == 15


def test_the_second_segment_follows_or_is_another_documents():
    texts, examples = masked([[1, 2] * 20] * 3, 32, 0.15, 5, True)
    labels = []
    for epoch in range(200):
        example = examples.example(1, (0, epoch))
        ids = unmasked(example)
        cut = ids.index(SEP)
        first, second = ids[1:cut], ids[cut + 1 : -1]
        assert example.segment_ids == [0] * (cut + 1) + [1] * (len(second) + 1)
        labels += example.next_sentence_labels
        if labels[-1]:
            assert set(first) <= set(texts[1]) and not set(second) & set(texts[1])
        else:
            start = texts[1].index(first[0])
            assert first + second == texts[1][start : start + len(ids) - 3]
    assert 0.4 < np.mean(labels) < 0.6


def test_masks_change_with_epoch_and_seed_resume_exactly_and_stay_fixed_in_evaluation():
    _, examples = masked([[1, 2] * 30] * 3, 40, 0.3, 20)

    def rows(dataset, count):
        return [
            str([x.tolist() for x in r]) for r in dataset.unbatch().take(count).as_numpy_iterator()
        ]

    stream = rows(training_batches(examples, 2, seed=1), 12)
    assert len({*stream, *rows(training_batches(examples, 2, seed=2), 12)}) == 24
    assert rows(training_batches(examples, 5, seed=1, start=4), 8) == stream[4:]
    assert rows(evaluation_batches(examples, 1), 3) == rows(evaluation_batches(examples, 2), 3)
