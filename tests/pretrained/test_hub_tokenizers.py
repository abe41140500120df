"""A model's tokenizer files, old and new, as a vocabulary and back."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from bigbird_ckpt import load_vocabulary
from bigbird_ckpt.pretrained.huggingface.hub_tokenizers import write_tokenizer
from bigbird_ckpt.tasks.summarization.inputs import TextRules
from bigbird_ckpt.text.vocabulary import Vocabulary

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "##s", "[", "]", "sep", "Café"]
LINES = Path(json.__file__).read_text(encoding="utf-8").splitlines()


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def unigram(**options):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=file, vocab_size=300, minloglevel=2, **options
    )
    return file.getvalue()


@pytest.fixture
def bert(copied):
    folder = copied("bert")
    (folder / "vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
    return folder


def test_a_word_list_is_a_vocabulary_in_which_text_stays_text(bert):
    vocabulary = load_vocabulary(bert)
    assert vocabulary.encode("Cafés [SEP] 東") == [5, 6, 7, 9, 8, 1]
    assert vocabulary.encode_pair("cafe", "sep", 9) == ([2, 5, 3, 9, 3], [0, 0, 0, 1, 1], False)


@pytest.mark.parametrize("has_whole_file", [False, True])
def test_the_files_beside_a_vocabulary_are_followed(bert, has_whole_file):
    if has_whole_file:
        (bert / "tokenizer.json").write_bytes(load_vocabulary(bert).serialized)
    write(
        bert,
        tokenizer_config={"do_lower_case": False, "model_input_names": ["input_ids"]},
        added_tokens={"covid": 11, "<start>": 12},
        special_tokens_map={"cls_token": {"content": "<start>"}},
    )
    vocabulary = Vocabulary(load_vocabulary(bert).serialized)
    assert vocabulary.encode("Café covid <start>") == [10, 11, 1, 1, 1]
    assert vocabulary.special("cls") == 12 and not any(vocabulary.encode_pair("a", "b", 9)[1])


def test_files_that_disagree_or_cannot_be_followed_are_reported(bert, caplog):
    write(bert, added_tokens={"covid": 30})
    with pytest.raises(ValueError, match="give 'covid' the ids 11 and 30"):
        load_vocabulary(bert)
    write(bert, tokenizer_config={"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(ValueError, match="holds no vocabulary"):
        load_vocabulary(bert)
    assert "BertJapaneseTokenizer without a tokenizer.json" in caplog.text


def test_byte_pairs_frame_barts_texts_and_fit_its_word_table(copied):
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    trained.train_from_iterator(["café au lait"] * 9, 300, special_tokens=special)
    rows = trained.get_vocab_size()
    trained.save_model(str(folder := copied("bart", vocab_size=rows)))
    write(folder, vocab=trained.get_vocab() | {"<mask>": rows})
    vocabulary, rules = load_vocabulary(folder), TextRules(None, "huggingface")
    ids = trained.encode("café [12] 東").ids
    assert len(vocabulary) == rows
    assert rules.document_ids("café [12] 東", vocabulary, 99) == ([0, *ids, 2], False)
    assert rules.summary_ids("café [12] 東", vocabulary, 4) == ([0, *ids[:2], 2], True)
    write(folder, tokenizer_config={"add_prefix_space": True})
    assert load_vocabulary(folder).encode("au") == vocabulary.encode(" au")


def test_sentencepiece_ids_move_as_in_each_family(copied):
    text, xlm = "Decode a JSON document", copied("tagger", vocab_size=302)
    (xlm / "sentencepiece.bpe.model").write_bytes(content := unigram())
    ids = sentencepiece.SentencePieceProcessor(model_proto=content).encode(text)
    moved = [index + 1 for index in ids]
    assert load_vocabulary(xlm).encode_pair(text, text, 99)[0] == [0, *moved, 2, 2, *moved, 2]
    assert load_vocabulary(xlm).special("mask") == 301

    pegasus = copied("bigbird_pegasus", vocab_size=403)
    (pegasus / "spiece.model").write_bytes(
        content := unigram(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    )
    ids = sentencepiece.SentencePieceProcessor(model_proto=content).encode(text)
    for offset in (0, 103):
        write(pegasus, tokenizer_config={"offset": offset})
        framed, _ = TextRules(None, "huggingface").document_ids(text, load_vocabulary(pegasus), 99)
        assert framed == [*(index + offset for index in ids), 1]


def test_bigbirds_sentencepiece_model_is_taken_as_it_is(copied):
    folder, content = copied("answerer"), Vocabulary.train(LINES, 600).serialized
    (folder / "spiece.model").write_bytes(content)
    write(
        folder, special_tokens_map={"bos_token": "</s>", "eos_token": "<s>", "cls_token": "[CLS]"}
    )
    for path in (folder, folder / "spiece.model"):
        assert load_vocabulary(path).serialized == content


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("has_decoder", [False, True])
def test_an_exported_sentencepiece_model_gives_the_same_ids(tmp_path, kind, has_decoder):
    vocabulary = Vocabulary.train(LINES, 900)
    if kind == "unigram":
        marks = ["<n>", *(f"<unused_{i}>" for i in range(4, 100))]
        ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 100}
        vocabulary = Vocabulary(unigram(user_defined_symbols=marks, **ids))
    params = {"max_encoder_length": 99, "substitute_newline": " <n> "}
    write_tokenizer(vocabulary, tmp_path, params, has_decoder, not has_decoder)
    exported = Vocabulary.from_file(tmp_path / "tokenizer.json")
    for text in ("  The \ufb01rst caf\u00e9,\n\tthe  [12] <pad> 東京 ", "Decode a JSON document."):
        rules = TextRules(" <n> ", "upstream" if has_decoder else "huggingface")
        assert exported.encode(text) == vocabulary.encode(rules.prepare(text))
    assert exported.decode(vocabulary.encode(text)) == text
    if not has_decoder:
        assert exported.encode_pair(text, text, 99) == vocabulary.encode_pair(text, text, 99)
        options = json.loads((tmp_path / "tokenizer_config.json").read_text())
        assert "token_type_ids" in options["model_input_names"]
