import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.training import inference
from bigbird_ckpt.training.stepping.layout import Layout

TASK = ClassifierTask({"max_encoder_length": 3000, "jit_compile": False})


def lengths_and_widths(lengths):
    def measure(batch):
        real = tf.math.count_nonzero(batch[0], 1)
        return {"real": real, "width": tf.fill(real.shape, batch[0].shape[1])}

    store = TokenStore(([[1] * length] for length in lengths), [(3000,)])
    rows = list(inference.Runner(TASK.settings, measure, Layout(), [0]).rows(store, "Test"))
    return ([int(row[name]) for row in rows] for name in ("real", "width"))


@settings(max_examples=10)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=60))
def test_every_example_comes_back_whole_and_in_order(lengths):
    assert next(lengths_and_widths(lengths)) == lengths


def test_short_documents_get_little_padding():
    _, widths = lengths_and_widths([20, 2900, *[50] * 1100])
    assert (widths[1], np.median(widths)) == (3000, 64) and len(set(widths)) == 2


def test_many_documents_of_varied_length_get_little_padding_and_few_compilations():
    lengths = np.random.default_rng(0).integers(130, 400, 600).tolist()
    _, widths = lengths_and_widths(lengths)
    assert sum(widths) < 1.12 * sum(lengths) and len(set(widths)) <= 8
    _, widths = lengths_and_widths(lengths[:8])
    assert set(widths) == {512}
