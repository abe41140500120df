"""Every public layer and model takes a dtype, fits, is saved and is exported."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import bigbird_ckpt as bb
from bigbird_ckpt.core import decoder, encoder
from bigbird_ckpt.models.bigbird.attention import MultiHeadedAttentionLayer
from bigbird_ckpt.models.modernbert.backbone import ModernBert
from bigbird_ckpt.tasks.answering.model import AnsweringModel
from bigbird_ckpt.tasks.classification.model import Classifier, ClassifierLossLayer
from bigbird_ckpt.tasks.pretraining.model import PretrainingModel
from bigbird_ckpt.tasks.tagging.model import TaggingModel
from bigbird_ckpt.tasks.text_model import TextModel

PARAMS = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
PARAMS |= {"num_hidden_layers": 1, "max_encoder_length": 600, "max_position_embeddings": 600}
PARAMS |= {"initializer_range": 0.3}
X = np.random.default_rng(0).normal(size=(2, 128, 8)).astype("float32")
SPARSE = {"seq_length": 128, "block_size": 8, "num_attention_heads": 2}
TWO_HEADS = {"num_attention_heads": 2}


def ids(x):
    return ops.argmax(x, -1)


def plain(f, x):
    return f(x)


def with_source(f, x):
    return f(x[:, :5], x)


# For each layer: its arguments by position and by name, and how to call it on a float input.
LAYERS = {
    bb.BertModel: ([PARAMS], {}, lambda f, x: f(ids(x))[0]),
    ModernBert: (
        [PARAMS | {"num_hidden_layers": 2, "local_attention": 8}],
        {},
        lambda f, x: f(ids(x))[0],
    ),
    encoder.EncoderStack: ([PARAMS | {"recompute_granularity": "full"}], {}, plain),
    encoder.PrenormEncoderLayer: (["block_sparse", 8, 16], SPARSE, plain),
    encoder.PostnormEncoderLayer: (
        ["block_sparse", 8, 16, "relu"],
        SPARSE | {"tile_size": 32},
        plain,
    ),
    MultiHeadedAttentionLayer: (
        ["original_full", 2, 4],
        {"query_act": ops.tanh},
        lambda f, x: f(x, x),
    ),
    decoder.PrenormDecoderLayer: ([8, 16], TWO_HEADS, with_source),
    decoder.PostnormDecoderLayer: ([8, 16], TWO_HEADS, with_source),
    decoder.DecoderStack: ([PARAMS], {}, lambda f, x: f(x[:, :5], None, x)),
    bb.TransformerModel: (
        [PARAMS | {"max_decoder_length": 5, "beam_size": 1}],
        {},
        lambda f, x: f(ids(x), ids(x[:, :5]))[0][1],
    ),
    Classifier: ([PARAMS | {"label_names": ["a", "b", "c"]}], {}, lambda f, x: f(ids(x))[1]),
    ClassifierLossLayer: ([8, 3, 0.1], {}, lambda f, x: f(x[:, 0])[1]),
    PretrainingModel: ([PARAMS], {}, lambda f, x: f(ids(x), ids(x) * 0, ids(x[:, :5]))[0]),
    AnsweringModel: ([PARAMS | {"qa_feed_forward": True}], {}, lambda f, x: f(ids(x))),
    TaggingModel: ([PARAMS | {"tag_names": ["O", "B-A"]}], {}, lambda f, x: f(ids(x))),
    bb.RecomputingDropout: ([0.1], {}, lambda f, x: f(layers.Dense(2, name="dense")(x))),
}
# These take other layers, or strings. `tests/recompute/layers` and the tasks' tests save each.
WRAPPERS = {bb.Recompute, bb.Tiled, bb.RecomputedLayers}
every_layer = pytest.mark.parametrize("kind", LAYERS, ids=lambda kind: kind.__name__)


def test_no_layer_is_left_out():
    public = [getattr(bb, name) for name in bb.__all__]
    classes = (
        x for x in (*public, *keras.saving.get_custom_objects().values()) if isinstance(x, type)
    )
    ours = {
        x for x in classes if issubclass(x, keras.Layer) and x.__module__.startswith(bb.__name__)
    }
    on_strings = {x for x in ours if issubclass(x, TextModel)}
    made = {x for x in ours if x.__module__.endswith("layer_classes")}  # from users' own classes
    assert ours - WRAPPERS - on_strings - made == set(LAYERS)


@every_layer
def test_dtype_reaches_every_sublayer_and_the_config(kind):
    arguments, options, _ = LAYERS[kind]
    made = kind(*arguments, **options, dtype="mixed_bfloat16")
    for layer in (made, kind.from_config(made.get_config())):
        assert {x.compute_dtype for x in layer._flatten_layers()} == {"bfloat16"}


@pytest.mark.slow
@every_layer
def test_it_fits_saves_and_exports_in_a_functional_model(kind, tmp_path):
    arguments, options, call = LAYERS[kind]
    inputs = keras.Input([128, 8])
    model = keras.Model(inputs, call(kind(*arguments, **options), inputs))
    before = model(X)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, np.ones(before.shape), verbose=0)
    expected = model(X)
    assert not np.allclose(expected, before)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export", verbose=False)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [w.path for w in loaded.weights] == [w.path for w in model.weights]
    exported = tf.saved_model.load(tmp_path / "export")
    np.testing.assert_allclose(exported.serve(X), expected, atol=1e-4)
    np.testing.assert_allclose(loaded(X, training=True), model(X, training=True), atol=1e-5)


def test_label_names_must_fit_the_number_of_labels():
    with pytest.raises(ValueError, match="label_names has 1 names, but num_labels is 3"):
        Classifier(PARAMS | {"num_labels": 3, "label_names": ["a"]})


def test_importing_registers_all_layers_and_no_flag_whatever_the_program_is_called(tmp_path):
    (tmp_path / "bigbird_ckpt_experiments").mkdir()
    (tmp_path / "bigbird_ckpt_experiments/__init__.py").write_text("from bigbird_ckpt import *")
    (tmp_path / "bigbird_ckpt_experiments/train.py").write_text(
        "import absl.flags, keras\n"
        "from bigbird_ckpt_experiments import BertModel\n"
        "print('hidden_size' in absl.flags.FLAGS, *keras.saving.get_custom_objects())"
    )
    command = [sys.executable, "-m", "bigbird_ckpt_experiments.train"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    has_flag, *names = done.stdout.split()
    assert has_flag == "False" and {*names} >= {f"bigbird_ckpt>{x.__name__}" for x in LAYERS}
