"""Loading Hugging Face's format, on small random models that `transformers` saved with results."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from bigbird_ckpt import BertModel, from_pretrained
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.text.vocabulary import Vocabulary

MODELS = Path(__file__).parents[1] / "fixtures/huggingface"
SEARCHES = json.loads((MODELS / "bart/searches.json").read_text())


def change_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(tensors | change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "big_bird", "modernbert"])
def test_encoders_and_their_heads_agree_with_transformers(name, assert_same):
    expected, model = np.load(MODELS / name / "expected.npz"), from_pretrained(MODELS / name)
    ids, real = expected["ids"], expected["mask"]
    assert isinstance(model, BertModel) == (name != "modernbert")
    assert_same(model(ids)[0][real], expected["hidden"][real], 1e-4)
    assert_same(from_pretrained(MODELS / name, "classifier")(ids)[1], expected["log_probs"], 1e-4)


@pytest.mark.parametrize(
    ("name", "layer"),
    [("tagger", "tagging"), ("modernbert_tagger", "tagging"), ("answerer", "answering")],
)
def test_heads_over_tokens_agree_with_transformers(name, layer, assert_same):
    expected = np.load(MODELS / name / "expected.npz")
    logits = from_pretrained(MODELS / name, layer)(expected["ids"])
    assert_same(logits[expected["mask"]], expected["logits"][expected["mask"]], 1e-4)


def test_tags_go_only_to_a_tagger():
    source = open_source(MODELS / "tagger")
    assert source.params["tag_names"] == ["O", "B-PER", "I-PER"]
    assert "label_names" not in source.params


def test_robertas_positions_do_not_count_padding(assert_same):
    hidden = from_pretrained(MODELS / "roberta")(np.array([[1, 5, 7, 2]]))[0]
    assert_same(hidden[:, 1:], np.load(MODELS / "roberta/expected.npz")["left_padded"][:, 1:], 1e-4)


@pytest.mark.parametrize("name", ["bigbird_pegasus", "bart"])
def test_encoder_decoders_agree_with_transformers(name, assert_same):
    """The first is sharded, and in bfloat16."""
    expected = np.load(MODELS / name / "expected.npz")
    model = from_pretrained(MODELS / name, max_decoder_length=6, beam_size=1)
    (_, logits, generated), hidden = model(expected["ids"], expected["targets"])
    assert_same(hidden[expected["mask"]], expected["hidden"][expected["mask"]], 1e-4)
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert_same(log_probs, expected["log_probs"], 1e-4)
    if "generated" in expected:
        assert generated.numpy().tolist() == expected["generated"].tolist()
        assert len(np.unique(generated)) > 2 and len(np.unique(generated, axis=0)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("search", SEARCHES, ids=range(len(SEARCHES)))
def test_generation_settings_are_followed(copied, search):
    folder = copied("bart")
    (folder / "generation_config.json").write_text(json.dumps(search["config"]))
    ids = np.load(folder / "expected.npz")["ids"]
    assert from_pretrained(folder).generate(ids).numpy().tolist() == search["ids"]


def test_an_older_config_holds_the_generation_settings_itself(copied):
    folder = copied("bart", num_beams=7, max_length=20, do_sample=True, activation_dropout=0.2)
    (folder / "generation_config.json").unlink()
    params = open_source(folder).params
    assert (params["beam_size"], params["max_decoder_length"]) == (7, 19)
    assert params["activation_dropout_prob"] == 0.2
    with pytest.raises(ValueError, match="do_sample=True, which our search does not follow"):
        from_pretrained(folder)
    assert from_pretrained(folder, search_rules="huggingface").params["beam_size"] == 7


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "bart"])
def test_a_short_model_becomes_a_sparse_long_one(name):
    short, long = (from_pretrained(MODELS / name, max_encoder_length=n) for n in (64, 1024))
    assert long.encoder.encoder_layers[0].attn_layer.attention_type == "block_sparse"
    table, longer = (model.embeder.position_embeddings.numpy() for model in (short, long))
    np.testing.assert_array_equal(longer, table[np.arange(1024) % len(table)])


def test_a_heads_problem_is_kept(copied):
    multi = "multi_label_classification"
    assert open_source(copied("bert")).params["problem_type"] == "single_label_classification"
    assert open_source(copied("bert", problem_type=multi)).params["problem_type"] == multi
    folder = copied("bert", id2label={"0": "LABEL_0"})
    change_tensors(folder, lambda x: {n: x[n][:1] for n in x if n.startswith("classifier.")})
    params = open_source(folder).params
    assert (params["problem_type"], params["num_labels"]) == ("regression", 1)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bert", {"model_type": "gpt2"}, "model_type 'gpt2'.*bart, bert, big_bird.*xlm-roberta"),
        ("bert", {"position_embedding_type": "relative_key"}, "only 'absolute'"),
        ("bert", {"num_hidden_layers": 3}, "lacks 16 of the tensors"),
        ("bert", {"num_hidden_layers": 1}, "has 16 tensors for which .* no place"),
        ("bert", {"intermediate_size": 13}, r"shape \(12, 8\), where .* says \(13, 8\)"),
        ("bert", {"max_position_embeddings": 99}, r"position_embeddings.weight of shape \(66, 8\)"),
        ("bert", {"id2label": {"0": "a", "1": "b"}}, r"classifier.weight of shape \(3, 8\)"),
        ("big_bird", {"use_bias": False}, "has 6 tensors for which .* no place"),
        ("bart", {"encoder_layers": 1}, "no place, such as model.encoder.layers.1"),
        ("bart", {"decoder_ffn_dim": 16}, "decoder_ffn_dim=16, but only 12"),
    ],
)
def test_a_config_that_cannot_be_followed_is_explained(copied, name, changes, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(copied(name, **changes))


def test_a_head_of_another_width_than_the_encoder_is_explained(copied):
    folder = copied("bert", id2label=dict(enumerate("abc")))
    change_tensors(folder, lambda _: {"classifier.weight": np.zeros((3, 7), np.float32)})
    with pytest.raises(ValueError, match=r"shape \(3, 7\), where .* says \(3, 8\)"):
        open_source(str(folder))


def test_a_generator_whose_file_has_no_bias_of_the_logits_is_whole(copied, caplog):
    tensors = safetensors.numpy.load_file(file := copied("bart") / "model.safetensors")
    del tensors["final_logits_bias"]
    safetensors.numpy.save_file(tensors, file)
    assert not from_pretrained(file.parent, "summarization").logits_bias.numpy().any()
    assert "logits_bias" not in caplog.text


def test_word_tables_that_differ_are_not_taken_for_one(copied):
    change_tensors(folder := copied("bart"), lambda x: {"lm_head.weight": x["model.shared.weight"]})
    from_pretrained(folder)
    change_tensors(folder, lambda x: {"lm_head.weight": x["model.shared.weight"] + 1})
    with pytest.raises(ValueError, match="word tables that differ"):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors or pytorch_model.bin"),
        ("model.safetensors", "version 1", "is damaged"),
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "is not JSON"),
        ("generation_config.json", '{"num_beams": 0}', "not valid: beam_size"),
    ],
)
def test_missing_and_damaged_files_are_explained(copied, file, content, message):
    path = copied("bart") / file
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(ValueError, match=message):
        from_pretrained(path.parent)


def test_without_a_network(monkeypatch):
    def download(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", download)
    with pytest.raises(ValueError, match="out of reach.*hf download owner/model"):
        from_pretrained("owner/model")
    with pytest.raises(ValueError, match="Download spiece.model from .*bigbird-roberta-base"):
        Vocabulary.from_file("gpt2")


def test_a_shortcut_fetches_from_googles_repository(monkeypatch, tmp_path):
    (tmp_path / "spiece.model").write_bytes(content := Vocabulary.train(["a b"], 512).serialized)
    files = {("google/bigbird-pegasus-large-arxiv", "spiece.model"): tmp_path / "spiece.model"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key, **_: files[key])
    assert Vocabulary.from_file("pegasus").serialized == content
