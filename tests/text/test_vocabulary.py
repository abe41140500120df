import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.text.tokenization import UNKNOWN_ID
from bigbird_ckpt.text.vocabulary import Vocabulary

TEXTS = ["the quick brown fox jumps over the lazy dog\n" * 300, "pack my box with five dozen jugs"]


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.train(TEXTS, 1000)


def test_special_ids_are_upstreams(vocabulary):
    processor = sentencepiece.SentencePieceProcessor(model_proto=vocabulary.serialized)
    pieces = processor.id_to_piece([0, 1, 2, 65, 66, 67, 100])
    assert pieces == ["<pad>", "</s>", "<s>", "[CLS]", "[SEP]", "[MASK]", "<unk>"]


def test_long_documents_are_learnt_from_and_training_is_repeatable(vocabulary):
    assert len(vocabulary.encode("the quick brown fox")) == 4
    assert Vocabulary.train(TEXTS, 1000).serialized == vocabulary.serialized


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_no_text_maps_to_a_special_id(vocabulary, text):
    assert min(vocabulary.encode(f"[CLS] <pad>{text}</s> [SEP]")) > UNKNOWN_ID


@pytest.mark.parametrize("content", [b"", b"one\ntwo\n"])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "vocab.txt").write_bytes(content)
    with pytest.raises(ValueError, match="vocab.txt is not a SentencePiece model"):
        Vocabulary.from_file(tmp_path / "vocab.txt")


def test_a_size_too_small_for_the_alphabet_is_explained():
    with pytest.raises(ValueError, match="raise vocab_size"):
        Vocabulary.train(["".join(map(chr, range(0x4E00, 0x5200)))], 512)
