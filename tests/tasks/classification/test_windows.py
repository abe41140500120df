"""A classifier reads all of a long document, and learns from all of it."""

import json
import random
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from bigbird_ckpt import Summarizer, TextClassifier, load_vocabulary
from bigbird_ckpt.classifier import run_classifier
from bigbird_ckpt.config.run import DataSettings
from bigbird_ckpt.config.tasks import PoolingSettings
from bigbird_ckpt.data.windows import real_windows
from bigbird_ckpt.recompute.runtime.memory import step_memory
from bigbird_ckpt.tasks.classification import inputs
from bigbird_ckpt.tasks.rows import Rows
from bigbird_ckpt.training import resolution
from bigbird_ckpt.training.stepping.steps import TrainStep

RUN = Path(__file__).parents[2] / "fixtures/formats/1/run"
VOCABULARY = load_vocabulary(RUN)
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY |= {"max_encoder_length": 12, "max_position_embeddings": 12, "initializer_range": 0.3}
TINY |= {"vocab_size": 1, "jit_compile": False, "optimizer": "SGD", "learning_rate": 1.0}
TINY |= {"lr_schedule": "constant", "num_warmup_steps": 0}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODERNBERT = {"architecture": "modernbert", "type_vocab_size": 0}
SCORES_PAIRS = {"problem_type": "regression", "text_pair_column": "second"}


def words(count):
    return " ".join(random.Random(count).choices(["the", "ox", "cat"], k=count))


TEXTS, LABELS = [words(count) for count in (3, 5, 10, 11, 40)], [0, 1, 1, 0, 1]


def new_model(model_class=TextClassifier, **flags):
    keras.utils.set_random_seed(0)
    return model_class(TINY | flags, VOCABULARY)


def logits_of_windows(model, *texts):
    [record] = Rows.of([texts if len(texts) > 1 else texts[0]], None, model.input_names)
    windows = model.task.encode(record, VOCABULARY)[0]
    return np.concatenate(
        [model.task.window_outputs(model.network, tf.constant(x)[:, None], False) for x in windows]
    )


def step_and_batch(model, texts, labels):
    examples = model.task.tokenize(Rows.of(texts, labels, model.input_names, "label"), VOCABULARY)
    task = resolution.for_examples(model.task, examples).updated(train_batch_size=len(texts))
    batch = tuple(map(tf.constant, examples.rows([(i, ()) for i in range(len(texts))])))
    return TrainStep(task, model.network), batch


@given(st.integers(1, 60), st.integers(1, 60), st.integers(8, 30))
def test_no_token_of_a_pair_is_lost_and_one_that_fits_is_as_before(first, second, room):
    ids = list(range(first)), list(range(100, 100 + second))
    parts = inputs._pair_parts(None, *ids, room, None)
    assert all(len(a) + len(b) <= room for a, b in parts)
    assert [
        sorted({x for part in side for x in part}) for side in zip(*parts, strict=True)
    ] == list(ids)
    assert first > room // 2 or first > second or all(a == ids[0] for a, _ in parts)
    [record] = Rows.of([(words(first), words(second))], None, ["text", "text_pair"])
    data = DataSettings(max_encoder_length=room + 3)
    whole, cut = (
        inputs.encode(record, VOCABULARY, data, PoolingSettings(cut_documents=x))
        for x in (False, True)
    )
    assert not whole[1] and (len(whole[0]) > 1 if cut[1] else whole == cut)


def test_every_way_to_an_answer_takes_the_mean_of_the_windows(tmp_path, assert_same):
    model, cutting = new_model(), new_model(cut_documents=True)
    each = [logits_of_windows(model, text) for text in TEXTS]
    assert list(map(len, each)) == [1, 1, 1, 2, 5]
    expected = tf.nn.softmax([logits.mean(0) for logits in each]).numpy()
    assert_same([model.predict(TEXTS, verbose=0), model(TEXTS)], [expected] * 2)
    assert_same(cutting(TEXTS), tf.nn.softmax([logits[0] for logits in each]))
    loss = -np.log(expected[range(5), LABELS]).mean()
    assert_same(model.evaluate(TEXTS, LABELS, 3, verbose=0)[0], loss)
    answer = model.answers(TEXTS[-1:], verbose=0)[0]
    assert answer["probability_of"] == dict(zip("01", answer["probabilities"], strict=True))


