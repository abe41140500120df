"""The ways in which upstream's notebooks call the package."""

from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.classifier import run_classifier
from bigbird_ckpt.core import flags, modeling, utils
from bigbird_ckpt.summarization import run_summarization

VOCABULARY = Path(__file__).parents[1] / "fixtures/formats/1/run/vocab.model"
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY |= {"max_encoder_length": 8, "max_position_embeddings": 8, "max_decoder_length": 4}
TINY |= {"vocab_size": 20, "beam_size": 1}
IDS, LABELS = tf.constant([[3, 4, 5, 6, 7, 8, 0, 0]] * 2), tf.constant([0, 1])


def test_training_may_be_given_by_position():
    model = modeling.BertModel(TINY)
    head = run_classifier.ClassifierLossLayer(8, 2, 0.5, utils.create_initializer(1.0))
    pooled = model(IDS, None, False)[1]
    np.testing.assert_array_equal(pooled, model(IDS)[1])
    assert not np.array_equal(model(IDS, None, True)[1], pooled)
    assert (
        head(pooled, LABELS, False)[0] == head(pooled, LABELS)[0] != head(pooled, LABELS, True)[0]
    )


@pytest.mark.parametrize("kind", [modeling.BertModel, modeling.TransformerModel])
def test_a_loop_over_the_weights_names_loads_a_checkpoint(kind, tmp_path):
    trained, model = (kind(TINY | {"couple_encoder_decoder": True}) for _ in range(2))
    prefix, names = str(tmp_path / "model.ckpt-0"), [w.path for w in trained.weights]
    values = [w.numpy() + 1 for w in trained.weights]
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
    )
    reader = tf.compat.v1.train.NewCheckpointReader(prefix)
    model.set_weights([reader.get_tensor(w.name[:-2]) for w in model.trainable_weights])
    np.testing.assert_equal(model.get_weights(), values)
    assert model.weights[0].name == "bert/embeddings/word_embeddings:0"


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
def test_keras_own_optimizers_bear_those_names(optimizer, tmp_path):
    inputs = keras.Input([8])
    head = run_classifier.ClassifierLossLayer(8, 2, name="bert/classifier")
    model = keras.Model(inputs, head(inputs)[1])
    model.compile(optimizer, "mse", jit_compile=False)
    before = head.kernel.numpy()
    model.train_on_batch(np.ones((2, 8)), np.zeros((2, 2)))
    assert (head.kernel.numpy() != before).all()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [w.name for w in loaded.weights] == [
        "bert/classifier/kernel:0",
        "bert/classifier/bias:0",
    ]


def test_the_name_of_a_vocabulary_becomes_a_file_that_can_be_opened(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: VOCABULARY)
    flags.FLAGS.vocab_model_file = "pegasus"
    try:
        params = flags.as_dictionary()
        assert flags.FLAGS.vocab_model_file == params["vocab_model_file"] == str(VOCABULARY)
    finally:
        flags.FLAGS["vocab_model_file"].unparse()


@pytest.mark.slow
def test_both_models_learn_in_a_compiled_step_of_ones_own():
    params = flags.as_dictionary() | TINY | {"use_gradient_checkpointing": True}
    encoder, summarizer = modeling.BertModel(params), modeling.TransformerModel(params)
    head = run_classifier.ClassifierLossLayer(
        8, 2, 0.1, utils.create_initializer(), name="bert/classifier"
    )
    weights = encoder.trainable_weights + head.trainable_weights + summarizer.trainable_weights
    optimizer = tf.keras.optimizers.Adam(0.05)

    @tf.function(experimental_compile=True)
    def losses_and_gradients(ids, labels, summaries):
        with tf.GradientTape() as tape:
            first, _ = head(encoder(ids, training=True)[1], labels, True)
            (_, logits, _), _ = summarizer(ids, target_ids=summaries, training=True)
            second = run_summarization.padded_cross_entropy_loss(logits, summaries, 0.1, 20)
            losses = tf.stack([first, second])
        return losses, tape.gradient(losses, weights)

    history = []
    for _ in range(8):
        losses, gradients = losses_and_gradients(IDS, LABELS * 0, IDS[:, :4])
        optimizer.apply_gradients(zip(gradients, weights, strict=True))
        history.append(losses.numpy())
    assert (history[-1] < 0.8 * history[0]).all()
