import collections
import operator

from hypothesis import given
from hypothesis import strategies as st

from bigbird_ckpt.data import holdout

TEXT, LABEL = operator.itemgetter(0), operator.itemgetter(1)
LABELS = st.lists(st.integers(0, 3), min_size=1, max_size=200)


def sides(records, share=0.1, seed=0, ledger=None):
    return [list(x or ()) for x in holdout.hold_out(records, TEXT, LABEL, share, seed, ledger)]


def numbered(labels):
    return [(f"text {number}", label) for number, label in enumerate(labels)]


@given(LABELS, st.floats(0, 0.5), st.integers(0, 9))
def test_each_stratum_gives_its_share_and_keeps_a_record(labels, share, seed):
    train, held = sides(records := numbered(labels), share, seed)
    assert sorted(train + held) == sorted(records) and set(map(LABEL, train)) == set(labels)
    counts = collections.Counter(map(LABEL, held))
    assert all(abs(counts[x] - share * labels.count(x)) <= 2 for x in labels)


def test_the_seed_and_the_texts_alone_decide():
    records = numbered([0, 1] * 50)
    held = sides(records, seed=1)[1]
    assert held == sides(records[::-1], seed=1)[1][::-1] != sides(records, seed=2)[1]
    assert sum(map(LABEL, held)) == 5 == len(held) / 2


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 2)), min_size=1, max_size=60))
def test_no_document_is_on_both_sides(pairs):
    records = [(f"text{' ' * (1 + row % 2)}{x}", label) for row, (x, label) in enumerate(pairs)]
    train, held = sides(records, 0.4)
    assert not {x.split()[1] for x, _ in train} & {x.split()[1] for x, _ in held}
    assert set(map(LABEL, train)) == set(map(LABEL, records))


@given(LABELS, LABELS, st.floats(0.05, 0.5), st.integers(0, 9))
def test_a_ledger_keeps_each_document_on_its_side(first, more, share, seed):
    before = sides(numbered(first), 0.2)
    ledger = holdout.Ledger().extended(*(holdout.hashes_of(side, TEXT) for side in before))
    after = sides(numbered(first + more)[::-1], share, seed, ledger)
    assert all({*old} <= {*new} for old, new in zip(before, after, strict=True))


def test_what_stored_runs_rely_on_stays():
    assert holdout.document_hash(" cafe\u0301\r\nau lait") == 4644431602863541729
    assert [*holdout.held_by_position(range(40), lambda x: x % 2, 0.1, 0).nonzero()[0]] == [
        2,
        3,
        23,
        36,
    ]
