"""Cross-encoders of sentence-transformers, and what `transformers` makes of our exports."""

import json

import keras
import numpy as np
import pytest
from safetensors.numpy import save_file

import bigbird_ckpt
from bigbird_ckpt import TextClassifier, TextEmbedder

SIGMOID = "torch.nn.modules.activation.Sigmoid"
LAST = {"activation_function": "torch.nn.modules.linear.Identity", "module_output_name": "scores"}


@pytest.fixture
def reranker(hub_model):
    """A head of Pooling, Dense, LayerNorm and Dense, and the function that it computes."""
    names = ["", "1_Pooling", "2_Dense", "3_LayerNorm", "4_Dense"]
    classes = (f"sentence_transformers.models.{x[2:] or 'Transformer'}" for x in names)
    listed = zip(names, classes, strict=True)
    folder = hub_model(
        "modernbert",
        {
            "modules.json": [{"name": f"m{x}", "path": x, "type": kind} for x, kind in listed],
            "config_sentence_transformers.json": {
                "model_type": "CrossEncoder",
                "activation_fn": SIGMOID,
            },
            "1_Pooling/config.json": {"embedding_dimension": 8, "pooling_mode": "mean"},
            "2_Dense/config.json": {"in_features": 8, "out_features": 5, "bias": False},
            "3_LayerNorm/config.json": {"dimension": 5},
            "4_Dense/config.json": {"in_features": 5, "out_features": 1, **LAST},
        },
    )
    draw = lambda *shape: np.random.normal(size=shape).astype("float32")  # noqa: E731
    first, gain, shift, last, bias = draw(5, 8), draw(5), draw(5), draw(1, 5), draw(1)
    save_file({"linear.weight": first}, folder / "2_Dense/model.safetensors")
    save_file({"norm.weight": gain, "norm.bias": shift}, folder / "3_LayerNorm/model.safetensors")
    save_file({"linear.weight": last, "linear.bias": bias}, folder / "4_Dense/model.safetensors")

    def score(states):
        x = np.tanh(first @ np.mean(states, 0))
        x = (x - x.mean()) / np.sqrt(x.var() + 1e-5) * gain + shift
        return 1 / (1 + np.exp(-(last @ x + bias)[0]))

    return folder, score


def scores(model, query, texts):
    hits = model.rerank(query, texts, verbose=0)
    return [hit["score"] for hit in sorted(hits, key=lambda hit: hit["index"])]


def test_a_head_of_modules_loads_and_is_saved_and_exported(reranker, words, tmp_path):
    (folder, score), texts = reranker, [words(3), words(20)]
    model = TextClassifier.from_pretrained(
        folder, use_gradient_checkpointing=False, jit_compile=False
    )
    encoder, vocabulary = bigbird_ckpt.from_pretrained(folder), model.vocabulary
    pairs = (vocabulary.encode_pair("w1", text, 64)[0] for text in texts)
    expected = [score(encoder(np.array([ids]))[0][0]) for ids in pairs]
    np.testing.assert_allclose(scores(model, "w1", texts), expected, atol=1e-5)
    model.save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras").save_pretrained(tmp_path / "out")
    again = TextClassifier.from_pretrained(
        tmp_path / "out", use_gradient_checkpointing=False, jit_compile=False
    )
    np.testing.assert_allclose(scores(again, "w1", texts), expected, atol=1e-5)
    again._update_settings(score_activation="linear")  # as training does
    again.save_weights(tmp_path / "trained.weights.h5")
    model.load_weights(tmp_path / "trained.weights.h5")
    assert model.task.options.score_activation == "linear"
    with pytest.raises(ValueError, match="has the modules .*Dense"):
        TextEmbedder.from_pretrained(folder)


def test_a_random_head_does_not_rerank(hub_model, caplog):
    model = TextClassifier.from_pretrained(hub_model("bert"), problem_type="regression")
    assert "left new (bert/classifier/kernel" in caplog.text
    with pytest.raises(ValueError, match="head is new, so its scores would be random"):
        model.rerank("w1", ["w2"])


