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


@pytest.mark.parametrize("name", ["GPT2", "Llama", "Gemma", "T5", "DebertaV3"])
def test_nothing_is_held_whole_at_an_unknown_length(name):
    model = backbone(name)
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
    bb.disable_recomputation(model)  # a preset must name one of KerasHub's own classes
    model.save_to_preset(tmp_path / "preset")
    preset = pytest.importorskip("keras_hub").models.Backbone.from_preset(str(tmp_path / "preset"))
    assert_same(preset(TEXT), model(TEXT))
