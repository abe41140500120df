"""Hugging Face's format, on small random models that `transformers` saved with its results."""

import io
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import tokenizers

from bigbird_ckpt import BertModel, from_pretrained, load_vocabulary, save_pretrained
from bigbird_ckpt.pretrained.huggingface.hub_tokenizers import write_tokenizer
from bigbird_ckpt.text.vocabulary import Vocabulary

MODELS = Path(__file__).parents[1] / "fixtures/huggingface"
ENCODERS = ["bert", "roberta", "big_bird"]


@pytest.fixture
def bert(tmp_path):
    return shutil.copytree(MODELS / "bert", tmp_path / "bert")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_and_their_heads_agree_with_transformers(name, assert_same):
    expected, padded = np.load(MODELS / name / "expected.npz"), {"pattern_length": "input"}
    model = from_pretrained(MODELS / name, **padded)
    ids, real = expected["ids"], expected["mask"]
    assert isinstance(model, BertModel)
    assert_same(model(ids)[0][real], expected["hidden"][real], 1e-4)
    classifier = from_pretrained(MODELS / name, "classifier", **padded)
    assert_same(classifier(ids)[1], expected["log_probs"], 1e-4)


def test_a_sharded_bfloat16_pegasus_agrees_and_generates_the_same(assert_same):
    folder = MODELS / "bigbird_pegasus"
    expected = np.load(folder / "expected.npz")
    model = from_pretrained(folder, max_decoder_length=6, beam_size=1, pattern_length="input")
    (_, logits, generated), hidden = model(expected["ids"], expected["targets"])
    assert_same(hidden[expected["mask"]], expected["hidden"][expected["mask"]], 1e-4)
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert_same(log_probs, expected["log_probs"], 1e-4)
    assert generated.numpy().tolist() == expected["generated"].tolist()
    assert len(np.unique(generated)) > 2 and len(np.unique(generated, axis=0)) > 1


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_short_model_becomes_a_sparse_long_one(name):
    short, long = (from_pretrained(MODELS / name, max_encoder_length=n) for n in (64, 4096))
    assert long.encoder.encoder_layers[0].attn_layer.attention_type == "block_sparse"
    table, longer = (model.embeder.position_embeddings.numpy() for model in (short, long))
    np.testing.assert_array_equal(longer, table[np.arange(4096) % len(table)])


@pytest.mark.parametrize("name", ENCODERS)
def test_an_export_has_the_tensors_and_settings_that_came_in(name, tmp_path):
    save_pretrained(from_pretrained(MODELS / name, "classifier"), tmp_path)
    folders = tmp_path, MODELS / name
    ours, theirs = (safetensors.numpy.load_file(f / "model.safetensors") for f in folders)
    assert ours.keys() == theirs.keys()
    unused = ("roberta.embeddings.position_embeddings.weight", "bert.pooler.weight")
    for key in theirs.keys() - {*unused, "bert.pooler.bias"}:
        np.testing.assert_array_equal(ours[key], theirs[key], key)
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert {key: theirs.get(key) for key in ours} == ours


def test_an_export_that_would_disagree_is_refused(bert, tmp_path):
    with pytest.raises(ValueError, match="--pooling=first"):
        save_pretrained(from_pretrained(bert, "classifier", pooling="mean"), tmp_path / "out")
    with pytest.raises(ValueError, match="--pattern_length=document"):
        save_pretrained(
            from_pretrained(MODELS / "big_bird", pattern_length="input"), tmp_path / "out"
        )
    with pytest.raises(ValueError, match="in the way"):
        save_pretrained(from_pretrained(bert), bert)
    assert [path.name for path in tmp_path.iterdir()] == ["bert"]


def test_a_word_list_is_a_vocabulary_in_which_text_stays_text(bert):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "##s", "[", "]", "sep"]
    (bert / "vocab.txt").write_text("\n".join(words))
    vocabulary = load_vocabulary(bert)
    assert vocabulary.encode("Cafés [SEP] 東") == [5, 6, 7, 9, 8, 1]
    assert [vocabulary.special(role) for role in ("pad", "cls", "sep")] == [0, 2, 3]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_an_exported_sentencepiece_model_gives_the_same_ids(tmp_path, kind):
    lines = Path(json.__file__).read_text(encoding="utf-8").splitlines()
    vocabulary = Vocabulary.train(lines, 900)
    if kind == "unigram":
        options = {"model_writer": (file := io.BytesIO()), "vocab_size": 300, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), **options)
        vocabulary = Vocabulary(file.getvalue())
    write_tokenizer(vocabulary, tmp_path, 99, framed=False, newline=" json ")
    exported = Vocabulary.from_file(tmp_path / "tokenizer.json")
    for text in ("  The \ufb01rst caf\u00e9,\n\tthe  encoder 東京 ", "Decode a JSON document."):
        assert exported.encode(text) == vocabulary.encode(text.replace("\n", " json "))
    assert exported.decode(vocabulary.encode(text)) == text


def test_byte_pairs_are_a_vocabulary(bert):
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trained.train_from_iterator(["café au lait"] * 9, 300, special_tokens=special)
    trained.save_model(str(bert))
    assert load_vocabulary(bert).encode("café 東") == trained.encode("café 東").ids


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: configure(f, model_type="gpt2"), "model_type 'gpt2'.*big_bird"),
        (lambda f: configure(f, position_embedding_type="relative_key"), "only 'absolute'"),
        (lambda f: configure(f, num_hidden_layers=3), "lacks 16 of the tensors"),
        (lambda f: configure(f, intermediate_size=13), r"has shape \(8, 12\)"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "only as a pickle"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: (f / "model.safetensors").write_text("version 1"), "is damaged"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "is not JSON"),
    ],
)
def test_unusable_folders_are_explained(bert, spoil, message):
    spoil(bert)
    with pytest.raises(ValueError, match=message):
        from_pretrained(bert)


def test_without_a_network(monkeypatch):
    def download(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match="out of reach.*hf download owner/model"):
        from_pretrained("owner/model")
    with pytest.raises(ValueError, match="Download spiece.model from .*bigbird-roberta-base"):
        Vocabulary.from_file("gpt2")


def test_a_shortcut_fetches_from_googles_repository(monkeypatch, tmp_path):
    (tmp_path / "spiece.model").write_bytes(content := Vocabulary.train(["a b"], 512).serialized)
    files = {("google/bigbird-pegasus-large-arxiv", "spiece.model"): tmp_path / "spiece.model"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key, **_: files[key])
    assert Vocabulary.from_file("pegasus").serialized == content
