"""What holds for every kind of tokenizer."""

import io

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from bigbird_ckpt.text.tokenization import sentencepiece_model
from bigbird_ckpt.text.vocabulary import TOKENIZER_FILE, Vocabulary

LINES = ["the quick brown fox, a café <pad> [SEP] </s> [CLS] <mask> [PAD] jumps"] * 20
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
SPELLED = "a <pad> c </s> d<s> [SEP][CLS] [PAD] <mask> [MASK]"


def trained_by_tokenizers(kind):
    if kind == "wordpiece":
        tokenizer = tokenizers.BertWordPieceTokenizer()
        tokenizer.train_from_iterator(LINES, 80, show_progress=False)
        ends = [(token, tokenizer.token_to_id(token)) for token in ("[SEP]", "[CLS]")]
        tokenizer.post_processor = tokenizers.processors.BertProcessing(*ends)
    else:
        unigram, byte_pairs = (
            tokenizers.SentencePieceUnigramTokenizer,
            tokenizers.ByteLevelBPETokenizer,
        )
        tokenizer = unigram() if kind == "unigram" else byte_pairs()
        options = {"special_tokens": SPECIAL, "show_progress": False}
        options |= {"unk_token": "<unk>"} if kind == "unigram" else {}
        tokenizer.train_from_iterator(LINES, 300, **options)
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    return Vocabulary(tokenizer.to_str().encode())


def like_upstreams():
    """Its special pieces are user-defined, so that SentencePiece finds them in text."""
    named, file = {2: "<s>", 65: "[CLS]", 66: "[SEP]", 67: "[MASK]"}, io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=file,
        user_defined_symbols=[named.get(i, f"<unused_{i}>") for i in range(2, 100)],
        byte_fallback=True,
        hard_vocab_limit=False,
        minloglevel=2,
        pad_id=0,
        eos_id=1,
        bos_id=-1,
        unk_id=100,
    )
    return Vocabulary(file.getvalue())


@pytest.fixture(scope="module", params=["wordpiece", "byte pairs", "unigram", "ours", "upstream's"])
def vocabulary(request):
    if request.param == "ours":
        return Vocabulary.train(LINES, 600)
    return (
        like_upstreams() if request.param == "upstream's" else trained_by_tokenizers(request.param)
    )


def test_text_that_spells_a_special_token_stays_text(vocabulary):
    special = {vocabulary.special(role) for role in vocabulary.special_pieces() if role != "unk"}
    assert not special & {*vocabulary.encode(SPELLED)}


def test_the_exported_file_gives_our_ids_without_any_option(vocabulary):
    text, content = f"{LINES[0]} {SPELLED}", vocabulary.for_export()
    if vocabulary.file_name == TOKENIZER_FILE:
        library = tokenizers.Tokenizer.from_buffer(content)
        ids = library.encode(text, add_special_tokens=False).ids
        assert len(library.encode("a").ids) < 8
    else:
        library = sentencepiece.SentencePieceProcessor(model_proto=content)
        ids = library.encode(text)
    assert ids == vocabulary.encode(text) and len(ids) > 8
    ended = [*vocabulary.encode("the fox"), vocabulary.special("end"), vocabulary.special("pad")]
    assert library.decode(ended).strip() == "the fox"


@given(st.lists(st.sampled_from(["fox", "café", "🙂", "東", "\ufb01", "\r\n", " ", "Quick"])))
def test_offsets_are_characters_of_the_text(vocabulary, words):
    text = " ".join(words)
    ids, spans = vocabulary.encode_with_offsets(text)
    assert ids == vocabulary.encode(text) and len(spans) == len(ids)
    covered = {place for span in spans for place in range(*span)}
    assert covered == {place for place, character in enumerate(text) if not character.isspace()}
    for index, (start, end) in zip(ids, spans, strict=True):
        if (piece := vocabulary.decode([index]).strip()) in ("fox", "café"):
            assert text[start:end] == piece


@given(st.integers(1, 12), st.integers(1, 12), st.integers(6, 30))
def test_pairs_are_framed_and_cut_as_the_library_does(vocabulary, first, second, length):
    texts = " ".join(["fox"] * first), " ".join(["the"] * second)
    ids, types, is_cut = vocabulary.encode_pair(*texts, length)
    assert is_cut == (len(ids) < len(vocabulary.encode_pair(*texts, 999)[0]))
    if vocabulary.file_name == TOKENIZER_FILE:
        library = tokenizers.Tokenizer.from_buffer(vocabulary.serialized)
        library.no_padding()
        library.enable_truncation(length)
        expected = library.encode(*texts)
        assert (ids, types) == (expected.ids, expected.type_ids)
    else:
        start = ids.index(66) + 1
        assert (ids[0], ids[-1], types) == (65, 66, [0] * start + [1] * (len(ids) - start))
        assert len(ids) <= length and vocabulary.pair_frame.second_start(start - 2) == start


@pytest.mark.parametrize("start", ["\x01", "\x02\x1f", "\x7f "])
def test_offsets_survive_first_characters_that_sentencepieces_rules_delete(start):
    rules = sentencepiece_model(like_upstreams().serialized).normalizer_spec.precompiled_charsmap
    tokenizer = tokenizers.Tokenizer.from_buffer(trained_by_tokenizers("unigram").serialized)
    tokenizer.normalizer = tokenizers.normalizers.Precompiled(rules)  # as XLM-RoBERTa has
    vocabulary, text = Vocabulary(tokenizer.to_str().encode()), f"{start}the quick\x01 fox"
    ids, spans = vocabulary.encode_with_offsets(text)
    assert ids == vocabulary.encode(text)
    assert [text[a:b] for a, b in spans[-3:]] == [*"fox"]