def test_an_export_states_its_activation_and_its_windows(hub_model, tmp_path, caplog):
    flags = {"problem_type": "regression", "text_pair_column": "second", "window_pooling": "mean"}
    TextClassifier.from_pretrained(hub_model("bert"), **flags).save_pretrained(tmp_path / "out")
    assert "more than 66 tokens in windows" in caplog.text
    config, mark = (
        json.loads((tmp_path / "out" / x).read_text()) for x in ("config.json", "bigbird_ckpt.json")
    )
    assert config["sentence_transformers"]["activation_fn"].endswith("Identity")
    assert mark["windows"]["window_overlap"] == 16
    options = TextClassifier.from_pretrained(tmp_path / "out").task.options
    assert {name: getattr(options, name) for name in flags} == flags and not options.window_overlap


def test_the_export_of_every_task_keeps_how_it_reads(hub_model, tmp_path):
    for kind, name, flags in [
        (
            bigbird_ckpt.QuestionAnswerer,
            "answerer",
            {"allow_no_answer": True, "max_answer_length": 3},
        ),
        (bigbird_ckpt.TextTagger, "tagger", {"window_overlap": 5}),
        (TextEmbedder, "bert", {"cut_documents": True}),
    ]:
        kind.from_pretrained(hub_model(name), **flags).save_pretrained(tmp_path / name)
        options = kind.from_pretrained(tmp_path / name).task.options
        assert {key: getattr(options, key) for key in flags} == flags
    assert not TextClassifier.from_pretrained(tmp_path / "bert").task.options.cut_documents


@pytest.mark.slow
@pytest.mark.interop
def test_sentence_transformers_agrees_before_and_after_training(reranker, words, tmp_path):
    library, texts = pytest.importorskip("sentence_transformers"), [words(3), words(20)]
    pairs = [("w1", text) for text in texts]
    model = TextClassifier.from_pretrained(reranker[0], text_pair_column="second", lora_rank=2)
    theirs = library.CrossEncoder(str(reranker[0])).predict(pairs)
    np.testing.assert_allclose(scores(model, "w1", texts), theirs, atol=1e-4)
    model.fit(pairs, [3.0, -1.0], epochs=3, verbose=0)
    model.save_pretrained(tmp_path / "out")
    theirs = library.CrossEncoder(str(tmp_path / "out")).predict(pairs)
    np.testing.assert_allclose(model.predict(pairs, verbose=0)[:, 0], theirs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.interop
def test_transformers_gives_our_answers_by_the_manuals_recipe(hub_model, words, tmp_path, request):
    transformers = pytest.importorskip("transformers")
    options = {"tokenizer_config.json": {"pad_token": "[SEP]"}}
    folder, document = hub_model("modernbert", options), words(200)
    model = TextClassifier.from_pretrained(folder, jit_compile=False)
    short = transformers.AutoTokenizer.from_pretrained(folder)(words(9), return_tensors="pt")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(
        short.input_ids
    )
    np.testing.assert_allclose(model([words(9)]), theirs.logits.softmax(-1).detach(), atol=1e-4)
    model.save_pretrained(tmp_path / "out")
    page = (request.config.rootpath / "docs/models.md").read_text(encoding="utf-8")
    recipe = page.partition("### Long documents in transformers")[2].split("```")[1]
    found = {"document": document}
    exec(recipe.removeprefix("py").replace("run/huggingface", str(tmp_path / "out")), found)
    np.testing.assert_allclose(
        model.predict([document], verbose=0)[0], found["probabilities"], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.interop
@pytest.mark.parametrize("has_pieces", [False, True])
def test_an_exported_masked_language_model_fills_masks(hub_model, tmp_path, request, has_pieces):
    transformers = pytest.importorskip("transformers")
    run = request.config.rootpath / "tests/fixtures/formats/2/run"
    model = bigbird_ckpt.MaskedLanguageModel.from_pretrained(
        run if has_pieces else hub_model("bert")
    )
    model.save_pretrained(tmp_path / "out")
    word = "ox" if has_pieces else "w1"
    [best] = transformers.pipeline("fill-mask", str(tmp_path / "out"))(f"{word} [MASK]", top_k=1)
    encode, special = model.vocabulary.encode, model.vocabulary.special
    ids = np.array([[special("cls"), *encode(word), special("mask"), special("sep")]])
    ours = model.task.serve(model.network, ids, 0 * ids, np.array([[1 + len(encode(word))]]))
    assert best["score"] == pytest.approx(np.exp(np.max(ours["log_probs"])), abs=1e-4)
