"""KerasHub's backbones, at small sizes and with random weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bigbird_ckpt as bb

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Tiled recomputation")]
IDS = np.random.default_rng(0).integers(1, 20, (2, 14)).astype("int32")
REAL = (np.arange(14) < np.array([[14], [9]])).astype("int32")
TEXT = {"token_ids": IDS, "padding_mask": REAL}
PAIR = {f"encoder_{k}": v for k, v in TEXT.items()} | {
    f"decoder_{k}": v[:, :10] for k, v in TEXT.items()
}
SIZES = {
    "vocabulary_size": 20,
    "num_layers": 2,
    "hidden_dim": 8,
    "intermediate_dim": 16,
    "dropout": 0.1,
}
SHARED_KEYS = {"num_query_heads": 4, "num_key_value_heads": 2}
CAPPED = {
    "attention_logit_soft_cap": 5,
    "use_sliding_window_attention": True,
    "sliding_window_size": 5,
}
VIT = {
    **{
        "image_shape": (8, 12, 3),
        "patch_size": 4,
        "num_layers": 2,
        "num_heads": 2,
        "hidden_dim": 8,
    },
    **{"mlp_dim": 16, "dropout_rate": 0.1, "attention_dropout": 0.1},
}
# The arguments, a batch, and the number of attentions.
BACKBONES = {
    "Bert": (SIZES | {"num_heads": 2}, TEXT | {"segment_ids": REAL}, 2),
    "GPT2": (SIZES | {"num_heads": 2}, TEXT, 2),
    "ViT": (VIT, np.random.default_rng(0).random((2, 8, 12, 3), "float32"), 2),
    "Llama": (SIZES | SHARED_KEYS, TEXT, 2),
    "Gemma": (SIZES | SHARED_KEYS | CAPPED | {"head_dim": 4}, TEXT, 2),
    "GptOss": (SIZES | SHARED_KEYS | {"num_experts": 3, "top_k": 2, "sliding_window": 5}, TEXT, 2),
    "T5": (SIZES | {"num_heads": 2}, PAIR, 6),
    "DebertaV3": (SIZES | {"num_heads": 2, "bucket_size": 4}, TEXT, 2),
}


def backbone(name):
    return getattr(pytest.importorskip("keras_hub").models, f"{name}Backbone")(**BACKBONES[name][0])


@pytest.mark.parametrize("name", BACKBONES)
def test_every_attention_is_tiled_and_exact(name, compare_tiled, uncompiled):
    _, batch, attentions = BACKBONES[name]
    report = compare_tiled(lambda: backbone(name), [batch], tolerance=2e-4)
    assert sum(block.attentions for block in report) == attentions, report


@pytest.mark.parametrize("name", ["GPT2", "Llama", "Gemma", "GptOss", "T5", "DebertaV3"])
def test_nothing_is_held_whole_at_an_unknown_length(name):
    model = backbone(name)
    for weight in model.weights:  # A trained one has a row of gradient for each pair of positions.
        weight.trainable &= not (name == "T5" and weight.shape == (32, 2))
    bb.enable_recomputation(model, granularity="tiled")
    specs = dict.fromkeys(BACKBONES[name][1], tf.TensorSpec([None, None], tf.int32))
    tf.function(lambda x: model(x, training=True), autograph=False).get_concrete_function(specs)
    attending = [block for block in bb.recomputation_report(model) if block.attentions]
    assert sum(block.attentions for block in attending) == BACKBONES[name][2]
    assert not any(block.reason for block in attending)


def test_lora_and_files(compare_tiled, tmp_path, assert_same):
    def with_lora():
        model = backbone("Llama")
        model.enable_lora(2)
        return model

    compare_tiled(with_lora, [TEXT], tolerance=2e-4)
    model = backbone("GPT2")
    bb.enable_recomputation(model, granularity="tiled")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded(TEXT), model(TEXT))
    assert sum(block.attentions for block in bb.recomputation_report(loaded, TEXT)) == 2
    model.save_to_preset(tmp_path / "preset")
    preset = pytest.importorskip("keras_hub").models.Backbone.from_preset(str(tmp_path / "preset"))
    assert_same(preset(TEXT), model(TEXT))


DECODER = SIZES | SHARED_KEYS | {"dropout": 0.0}
EXPERTS = {"num_experts": 3, "top_k": 2, "sliding_window": 5}
GEMMA3 = {"image_size": None, "head_dim": 4, "use_sliding_window_attention": True}
# The task, its backbone's arguments, and a batch.
TASKS = {
    "Llama3": ("CausalLM", DECODER, TEXT),
    "Qwen3": ("CausalLM", DECODER | {"head_dim": 4}, TEXT),
    "Gemma3": ("CausalLM", DECODER | GEMMA3 | {"sliding_window_size": 5}, TEXT),
    "Mistral": ("CausalLM", DECODER | {"sliding_window": 5}, TEXT),
    "Mixtral": ("CausalLM", DECODER | EXPERTS, TEXT),
    "GPT2": ("CausalLM", SIZES | {"num_heads": 2}, TEXT),
    "Bart": ("Seq2SeqLM", SIZES | {"num_heads": 2, "num_layers": 1}, PAIR),
    "ModernBert": (
        "MaskedLM",
        SIZES | {"num_heads": 2, "local_attention_window": 4},
        TEXT | {"mask_positions": np.array([[1, 2, 5, 7, 8, 3]] * 2, "int32")},
    ),
}


def task(name, variant):
    models = pytest.importorskip("keras_hub").models
    kind, arguments, _ = TASKS[name]
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_bfloat16" if "mixed" in variant else "float32")
    model = getattr(models, f"{name}Backbone")(**arguments)
    if "int" in variant:
        model.quantize(variant.split()[0])
    if "lora" in variant:
        model.enable_lora(2)
    model = getattr(models, name + kind)(backbone=model, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss, jit_compile="jit" in variant)
    return model


# Each task runs with and without LoRA; half of those runs are in mixed precision, half compiled.
PAIRS = [
    ("mixed", "lora jit"),
    ("jit", "lora mixed"),
    ("mixed jit", "lora"),
    ("", "lora mixed jit"),
]
VARIANTS = [(name, variant) for i, name in enumerate(TASKS) for variant in PAIRS[i % 4]]
VARIANTS[VARIANTS.index(("Mixtral", "mixed"))] = (
    "Mixtral",
    "",
)  # KerasHub's fails in mixed precision


@pytest.mark.parametrize(
    "name, variant", [*VARIANTS, ("Llama3", "int8 lora"), ("Llama3", "int4 lora")]
)
def test_tasks_fit_as_they_do_plainly(uncompiled, name, variant, assert_same):
    found, batch = [], TASKS[name][2]
    labels = batch.get("mask_positions", batch.get("decoder_token_ids", IDS))[:, ::-1]
    for is_tiled in (False, True):
        model = task(name, variant)
        if is_tiled:
            bb.enable_recomputation(model, granularity="tiled", tile_size=4)
        history = model.fit(batch, labels, epochs=3, shuffle=False, verbose=0).history
        found.append([history["loss"], [w.numpy() for w in model.trainable_weights]])
    assert_same(*found, 3e-2 if "mixed" in variant or "int8" in variant else 1e-4)
    report = bb.recomputation_report(model)
    assert sum(block.attentions for block in report) == (3 if name == "Bart" else 2), report
    assert (report[-1].name, report[-1].granularity) == ("the head and the loss", "tiled"), report


@pytest.mark.oldest
def test_a_task_is_saved_as_a_preset_and_generates(uncompiled, tmp_path, assert_same):
    model = task("Llama3", "")
    model.compile(sampler="greedy")
    prompt = {"token_ids": IDS, "padding_mask": np.arange(14) < np.array([[5], [3]])}
    plain = model.generate(prompt, stop_token_ids=None), model.predict(TEXT, verbose=0)
    bb.enable_recomputation(model, granularity="tiled")
    model.compile(sampler="greedy")
    assert_same(
        (model.generate(prompt, stop_token_ids=None), model.predict(TEXT, verbose=0)), plain
    )
    model.save_to_preset(tmp_path)
    assert "bigbird_ckpt" not in (tmp_path / "task.json").read_text()
    backbone = pytest.importorskip("keras_hub").models.Backbone.from_preset(str(tmp_path))
    assert_same(backbone(TEXT), model.backbone(TEXT))
    assert sum(block.attentions for block in bb.recomputation_report(model, TEXT)) == 2
