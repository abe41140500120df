import collections

from hypothesis import given
from hypothesis import strategies as st

from bigbird_ckpt.data.holdout import hold_out


@given(st.lists(st.integers(0, 3), min_size=1, max_size=200), st.floats(0, 0.5), st.integers(0, 9))
def test_each_stratum_gives_its_share_and_keeps_a_record(labels, share, seed):
    records = list(enumerate(labels))
    train, held = (list(x or ()) for x in hold_out(records, lambda r: r[1], share, seed))
    assert sorted(train + held) == records and {label for _, label in train} == set(labels)
    counts = collections.Counter(label for _, label in held)
    assert all(abs(counts[x] - share * labels.count(x)) <= 2 for x in labels)


def test_the_seed_alone_decides():
    def held(seed):
        return list(hold_out(range(100), lambda x: x % 2, 0.1, seed)[1])

    assert held(1) == held(1) != held(2) and sum(x % 2 for x in held(1)) == 5 == len(held(1)) / 2
