import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.core import flags
from bigbird_ckpt.tasks.pretraining import heads
from bigbird_ckpt.tasks.pretraining.task import PretrainingTask

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 50}
PARAMS = flags.defaults("pretraining") | SIZES | {"num_hidden_layers": 1, "use_nsp": True}


@pytest.fixture(scope="module")
def model():
    return PretrainingTask(PARAMS | {"initializer_range": 0.5}).make_model()


def test_upstreams_variable_names(model):
    assert {w.path: tuple(w.shape) for w in model.weights if not w.path.startswith("bert/")} == {
        "cls/predictions/output_bias": (50,),
        "cls/predictions/transform/dense/kernel": (8, 8),
        "cls/predictions/transform/dense/bias": (8,),
        "cls/predictions/transform/LayerNorm/gamma": (8,),
        "cls/predictions/transform/LayerNorm/beta": (8,),
        "cls/seq_relationship/output_weights": (2, 8),
        "cls/seq_relationship/output_bias": (2,),
    }


def test_the_masked_lm_head_follows_its_formula_whole_and_in_tiles(model, monkeypatch):
    rng, head = np.random.default_rng(0), model.masked_lm
    head.output_bias.assign(rng.normal(size=50))
    sequence = rng.normal(size=(2, 6, 8)).astype("float32")
    positions, labels = rng.integers(6, size=(2, 3)), rng.integers(50, size=(2, 3))
    weights = np.array([[1, 1, 0], [1, 0, 0]], "float32")
    x = np.take_along_axis(sequence, positions[..., None], 1) @ head.dense.kernel.numpy()
    x = tf.nn.gelu(x, approximate=True).numpy()
    x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    logits = x @ model.bert.embeder.word_embeddings.numpy().T + head.output_bias.numpy()
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    losses = -np.take_along_axis(expected, labels[..., None], -1)[..., 0]
    loss, log_probs = head(sequence, labels, weights, positions)
    np.testing.assert_allclose(log_probs, expected, atol=1e-4)
    assert float(loss) == pytest.approx(losses[weights > 0].mean(), abs=1e-4)
    hidden = head.transform(tf.constant(sequence), positions)
    np.testing.assert_allclose(head.losses_at(hidden, labels), losses, atol=1e-4)
    monkeypatch.setattr(heads, "_CANDIDATES", 16)
    np.testing.assert_array_equal(head.best_ids(hidden), logits.argmax(-1))


def test_the_next_sentence_head_follows_its_formula(model):
    pooled, head = np.eye(2, 8, dtype="float32"), model.next_sentence
    expected = tf.nn.log_softmax(head.output_weights.numpy().T[:2]).numpy()
    loss, log_probs = head(pooled, np.array([[1], [0]]))
    np.testing.assert_allclose(log_probs, expected, atol=1e-6)
    assert float(loss) == pytest.approx(-(expected[0, 1] + expected[1, 0]) / 2)
