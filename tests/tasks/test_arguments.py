"""In Python, each argument and flag has its effect or is refused."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import flagsaver

import bigbird_ckpt
from bigbird_ckpt import MaskedLanguageModel, TextClassifier, TextEmbedder, from_pretrained
from bigbird_ckpt.core.flags import FLAGS
from bigbird_ckpt.models.backbone import backbone_of

LOADERS = [from_pretrained, TextClassifier.from_pretrained, TextEmbedder.from_pretrained]


@pytest.mark.parametrize("load", LOADERS)
def test_flags_reach_a_pretrained_model_and_keywords_overrule_them(hub_model, load):
    folder = hub_model("bert")
    with flagsaver.flagsaver():
        FLAGS.use_gradient_checkpointing, FLAGS.precision = True, "mixed_bfloat16"
        FLAGS.hidden_size, FLAGS.output_dir = 24, "of another model"
        backbone = backbone_of(load(folder))
        assert backbone.policy.is_tiled and backbone.compute_dtype == "bfloat16"
        FLAGS.recompute_tile_size = 8
        assert not backbone_of(load(folder, use_gradient_checkpointing=False)).policy.is_on
    assert not backbone_of(load(folder)).policy.is_on


@pytest.mark.parametrize(
    ("load", "name", "flags", "remedy"),
    [
        (from_pretrained, "bert", {"learning_rate": 0.1}, "leave it out"),
        (from_pretrained, "bert", {"beam_size": 2}, "leave it out"),
        (from_pretrained, "modernbert", {"block_size": 32}, "leave it out"),
        (TextClassifier.from_pretrained, "bert", {"num_train_epochs": 3}, "give epochs to fit"),
        (TextClassifier.from_pretrained, "bert", {"tag_names": ["O"]}, "leave it out"),
        (
            TextClassifier.from_pretrained,
            "bert",
            {"optimizer_beta1": 0.5, "optimizer": "SGD"},
            "SGD",
        ),
        (TextEmbedder.from_pretrained, "bert", {"window_pooling": "max"}, "leave it out"),
        (TextEmbedder.from_pretrained, "bert", {"window_overlap": 1, "cut_documents": True}, "cut"),
        (TextEmbedder.from_pretrained, "bert", {"pooling": "first"}, "leave it out"),
        (TextClassifier.from_pretrained, "bert", {"score_activation": "sigmoid"}, "one score"),
        (bigbird_ckpt.TextTagger.from_pretrained, "tagger", {"cut_documents": True}, "leave it"),
    ],
)
def test_a_keyword_without_effect_is_refused(hub_model, load, name, flags, remedy):
    with pytest.raises(ValueError, match=f"{next(iter(flags))} has no effect.*{remedy}"):
        load(hub_model(name), **flags)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("window_overlap", -20), ("window_overlap", 0.25), ("cut_documents", "false")],
        *[("learning_rate", "2e-5"), ("learning_rate", float("nan")), ("warmup_ratio", 10)],
        *[("gradient_accumulation_steps", 0), ("max_encoder_length", "16"), ("lr_schedule", "x")],
    ],
)
def test_a_value_that_its_flag_refuses_is_refused_in_python(hub_model, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*, not {value!r}"):
        TextClassifier.from_pretrained(hub_model("bert"), **{name: value})


def test_names_may_be_one_text_as_in_their_flag(hub_model):
    model = TextClassifier.from_pretrained(hub_model("bert"), label_names="good, bad,fair")
    assert list(model.label_names) == ["good", "bad", "fair"]


def test_fit_scores_no_document_that_the_weights_were_trained_on(hub_model, words, tmp_path):
    texts, labels = [words(3 + i % 9, i) for i in range(20)], [0, 1] * 10
    first, second = (
        TextClassifier.from_pretrained(hub_model("bert"), num_labels=2, seed=x, jit_compile=False)
        for x in (1, 2)
    )

    def scored(model, validation_data, share):
        records = model._divided(model._rows(texts, labels), validation_data, share)[1]
        return [record.text("text") for record in records]

    held = scored(first, None, 0.2)
    assert scored(first, ([*texts[:2], "w1"], [0, 1, 0]), 0) == ["w1"]
    assert scored(second, None, 0.2) != held
    first.fit(texts, labels, validation_split=0.2, verbose=0)
    first.save_weights(tmp_path / "a.weights.h5")
    second.load_weights(tmp_path / "a.weights.h5")
    assert scored(second, None, 0.2) == held
    with pytest.raises(ValueError, match="write a .keras file"):
        first.save(tmp_path / "a.h5")
    with pytest.raises(ValueError, match="has the column sample_weight"):
        first.fit({"text": texts, "sample_weight": labels}, labels)


def test_a_seed_decides_the_new_weights(hub_model):
    folder = hub_model("bert")
    heads = [from_pretrained(folder, "classifier", num_labels=5, seed=x).head for x in (1, 1, 2)]
    first, same, other = (head.kernel.numpy() for head in heads)
    assert (first == same).all() and (first != other).all()


def test_an_embedder_cuts_documents(hub_model, words):
    model, text = TextEmbedder.from_pretrained(hub_model("bert"), cut_documents=True), words(150)
    whole, start = model([text, " ".join(text.split()[:64])])
    np.testing.assert_allclose(whole, start, atol=1e-6)


def test_fit_refuses_what_it_would_drop(hub_model):
    model, texts, labels = TextClassifier.from_pretrained(hub_model("bert")), ["w1", "w2"], [0, 1]
    weighted = tf.data.Dataset.from_tensor_slices((texts, labels, [1.0, 0.0]))
    masked = MaskedLanguageModel.from_pretrained(hub_model("bert"))
    for call, message in [
        (lambda: model.fit(weighted), "3 parts.*Weights for single examples"),
        (lambda: model.evaluate(weighted.batch(2)), "3 parts"),
        (lambda: model.evaluate(texts, labels, sample_weight=[1, 0]), "sample_weight"),
        (lambda: model.fit(texts, labels, validation_data=(texts, labels, [1, 0])), "3 parts"),
        (lambda: model.fit(weighted.map(lambda x, y, _: (x, y)), [1, 0]), "leave y out"),
        (lambda: model.fit(texts, labels, shuffle=False), "always shuffled"),
        (lambda: masked.fit(texts, labels), "learns from no targets"),
        (lambda: masked.compile(loss="mse") or masked.fit(texts), "a loss of its own"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_failed_save_leaves_the_earlier_file(hub_model, tmp_path, monkeypatch):
    model, path = TextClassifier.from_pretrained(hub_model("bert")), tmp_path / "out/model.keras"
    path.parent.mkdir()
    model.save(path)
    before = path.read_bytes()

    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(zipfile.ZipFile, "open", fill_the_disk)
        model.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    assert keras.saving.load_model(path).label_names == model.label_names


def test_numbers_do_not_get_the_starting_models_names(hub_model):
    folder = hub_model("bert", id2label={"0": "bad", "1": "fair", "2": "good"})
    model = TextClassifier.from_pretrained(folder)
    model._learn_labels(model._rows(["w1"] * 3, [0, 1, 2]), [])
    assert model.label_names == [0, 1, 2]