@pytest.mark.parametrize(
    "flags",
    [
        {"micro_batch_size": 2},
        *(
            pytest.param(flags, marks=pytest.mark.slow)
            for flags in (
                {"jit_compile": True},
                MODERNBERT,
                {"micro_batch_size": 2, **SCORES_PAIRS},
                {"micro_batch_size": 3, "use_gradient_checkpointing": True, "lora_rank": 2},
                {"micro_batch_size": 1, "recompute_granularity": "full", "window_pooling": "max"},
            )
        ),
    ],
    ids=str,
)
def test_the_step_has_the_gradient_of_all_windows_at_once_with_dropout(flags, assert_same):
    texts = [("ox", text) for text in TEXTS] if "text_pair_column" in flags else TEXTS
    model, plain = new_model(**flags), new_model(**flags)
    step, batch = step_and_batch(model, texts, LABELS)
    task, weights = plain.task, plain.trainable_weights
    with tf.GradientTape() as tape:
        windows, owners = real_windows([batch[place] for place in task.token_fields], 0)
        logits = task.pooled(task.window_outputs(plain.network, windows, True), owners, 5)
        labels = task.problem.labels_of(batch[1])
        loss = tf.reduce_mean(task.problem.losses(task.problem.outputs(logits), labels))
    rate, gradients = task.settings.optimizer.learning_rate, tape.gradient(loss, weights)
    expected = [w - rate * tf.convert_to_tensor(g) for w, g in zip(weights, gradients, strict=True)]
    assert_same([step([batch]), *model.trainable_weights], [loss, *expected])


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_memory_does_not_grow_with_the_document():
    model = new_model(max_encoder_length=256, max_position_embeddings=256, hidden_size=32)
    steps = [step_and_batch(model, [words(count)], [1]) for count in (254, 2540, 10160)]
    # The order in which TensorFlow happens to run the ops moves one step's peak by a quarter.
    fitting, tenfold, fortyfold = (
        max(step_memory(lambda x=x: x[0]([x[1]]), warm_up=not run) for run in range(runs))
        for x, runs in zip(steps, (25, 25, 6), strict=True)
    )
    assert steps[1][1][0].shape[1] > 10 and tenfold < 1.25 * fitting
    assert fortyfold < 1.25 * tenfold


def weights_after_fit(model_class=TextClassifier, loss=None, batch_size=4, **flags):
    model = new_model(model_class, **NO_DROPOUT, **flags)
    if loss:
        model.compile(loss=loss)
    texts, labels = [*TEXTS, *map(words, (7, 25, 2))], [*LABELS, 0, 0, 1]
    history = model.fit(texts, labels, batch_size, validation_data=(TEXTS, LABELS), verbose=0)
    return model.get_weights(), history.history


@pytest.mark.slow
def test_fit_gives_the_same_in_parts_with_a_compiled_loss_and_with_keras_step(
    strategy, assert_same
):
    class Stepping(TextClassifier):
        def train_step(self, data):
            return super().train_step(data)

    usual = weights_after_fit()
    assert_same(weights_after_fit(batch_size=2, gradient_accumulation_steps=2), usual)
    assert_same(weights_after_fit(loss="sparse_categorical_crossentropy"), usual)
    assert_same(weights_after_fit(Stepping, jit_compile=True), usual)
    with strategy.scope():
        shared = weights_after_fit(micro_batch_size=1)
    assert_same(shared, usual, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_trains_alike(precision):
    usual, mixed = (
        weights_after_fit(precision=x, learning_rate=0.2) for x in ("float32", precision)
    )
    start, wanted, reached = (
        np.concatenate([x.ravel() for x in weights])
        for weights in (new_model().get_weights(), usual[0], mixed[0])
    )
    assert np.linalg.norm(reached - wanted) < 0.1 * np.linalg.norm(wanted - start)


def test_a_reranker_goes_by_its_best_window(assert_same):
    for_pairs, published = new_model(**SCORES_PAIRS), new_model(problem_type="regression")
    best = [logits_of_windows(for_pairs, "ox", text).max() for text in TEXTS]
    ranked = published.rerank("ox", TEXTS, verbose=0)
    assert [x["index"] for x in ranked] == np.argsort(best)[::-1].tolist()
    assert_same([x["score"] for x in ranked], sorted(best, reverse=True))
    assert published.rerank("ox", TEXTS, 2, 0) == ranked[:2] and published.rerank("ox", []) == []
    with pytest.raises(ValueError, match="needs a model with one score"):
        new_model().rerank("ox", TEXTS)


@pytest.mark.slow
def test_files_and_exports_keep_the_pooling_and_older_ones_cut(tmp_path, assert_same):
    model = new_model(window_pooling="max", window_overlap=4)
    expected = tf.nn.softmax([logits_of_windows(model, TEXTS[-1]).max(0)])
    model.save(tmp_path / "model.keras")
    model.save_pretrained(tmp_path / "hub")
    model.export(tmp_path / "served")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded(TEXTS[-1:]), expected)
    assert_same(TextClassifier.from_pretrained(tmp_path / "hub")(TEXTS[-1:]), expected)
    manifest = json.loads((tmp_path / "served/assets.extra/bigbird_ckpt.json").read_text())
    mark = json.loads((mark_file := tmp_path / "hub/bigbird_ckpt.json").read_text())
    length = model.task.settings.data.max_encoder_length
    assert manifest["windows"] == mark["windows"] == model.task.options.window_rules(length)
    saved_model = tf.saved_model.load(tmp_path / "served")
    served = saved_model.serve([[65, *VOCABULARY.encode("ox"), 66]])
    assert_same(served["logits"], logits_of_windows(model, "ox"))
    del mark["task"], mark["settings"]  # which older exports lack
    mark_file.write_text(json.dumps(mark))
    assert_same(TextClassifier.from_pretrained(tmp_path / "hub")(TEXTS[-1:]), expected)
    del mark["windows"]
    mark_file.write_text(json.dumps(mark))
    assert TextClassifier.from_pretrained(tmp_path / "hub").task.options.cut_documents
    config = model.get_config()
    del config["params"]["cut_documents"], config["as_trained"]
    assert TextClassifier.from_config(config).task.options.cut_documents


