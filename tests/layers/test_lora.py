import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import BertModel, TransformerModel, from_pretrained, load_weights
from bigbird_ckpt.classifier import run_classifier
from bigbird_ckpt.layers import lora
from bigbird_ckpt.pretrained.archive import Archive
from bigbird_ckpt.recompute.runtime.memory import step_memory

STORED = Path(__file__).parents[1] / "fixtures/formats/1"
PARAMS = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 20}
PARAMS |= {"num_hidden_layers": 2, "max_encoder_length": 8, "initializer_range": 0.5}
PARAMS |= {"lora_rank": 2, "lora_alpha": 6, "lora_targets": "all", "max_decoder_length": 8}
IDS = tf.constant([[3, 4, 5, 6, 7, 8, 0, 0]])


def adapted(kind=BertModel, **flags):
    keras.utils.set_random_seed(0)
    model = kind(PARAMS | flags)
    for index, layer in enumerate(lora.adapted_layers(model)):
        layer.lora_b.assign(np.random.default_rng(index).normal(0, 0.1, layer.lora_b.shape))
    return model


def test_targets_and_frozen_weights():
    model = BertModel(PARAMS | {"lora_targets": None, "num_hidden_layers": 1})
    parts = [f"{name}/lora_{end}" for name in ("query", "value") for end in "ab"]
    expected = [f"bert/encoder/layer_0/attention/self/{part}" for part in parts]
    expected += ["bert/pooler/dense/kernel", "bert/pooler/dense/bias"]
    assert [weight.path for weight in model.trainable_weights] == expected
    assert len(lora.adapted_layers(TransformerModel(PARAMS))) == 2 * (6 + 10)


@pytest.mark.parametrize("kind", [BertModel, TransformerModel])
def test_merging_changes_no_result(kind, assert_same):
    model = adapted(kind, num_hidden_layers=1, beam_size=1)
    before, kernel = model(IDS), lora.adapted_layers(model)[0].kernel
    old = kernel.numpy()
    lora.merge_lora(model)
    assert_same(model(IDS), before, 1e-4)
    assert np.abs(kernel.numpy() - old).max() > 0.05


@pytest.mark.parametrize(
    "policy", ["tiled", *(pytest.param(x, marks=pytest.mark.slow) for x in ("full", "selective"))]
)
def test_a_policy_changes_no_gradient(policy, assert_same):
    def gradients(**flags):
        model = adapted(**flags)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(IDS, training=True)[1])
        return tape.gradient(loss, model.trainable_weights)

    assert_same(gradients(recompute_granularity=policy), gradients(), 1e-4)


@pytest.mark.xdist_group("memory")
def test_a_tiled_layer_makes_no_gradient_of_a_frozen_kernel():
    wide = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 1}
    model = BertModel(PARAMS | wide | {"use_gradient_checkpointing": True})

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(IDS, training=True)[0])
        return tape.gradient(loss, model.trainable_weights)

    assert step_memory(step) < 12 * 512 * 512 * 4 * 3 / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"jit_compile": False},
        pytest.param(
            {"num_cpu_devices": 2, "precision": "mixed_bfloat16", "optimizer": "AdamW8bit"}
            | {"use_gradient_checkpointing": True, "gradient_accumulation_steps": 2},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_a_run_writes_frozen_weights_once_resumes_and_hands_on_the_merged_model(
    tmp_path, assert_same, flags
):
    params = {"data_dir": STORED, "init_checkpoint": STORED / "run", "max_encoder_length": 8}
    params |= {"lora_rank": 2, "num_train_steps": 4, "num_warmup_steps": 0, "learning_rate": 0.05}
    params |= {"save_checkpoints_steps": 2, **flags}
    run_classifier.run(params | {"output_dir": tmp_path / "a", "do_export": True})
    folder = shutil.copytree(tmp_path / "a", tmp_path / "b") / "checkpoints"
    (folder / "ckpt-4.npz").unlink()
    written = (folder / "frozen.npz").stat().st_mtime_ns
    run_classifier.run(params | {"output_dir": tmp_path / "b"})
    assert (folder / "frozen.npz").stat().st_mtime_ns == written
    first, second = (np.load(tmp_path / f"{name}/checkpoints/ckpt-4.npz") for name in "ab")
    arrays = [name for name in first if "/" in name]
    np.testing.assert_equal(*({name: x[name] for name in arrays} for x in (first, second)))
    assert not [name for name in arrays if "embeddings" in name or "query_kernel" in name]
    assert json.loads(first["manifest.json"])["format_version"] == 2

    served = tf.saved_model.load(str(tmp_path / "a/export")).signatures["serving_default"]
    merged, expected = (
        from_pretrained(tmp_path / "b", "classifier"),
        served(input_ids=IDS)["log_probs"],
    )
    assert_same(merged(IDS)[1], expected, 5e-2 if "precision" in flags else 1e-5)
    name = "bert/encoder/layer_0/attention/self/value/kernel"
    [kernel] = (weight for weight in merged.weights if weight.path == name)
    assert not np.allclose(kernel, Archive(folder / "frozen.npz").read(f"weights/{name}"))
    (folder / "frozen.npz").unlink()
    with pytest.raises(ValueError, match="copy its run's own frozen.npz"):
        load_weights(merged, folder)
