import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.data.batches import evaluation_batches, training_batches
from bigbird_ckpt.data.store import TokenStore

quick = settings(derandomize=True, deadline=None, max_examples=20)


def numbered(count):
    return TokenStore(([[i]] for i in range(count)), [()])


def draw(dataset, count):
    return [int(i) for (i,) in dataset.unbatch().take(count)]


@quick
@given(st.lists(st.lists(st.integers(1, 2**31 - 1), max_size=5), min_size=1), st.integers(1, 4))
def test_evaluation_gives_every_example_once_padded_with_zeros(documents, batch_size):
    store = TokenStore(((ids, [i]) for i, ids in enumerate(documents)), [(5,), ()])
    ids, numbers = map(np.concatenate, zip(*evaluation_batches(store, batch_size), strict=True))
    assert ids.tolist() == [document + [0] * (5 - len(document)) for document in documents]
    assert numbers.tolist() == list(range(len(documents)))


@quick
@given(st.integers(1, 9), st.integers(1, 12), st.integers(1, 12), st.integers(0, 20))
def test_epochs_are_whole_and_resume_anywhere_at_any_batch_size(count, size, other_size, start):
    store = numbered(count)
    stream = draw(training_batches(store, size, seed=1), 30)
    assert sorted(stream[:count]) == sorted(stream[count : 2 * count]) == list(range(count))
    assert draw(training_batches(store, other_size, seed=1, start=start), 10) == stream[start:][:10]


@quick
@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(0, 20))
def test_stratified_epochs_are_whole_and_keep_each_class_to_its_pace(labels, start):
    count, classes = len(labels), np.array(labels)
    store, sizes = numbered(count), np.bincount(classes)
    stream = draw(training_batches(store, 2, classes=classes), count + 30)
    assert sorted(stream[:count]) == list(range(count))
    assert draw(training_batches(store, 3, start=start, classes=classes), 10) == stream[start:][:10]
    for end in range(count):  # at any time, all classes are at about the same share of their own
        seen = np.bincount(classes[stream[:end]], minlength=len(sizes))[sizes > 0]
        assert max((seen - 1) / sizes[sizes > 0]) < min((seen + 1) / sizes[sizes > 0])


def test_the_order_changes_with_the_epoch_and_the_seed():
    first, second = (draw(training_batches(numbered(20), 4, seed), 40) for seed in (0, 1))
    assert first[:20] != first[20:]
    assert first != second


def test_the_fingerprint_follows_the_content():
    stores = [TokenStore(e, [(2,)]) for e in ([[[1, 2]], [[3]]], [[[1]], [[2, 3]]]) * 2]
    assert stores[0].fingerprint == stores[2].fingerprint != stores[1].fingerprint
