import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import MaskedLanguageModel, Summarizer, TextClassifier, cli, load_vocabulary

RUN = Path(__file__).parents[1] / "fixtures/formats/1/run"
TEXTS, LABELS = ["the ox the ox", "the cat", "mole mole"] * 4, ["ox", "cat", "mole"] * 4
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY |= {"max_encoder_length": 8, "vocab_size": 1, "jit_compile": False, "initializer_range": 0.3}
TINY |= {"learning_rate": 0.02, "warmup_ratio": 0.1, "optimizer": "AdamW", "lr_schedule": "linear"}


def test_a_run_answers_as_the_command_does(tmp_path, capsys):
    (tmp_path / "new.txt").write_text("\n".join(TEXTS[:3]))
    assert cli.main(["predict", f"--run_dir={RUN}", f"--input_file={tmp_path}/new.txt"]) == 0
    expected = [json.loads(line)["probabilities"] for line in capsys.readouterr().out.splitlines()]
    model = TextClassifier.from_pretrained(RUN, jit_compile=False)
    np.testing.assert_allclose(model.predict(np.array(TEXTS[:3]), verbose=0), expected, atol=1e-5)
    np.testing.assert_allclose(model(TEXTS[:3]), expected, atol=1e-5)
    assert model.label_names == ["cat", "mole", "ox"] and not capsys.readouterr().err


def test_it_fits_with_callbacks_and_saves(tmp_path):
    model = TextClassifier(TINY | {"num_labels": 3}, load_vocabulary(RUN))
    stop = keras.callbacks.EarlyStopping("val_accuracy", patience=20, restore_best_weights=True)
    history = model.fit(TEXTS, LABELS, 4, 20, validation_split=0.25, callbacks=[stop], verbose=0)
    assert max(history.history["val_accuracy"]) == 1 and model.optimizer is None
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    data = tf.data.Dataset.from_tensor_slices((TEXTS, LABELS)).batch(5)
    assert loaded.evaluate(data, return_dict=True, verbose=0)["accuracy"] == 1
    assert [answer["label"] for answer in loaded.answers(TEXTS[:3])] == LABELS[:3]


@pytest.mark.slow
def test_lora_with_checkpointing_and_an_own_optimizer_changes_no_frozen_weight(tmp_path):
    model = TextClassifier.from_pretrained(RUN, lora_rank=2, use_gradient_checkpointing=True)
    before = {weight.path: weight.numpy() for weight in model.weights}
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    model.fit(TEXTS, LABELS, verbose=0)
    changed = {w.path for w in model.weights if not np.array_equal(w.numpy(), before[w.path])}
    assert changed == {w.path for w in model.trainable_weights} and len(changed) == 8
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


def test_regression_on_pairs():
    flags = {"problem_type": "regression", "text_pair_column": "second", "hidden_dropout_prob": 0.0}
    model, pairs = TextClassifier(TINY | flags, load_vocabulary(RUN)), [("ox", "ox"), ("ox", "cat")]
    model.fit(pairs, [1.5, -0.5], epochs=150, verbose=0)
    np.testing.assert_allclose(model.predict(pairs, verbose=0), [[1.5], [-0.5]], atol=0.3)
    with pytest.raises(ValueError, match=r"x\[0\] has 1 part.*text, text_pair"):
        model.predict(["ox"])


@pytest.mark.slow
def test_the_other_tasks_learn():
    vocabulary = load_vocabulary(RUN)
    words = MaskedLanguageModel(TINY, vocabulary)
    losses = words.fit(TEXTS, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < 0.6 * losses[0]
    own = {"max_decoder_length": 4, "beam_size": 1, "hidden_dropout_prob": 0.0, "hidden_size": 16}
    summarizer = Summarizer(TINY | own, vocabulary)
    summarizer.fit(TEXTS[:2], LABELS[:2], epochs=60, verbose=0)
    assert summarizer.predict(TEXTS[:2], verbose=0) == LABELS[:2]
