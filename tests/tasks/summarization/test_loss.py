import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.core import flags
from bigbird_ckpt.summarization.run_summarization import padded_cross_entropy_loss
from bigbird_ckpt.tasks.summarization.task import SummarizationTask
from bigbird_ckpt.training.stepping import steps

LABELS = np.array([[3, 4, 1, 0], [2, 1, 0, 0]], "int32")
PARAMS = flags.defaults("summarization") | {
    **{"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1},
    **{"vocab_size": 9, "max_encoder_length": 4, "max_decoder_length": 4, "jit_compile": False},
    **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.5},
    **{"optimizer": "SGD", "num_warmup_steps": 0, "scope": "pegasus", "use_bias": False},
}


@settings(max_examples=25)
@given(st.integers(0, 99), st.floats(0.001, 0.9))
def test_the_loss_is_the_mean_divergence_at_real_tokens(seed, smoothing):
    logits = np.random.default_rng(seed).normal(size=(2, 4, 5))
    wanted = np.where(LABELS[..., None] == np.arange(5), 1 - smoothing, smoothing / 4)
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    expected = (wanted * (np.log(wanted) - log_probs)).sum(-1)[LABELS > 0].mean()
    loss = padded_cross_entropy_loss(logits.astype("float32"), LABELS, smoothing, 5)
    assert float(loss) == pytest.approx(expected, abs=1e-5)


def test_edge_cases():
    logits = tf.zeros((2, 4, 5), tf.float16)
    assert float(padded_cross_entropy_loss(logits, LABELS, 0, 5)) == pytest.approx(np.log(5))
    assert float(padded_cross_entropy_loss(logits, None, 0.1, 5)) == 0
    assert float(padded_cross_entropy_loss(logits, 0 * LABELS, 0.1, 5)) == 0
    assert np.isnan(padded_cross_entropy_loss(logits, 2 * LABELS, 0.1, 5))
    with pytest.raises(ValueError, match="vocab_size of 6"):
        padded_cross_entropy_loss(logits, LABELS, 0.1, 6)


def test_accumulated_batches_of_unequal_lengths_step_down_the_loss_of_the_whole():
    task = SummarizationTask(PARAMS)
    model = task.build_model()
    documents, summaries = tf.constant([[5, 6, 7, 8], [8, 7, 0, 0]]), tf.constant(LABELS)
    with tf.GradientTape() as tape:
        (_, logits, _), _ = model(documents, summaries, training=True)
        whole = padded_cross_entropy_loss(logits, summaries, 0.1, 9)
    expected = {
        w.path: w.numpy() - 0.32 / np.sqrt(8) * tf.convert_to_tensor(g).numpy()
        for w, g in zip(model.weights, tape.gradient(whole, model.weights), strict=True)
    }
    positions = model.embeder.position_embeddings
    expected[positions.path] = positions.numpy()  # Pegasus' table is fixed.
    batches = [(documents[i : i + 1], summaries[i : i + 1]) for i in range(2)]
    assert steps.TrainStep(task, model)(batches) == pytest.approx(float(whole), abs=1e-5)
    for weight in model.weights:
        np.testing.assert_allclose(weight, expected[weight.path], atol=1e-5, err_msg=weight.path)
