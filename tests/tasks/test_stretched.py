"""Until a stretched model on strings is trained, every use of it reads at its former length."""

import random
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import (
    QuestionAnswerer,
    Recompute,
    TextClassifier,
    TextEmbedder,
    TextTagger,
    load_vocabulary,
    save_adapter,
)

pytestmark = pytest.mark.slow

VOCABULARY = load_vocabulary(Path(__file__).parents[1] / "fixtures/formats/1/run")
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY |= {"max_encoder_length": 12, "max_position_embeddings": 12, "initializer_range": 0.3}
TINY |= {"vocab_size": 1, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TEXTS = tf.constant(
    [" ".join(random.Random(n).choices(["the", "ox", "cat"], k=n)) for n in (3, 40)]
)


@pytest.fixture
def hub(tmp_path):
    TextClassifier(TINY, VOCABULARY).save_pretrained(tmp_path / "hub")
    return tmp_path / "hub"


def usual_and_longer(model_class, hub, **flags):
    models = []
    for length in (12, 64):
        keras.utils.set_random_seed(0)
        models.append(model_class.from_pretrained(hub, max_encoder_length=length, **flags))
    return models


@pytest.mark.parametrize("model_class", [TextClassifier, TextEmbedder])
def test_a_call_has_the_new_length_once_it_trains(model_class, hub, assert_same):
    usual, longer = usual_and_longer(model_class, hub)
    traced, before = tf.function(lambda: longer(TEXTS)), usual(TEXTS)
    assert_same([traced(), longer(TEXTS)], [before] * 2)
    after = longer(TEXTS, training=True)
    assert np.abs(after - before).max() > 1e-3
    assert_same([traced(), longer(TEXTS), longer.predict(TEXTS, verbose=0)], [after] * 3)


@pytest.mark.parametrize(
    ("model_class", "texts"), [(TextTagger, ["the ox"]), (QuestionAnswerer, [["ox", "the ox"]])]
)
def test_a_head_on_tokens_answers_as_before(model_class, texts, hub, assert_same):
    usual, longer = usual_and_longer(model_class, hub)
    for weight, own in zip(usual.weights, longer.weights, strict=True):
        weight.assign(own[: weight.shape[0]])  # The heads are new.
    texts = tf.constant(texts)
    assert_same([longer(texts), tf.function(lambda: longer(texts))()], [usual(texts)] * 2)


def test_a_gradient_reaches_the_weights_or_is_refused(hub):
    model = TextEmbedder.from_pretrained(hub, max_encoder_length=64)
    traced = tf.function(lambda: model(TEXTS))
    traced()
    with pytest.raises(LookupError, match="call it with training=True"), tf.GradientTape():
        traced()
    with tf.GradientTape() as tape:
        loss = model(TEXTS)[1, 0]
    [table] = (x for x in model.weights if x.shape[0] == 64)
    assert np.any(tf.convert_to_tensor(tape.gradient(loss, table))[12:])
    model.save_pretrained(hub)
    assert TextEmbedder.from_pretrained(hub).task.settings.data.max_encoder_length == 64


def test_a_frozen_embedder_is_not_trained_by_the_model_around_it(hub, assert_same):
    usual, longer = usual_and_longer(TextEmbedder, hub)
    longer.trainable = False
    layers = [keras.Input([], dtype="string"), Recompute(longer), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    expected = np.mean(np.square(model.layers[-1](usual(TEXTS))))
    assert_same(model.fit(TEXTS, tf.zeros([2, 1]), verbose=0).history["loss"][0], expected)
    assert_same(longer.predict(TEXTS, verbose=0), usual(TEXTS))


def test_a_frozen_embedder_that_was_traced_follows_loaded_weights(hub, tmp_path, assert_same):
    model, trained = (TextEmbedder.from_pretrained(hub, max_encoder_length=64) for _ in range(2))
    expected = trained(TEXTS, training=True)
    trained.save_weights(tmp_path / "trained.weights.h5")
    model.trainable = False
    traced = tf.function(lambda: model(TEXTS))
    assert np.abs(traced() - expected).max() > 1e-3
    model.load_weights(tmp_path / "trained.weights.h5")
    assert_same([traced(), model(TEXTS)], [expected] * 2)


def test_predicting_changes_nothing_that_keras_saves_or_loads(hub, tmp_path, assert_same):
    model = TextClassifier.from_pretrained(hub, max_encoder_length=64)
    before, after = tmp_path / "before.weights.h5", tmp_path / "after.weights.h5"
    model.save_weights(before)
    weights = model.get_weights()
    model.predict(TEXTS, verbose=0)
    model.save_weights(after)
    assert after.stat().st_size == before.stat().st_size
    model.set_weights([np.zeros_like(weight) for weight in weights])
    model.load_weights(before)
    assert_same(model.get_weights(), weights)


@pytest.mark.parametrize("is_trained", [False, True])
def test_weights_keep_their_length_inside_another_model(is_trained, hub, tmp_path, assert_same):
    embedders = [TextEmbedder.from_pretrained(hub, max_encoder_length=64) for _ in range(2)]
    saved, loaded = (keras.Sequential([keras.Input([], dtype="string"), x]) for x in embedders)
    expected = saved(TEXTS, training=is_trained)
    saved.save_weights(tmp_path / "outer.weights.h5")
    loaded.load_weights(tmp_path / "outer.weights.h5")
    assert_same(loaded(TEXTS), expected)
    embedders[0].save_weights(tmp_path / "inner.weights.h5")
    embedders[0].load_weights(tmp_path / "inner.weights.h5")
    assert_same(saved(TEXTS), expected)


def test_replicas_share_the_former_length(hub, strategy, assert_same):
    with strategy.scope():
        usual, longer = usual_and_longer(TextEmbedder, hub)
    vectors = tf.function(lambda: strategy.run(longer, (TEXTS,)), autograph=False)()
    assert_same(list(strategy.experimental_local_results(vectors)), [usual(TEXTS)] * 2)


def test_its_files_keep_the_former_length(hub, tmp_path, assert_same):
    usual, longer = usual_and_longer(TextClassifier, hub, lora_rank=2)
    save_adapter(longer, tmp_path / "adapter")
    longer.save(tmp_path / "longer.keras")
    longer.save_pretrained(tmp_path / "longer")
    for name in ("longer.keras", "longer", "adapter"):
        loaded = TextClassifier.from_pretrained(tmp_path / name)
        assert_same(loaded(TEXTS), usual(TEXTS))
        config = loaded.task.settings.model
        assert (config.max_position_embeddings, config.attention_type) == (12, "original_full")
    longer.export(tmp_path / "served")
    serve = tf.saved_model.load(tmp_path / "served").signatures["serving_default"]
    ids = tf.range(1, 13)[None]
    assert_same(serve(ids)["log_probs"], usual.task.serve(usual.network, ids)["log_probs"])