def test_a_stored_run_cuts_as_it_was_trained_and_at_its_length(tmp_path, command):
    (tmp_path / "new.txt").write_text(words(900))
    line = f"predict --run_dir={RUN} --input_file={tmp_path}/new.txt"
    usual, longer = command(line), command(f"{line} --max_encoder_length=2048")
    assert "1 documents, 1 cut to" in usual and "so it reads that many, not 2048" in longer
    assert usual.splitlines()[-1] == longer.splitlines()[-1]
    assert " windows." in command(f"{line} --nocut_documents")


@pytest.mark.slow
def test_a_stretched_model_predicts_at_its_former_length_until_it_is_trained(tmp_path, assert_same):
    (model := new_model()).save_pretrained(tmp_path / "hub")
    longer = TextClassifier.from_pretrained(tmp_path / "hub", max_encoder_length=64)
    longer.save(tmp_path / "longer.keras")
    for untrained in (longer, keras.saving.load_model(tmp_path / "longer.keras")):
        assert_same(untrained.predict(TEXTS, verbose=0), model(TEXTS))
    assert_same(*(x.evaluate(TEXTS, LABELS, verbose=0) for x in (longer, model)))
    assert len(longer.weights) == len(model.weights)
    longer.fit(TEXTS, LABELS, verbose=0)
    assert_same(longer.predict(TEXTS, verbose=0), probabilities := longer(TEXTS))
    loss = -np.log(probabilities.numpy()[range(len(TEXTS)), LABELS]).mean()
    assert longer.evaluate(TEXTS, LABELS, verbose=0)[0] == pytest.approx(loss, rel=1e-4)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_scores_whole_documents(tmp_path, state_of, assert_same):
    rows = (json.dumps({"text": x, "label": y}) for x, y in zip(TEXTS, LABELS, strict=True))
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    shutil.copy(tmp_path / "train.jsonl", tmp_path / "test.jsonl")
    flags = TINY | {"data_dir": tmp_path, "output_dir": tmp_path / "run", "do_eval": True}
    flags |= {"vocab_model_file": RUN / "vocab.model", "train_batch_size": 3, "learning_rate": 0.1}
    flags |= {"num_train_steps": 4, "save_checkpoints_steps": 2, "micro_batch_size": 2}
    results, whole = run_classifier.run(flags), state_of(tmp_path / "run")
    (tmp_path / "run/checkpoints/ckpt-4.npz").unlink()
    assert run_classifier.run(flags) == results and results["examples"] == 5
    np.testing.assert_equal(state_of(tmp_path / "run"), whole)
    probabilities = TextClassifier.from_pretrained(tmp_path / "run")(TEXTS).numpy()
    assert_same(results["loss"], -np.log(probabilities[range(5), LABELS]).mean())


def test_the_summarizer_warns_wherever_it_cuts(caplog):
    model = new_model(Summarizer, max_decoder_length=2, beam_size=1)
    for use in (
        lambda: model.predict(TEXTS, verbose=0),
        lambda: model(TEXTS),
        lambda: model.evaluate(TEXTS, ["ox"] * 5, verbose=0),
    ):
        caplog.clear()
        use()
        assert any(x.levelname == "WARNING" and "1 cut to 12" in x.message for x in caplog.records)


@pytest.mark.slow
def test_a_model_that_cuts_padding_gives_the_same_in_every_way(assert_same):
    model = new_model(**MODERNBERT, max_encoder_length=140, max_position_embeddings=140)
    texts = [*TEXTS[:4], words(150)]
    expected = tf.nn.softmax([logits_of_windows(model, text).mean(0) for text in texts]).numpy()
    assert_same(
        [model(texts[:2]), tf.function(model)(tf.constant(texts))], [expected[:2], expected]
    )
    loss = -np.log(expected[range(5), LABELS]).mean()
    assert_same(model.evaluate(texts, LABELS, 2, verbose=0)[0], loss)
    assert [
        batch[0]["fields"][0].shape[-1]
        for batch in model._for_evaluation(model._rows(texts, LABELS), 2)
    ] == [64, 64, 140]
