import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.core import flags
from bigbird_ckpt.tasks.classification.model import Classifier, ClassifierLossLayer

X = np.random.default_rng(0).normal(size=(4, 8)).astype("float32")
LABELS = np.array([0, 2, 1, 2])


def test_the_head_gives_the_mean_cross_entropy():
    head = ClassifierLossLayer(8, 3, dropout_prob=0.5, name="bert/classifier")
    assert [w.path for w in head.weights] == ["bert/classifier/kernel", "bert/classifier/bias"]
    head.bias.assign([1, 0, -1])
    logits = X @ head.kernel.numpy() + [1, 0, -1]
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    loss, log_probs = head(X, LABELS)
    np.testing.assert_allclose(log_probs, expected, atol=1e-5)
    assert float(loss) == pytest.approx(-expected[range(4), LABELS].mean(), abs=1e-5)
    assert float(head(X)[0]) == 0
    assert float(head(X, LABELS, training=True)[0]) != float(loss)


def test_a_label_out_of_range_is_not_a_zero_loss():
    assert np.isnan(ClassifierLossLayer(8, 2)(X, LABELS)[0])


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_results_stay_float32_under_mixed_precision(policy):
    loss, log_probs = ClassifierLossLayer(8, 3, 0.1, dtype=policy)(X, LABELS, training=True)
    assert loss.dtype == log_probs.dtype == tf.float32


def test_a_saved_model_loads_with_the_same_paths_and_results(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    params = flags.defaults() | sizes | {"num_hidden_layers": 1, "max_encoder_length": 4}
    ids = keras.Input((4,), dtype="int32")
    model = keras.Model(ids, Classifier(params)(ids)[1])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [w.path for w in loaded.weights] == [w.path for w in model.weights]
    batch = np.array([[5, 6, 7, 0]], "int32")
    np.testing.assert_array_equal(loaded(batch), model(batch))
