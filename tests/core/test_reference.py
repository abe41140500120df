"""The models against numbers computed with upstream."""

import json
import pathlib
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import load_weights
from bigbird_ckpt.core.encoder import EncoderStack
from bigbird_ckpt.core.modeling import BertModel, TransformerModel
from bigbird_ckpt.functional.random_plans import random_blocks

REFERENCE = pathlib.Path(__file__).parents[1] / "fixtures" / "reference"
CASES = sorted(path.name for path in REFERENCE.iterdir() if path.is_dir())
SEQ2SEQ = [case for case in CASES if case.startswith("seq2seq")]
ENCODERS = [case for case in CASES if case not in SEQ2SEQ]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def with_tiles(cases, quick):
    """Each case plain and checkpointed. The latter compiles, so all but one of those are slow."""
    tiled = [(case, True) if case == quick else slow(case, True) for case in cases]
    return [*((case, False) for case in cases), *tiled]


def test_random_tables_equal_upstreams():
    plans = np.load(REFERENCE / "rand_plans.npz")
    before = np.random.get_state()[1].copy()
    assert len(plans.files) == 12
    for key in plans.files:
        np.testing.assert_array_equal(random_blocks(*map(int, re.findall(r"\d+", key))), plans[key])
    np.testing.assert_array_equal(np.random.get_state()[1], before)


def build(case, params, io):
    """Returns the layers, the encoder, the token mask and a function that gives all results."""
    probe = np.cos(np.arange(params["hidden_size"])).astype("float32")

    def token_average(sequence, real):
        return tf.reduce_sum(tf.linalg.matvec(sequence, probe) * real) / real.sum()

    if case.startswith("encoder"):
        with keras.name_scope("bert"):
            stack = EncoderStack(params)
        real = io["encoder_inputs_mask"].astype("float32")

        def run_stack():
            sequence = stack(io["encoder_inputs"], io["encoder_inputs_mask"])
            return {"sequence_output": sequence, "loss": token_average(sequence, real)}

        return [stack], stack, real, run_stack

    model = BertModel(params)
    extra = io["output_length"] - io["input_ids"].shape[1]
    real = np.pad(io["input_ids"] > 0, [(0, 0), (0, extra)]).astype("float32")
    layers = [model]
    if case == "classifier":
        from bigbird_ckpt.classifier.run_classifier import ClassifierLossLayer

        layers.append(ClassifierLossLayer(params["hidden_size"], 3, name="bert/classifier"))

    def run():
        sequence, pooled = model(io["input_ids"], io.get("token_type_ids"))
        results = {"sequence_output": sequence, "pooled_output": pooled}
        if case == "classifier":
            loss, results["log_probs"] = layers[1](pooled, io["labels"])
        else:
            loss = token_average(sequence, real) + tf.reduce_mean(tf.linalg.matvec(pooled, probe))
        return results | {"loss": loss}

    return layers, model.encoder, real, run


@pytest.mark.parametrize(
    ("case", "checkpointing"), with_tiles(ENCODERS, "bert_block_sparse_padded")
)
def test_outputs_and_gradients_match(case, checkpointing):
    params = json.loads((REFERENCE / case / "config.json").read_text())
    io = dict(np.load(REFERENCE / case / "io.npz"))
    params["use_gradient_checkpointing"] = checkpointing
    layers, encoder, real, run = build(case, params, io)
    weights = {w.path: w for layer in layers for w in layer.weights}
    reports = [load_weights(layer, REFERENCE / case / "model.ckpt-0") for layer in layers]
    assert not any(report.new for report in reports)
    assert {*reports[0].loaded, *reports[0].ignored} == set(weights)

    with tf.GradientTape() as tape:
        results = run()
    grads = tape.gradient(results["loss"], weights)

    sequence = results.pop("sequence_output").numpy()
    assert sequence.shape[1] == io["output_length"]
    error = np.abs(sequence[:, io["positions"]] - io["sequence_output"]).max(-1)
    sparse = encoder.encoder_layers[0].attn_layer.attention_type == "block_sparse"
    assert error[real[:, io["positions"]] > 0].max() < 1e-4
    assert error.max() < (1e-4 if sparse else 5e-3)  # float32 rounds scores near -10000
    for name, value in results.items():
        np.testing.assert_allclose(value, io[name], atol=1e-4)
    check_gradients_and_tables(grads, encoder, io)


