import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import MaskedLanguageModel, Summarizer, TextClassifier, cli, load_vocabulary
from bigbird_ckpt.classifier import run_classifier
from bigbird_ckpt.layers.lora import adapted_layers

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
    texts = [text + "\x01" * i for i, text in enumerate(TEXTS)]  # distinct, with the same ids
    history = model.fit(texts, LABELS, 4, 20, validation_split=0.25, callbacks=[stop], verbose=0)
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


def test_a_keras_file_answers_in_the_command_and_starts_other_models(tmp_path, command):
    flags = {"label_names": ["b", "a"], "lora_rank": 2, "substitute_newline": " ox "}
    model, texts = TextClassifier(TINY | flags, load_vocabulary(RUN)), ["the\ncat"]
    for weight in model.trainable_weights:
        weight.assign_add(np.full(weight.shape, 0.1) * np.arange(weight.shape[-1]))
    model.save(file := tmp_path / "reviews.keras")
    (tmp_path / "new.jsonl").write_text(json.dumps({"text": texts[0]}))
    files = f"--input_file={tmp_path}/new.jsonl --output_file={tmp_path}/out.jsonl"
    command(f"predict --run_dir={file} {files}")
    answer = json.loads((tmp_path / "out.jsonl").read_text())
    np.testing.assert_allclose([answer["probabilities"]], model(texts), atol=1e-5)
    np.testing.assert_allclose(TextClassifier.from_pretrained(file)(texts), model(texts), atol=1e-5)
    keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]).save(file)
    assert "holds a Sequential with no vocabulary" in command(
        f"predict --run_dir={file} {files}", 1
    )


@pytest.mark.parametrize("part", ["whole", "encoder", "inside another model"])
def test_what_is_frozen_stays_so_in_a_file(tmp_path, part):
    model = TextClassifier(TINY, load_vocabulary(RUN))
    (model if part == "whole" else model.network.bert).trainable = False
    if part == "inside another model":
        ids = keras.Input([8], dtype="int32")
        model = keras.Model(ids, keras.layers.Dense(1)(model.network.bert(ids)[1]))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [w.trainable for w in loaded.weights] == [w.trainable for w in model.weights]
    assert len(loaded.trainable_weights) == (0 if part == "whole" else 2)


def test_an_export_calls_no_python_and_leaves_the_adapters_alone(tmp_path):
    model = TextClassifier(TINY | {"lora_rank": 2}, vocabulary := load_vocabulary(RUN))
    model.weights[-3].assign(np.ones(model.weights[-3].shape))
    model.export(tmp_path)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    served = loaded.serve([[65, *vocabulary.encode("ox"), 66]])
    np.testing.assert_allclose(np.exp(served["log_probs"]), model(["ox"]), atol=1e-5)
    assert adapted_layers(model) and (tmp_path / "assets.extra/vocab.model").exists()


def weights_after_fit(batch_size=4, compiled=None, model_class=TextClassifier, **flags):
    keras.utils.set_random_seed(0)
    flags |= {"label_names": LABELS[:3], "optimizer": "SGD", "warmup_ratio": 0.0}
    model = model_class(TINY | flags, load_vocabulary(RUN))
    if compiled:
        model.compile(*compiled())
    history = model.fit(TEXTS, LABELS, batch_size, verbose=0).history
    return model.get_weights(), history["loss"], history["accuracy"]


def test_fit_calls_an_overridden_train_step(assert_same):
    steps = tf.Variable(0)

    class Counting(TextClassifier):
        def train_step(self, data):
            steps.assign_add(1)
            return super().train_step(data)

    counted = weights_after_fit(model_class=Counting)
    assert steps.numpy() == 3
    assert_same(counted, weights_after_fit())
    # Keras takes the norm before it adds up the rows of a repeated word, so it clips otherwise.
    clipped = weights_after_fit(model_class=Counting, max_grad_norm=0.1)
    assert np.abs(clipped[0][-1] - counted[0][-1]).max() > 1e-4


@pytest.mark.parametrize(
    ("method", "flag"),
    [
        ("train_step", "gradient_accumulation_steps"),
        ("compute_loss", "micro_batch_size"),
        ("call", "micro_batch_size"),
    ],
)
def test_an_overridden_step_is_refused_batches_in_parts(method, flag):
    subclass = type("Custom", (TextClassifier,), {method: lambda self, inputs: inputs})
    with pytest.raises(ValueError, match=f"Custom overrides {method}.*{flag}"):
        weights_after_fit(model_class=subclass, **{flag: 2})


def test_fit_accumulates_and_takes_micro_batches_with_the_results_of_whole_batches(assert_same):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    small = weights_after_fit(2, gradient_accumulation_steps=2, micro_batch_size=1, **no_dropout)
    assert_same(small, weights_after_fit(**no_dropout))


@pytest.mark.slow
def test_fit_takes_the_step_of_the_command(tmp_path, state_of, assert_same):
    rows = (json.dumps({"text": x, "label": y}) for x, y in zip(TEXTS, LABELS, strict=True))
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    flags = {"label_names": LABELS[:3], "optimizer": "SGD", "warmup_ratio": 0.0}
    flags |= {"train_batch_size": 4, "num_train_steps": 3, "max_grad_norm": 0.1}
    files = {"data_dir": tmp_path, "output_dir": tmp_path / "run"}
    run_classifier.run(TINY | flags | files | {"vocab_model_file": RUN / "vocab.model"})
    stored = [x for name, x in state_of(tmp_path / "run").items() if name.startswith("weights/")]
    assert_same(weights_after_fit(max_grad_norm=0.1, micro_batch_size=3)[0], stored)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, "sparse_categorical_crossentropy"])
def test_fit_under_a_strategy_with_a_compiled_optimizer(strategy, assert_same, loss):
    options = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    alone = weights_after_fit(compiled=lambda: (keras.optimizers.SGD(0.1), None), **options)
    with strategy.scope():
        shared = weights_after_fit(compiled=lambda: (keras.optimizers.SGD(0.1), loss), **options)
    assert_same(shared, alone, 1e-4)