def check_gradients_and_tables(grads, encoder, io):
    stored = {key.removeprefix("grad/"): io[key] for key in io if key.startswith("grad/")}
    assert len(stored) >= 7
    for path, expected in stored.items():
        error = np.abs(tf.convert_to_tensor(grads[path]) - expected).max()
        assert error <= 1e-4 * np.abs(expected).max(), path
    for key in (key for key in io if key.startswith("rand_attn/")):
        layer = encoder.encoder_layers[int(key.rpartition("_")[2])]
        np.testing.assert_array_equal(layer.attn_layer.rand_attn, io[key])


def seq2seq(case, **options):
    model = TransformerModel(json.loads((REFERENCE / case / "config.json").read_text()) | options)
    report = load_weights(model, REFERENCE / case)
    assert not report.new and not report.ignored
    return model, dict(np.load(REFERENCE / case / "io.npz"))


@pytest.mark.parametrize(("case", "checkpointing"), with_tiles(SEQ2SEQ, "seq2seq_postnorm"))
def test_seq2seq_outputs_and_gradients_match(case, checkpointing):
    model, io = seq2seq(case, use_gradient_checkpointing=checkpointing)
    ids, targets = io["input_ids"], io["target_ids"]
    np.testing.assert_array_equal(
        model.get_inputs_from_targets(targets, 2), io["decoder_input_ids"]
    )
    with tf.GradientTape() as tape:
        (log_probs, logits, predicted), encoded = model(ids, targets, training=True)
        loss = -tf.reduce_sum(log_probs) / np.count_nonzero(targets)
    error = np.abs(encoded.numpy()[:, io["positions"]] - io["encoder_output"]).max(-1)
    assert error[ids[:, io["positions"]] > 0].max() < 1e-4
    for name, value in {"logits": logits, "log_probs": log_probs, "loss": loss}.items():
        np.testing.assert_allclose(value, io[name], atol=1e-4)
    np.testing.assert_array_equal(predicted, io["teacher_forced_ids"])
    weights = {w.path: w for w in model.weights}
    check_gradients_and_tables(tape.gradient(loss, weights), model.encoder, io)
    if checkpointing:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model.token_losses(ids, targets)) / np.count_nonzero(targets)
        check_gradients_and_tables(tape.gradient(loss, weights), model.encoder, io)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["seq2seq_prenorm", "seq2seq_postnorm", "seq2seq_postnorm_coupled"]
)
def test_searches_match(case):
    model, io = seq2seq(case)
    alphas = {"beam_ids": model.params["alpha"], "beam_ids_alpha_0": 0, "beam_ids_alpha_2": 2}
    for key, alpha in alphas.items():
        model.params["alpha"] = alpha
        np.testing.assert_array_equal(model.generate(io["input_ids"]), io[key])
    model.params["beam_size"] = 1
    (log_probs, _, predicted), _ = model(io["input_ids"])
    ends = io["greedy_ids"] == 1
    after_end = np.cumsum(ends, 1) > ends
    assert after_end.any()
    np.testing.assert_array_equal(predicted, np.where(after_end, 0, io["greedy_ids"]))
    # The shift keeps as many ids as are not 0, so a 0 before the end changes what comes after.
    plain = ~(~after_end & (io["greedy_ids"] == 0)).any(1)
    expected = np.where(after_end, 0, io["greedy_log_probs"])
    np.testing.assert_allclose(log_probs.numpy()[plain], expected[plain], atol=1e-4)
