"""The two libraries that turn text into ids, behind one interface."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2

PAD_ID, END_ID, START_ID, CLS_ID, SEP_ID, MASK_ID, UNKNOWN_ID = 0, 1, 2, 65, 66, 67, 100

_LAST_RESERVED_ID = 105  # The unknown id of Pegasus' vocabulary.
_SPELLINGS = {
    "pad": ("<pad>", "[PAD]"),
    "start": ("<s>", "[CLS]"),
    "end": ("</s>", "[SEP]"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>", "<mask_2>"),
    "unk": ("<unk>", "[UNK]"),
}


# Under this key of its model, where the library ignores it, a tokenizer.json may name special
# tokens that have none of the usual spellings, and say which side of a text is cut.
_NOTE_KEY = "bigbird_ckpt"

# One space before what looks like `<n>` or `[SEP]`, which Google's summarizer leaves out.
SPACE_BEFORE_MARKUP = r" (?=[<\[]\S+[>\]])"

SentencePieceModel = Any  # a protocol buffer, for which there are no type stubs
Span = tuple[int, int]  # `text[start:end]`


@dataclasses.dataclass(frozen=True)
class Frame:
    """The special ids around one text or two.

    Attributes:
        ids: The ids before the first text, between the texts if there are two, and after the last.
        types: The token type of each of those ids.
        text_types: The token type of each text.
    """

    ids: tuple[tuple[int, ...], ...]
    types: tuple[tuple[int, ...], ...]
    text_types: tuple[int, ...]

    @classmethod
    def of_text(cls, before: Sequence[int] = (), after: Sequence[int] = ()) -> "Frame":
        """Returns a frame for one text."""
        return cls((tuple(before), tuple(after)), ((0,) * len(before), (0,) * len(after)), (0,))

    @classmethod
    def of_bert(cls, cls_id: int, sep_id: int) -> "Frame":
        """Returns the frame `[CLS] first [SEP] second [SEP]`."""
        return cls(((cls_id,), (sep_id,), (sep_id,)), ((0,), (0,), (1,)), (0, 1))

    @property
    def size(self) -> int:
        """The number of ids that the frame adds."""
        return sum(map(len, self.ids))

    def around(self, *texts: Sequence[int]) -> tuple[list[int], list[int]]:
        """Returns the ids and the token types of the framed texts."""
        ids, types = [*self.ids[0]], [*self.types[0]]
        parts = zip(texts, self.text_types, self.ids[1:], self.types[1:], strict=True)
        for text, text_type, after, types_after in parts:
            ids += [*text, *after]
            types += [*[text_type] * len(text), *types_after]
        return ids, types

    def second_start(self, first_length: int) -> int:
        """Returns the position at which a pair's second text begins."""
        return len(self.ids[0]) + first_length + len(self.ids[1])


class Tokenizer(Protocol):
    """What `Vocabulary` needs of a library. Its methods have the documentation.

    `special` has the ids of those of pad, start, end, cls, sep, mask and unk that exist.
    """

    size: int
    special: dict[str, int]
    keeps_end: bool

    def encode(self, text: str) -> list[int]: ...

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[Span]]: ...

    def frame(self, texts: int) -> Frame: ...

    def for_export(self) -> bytes: ...

    def decode(self, ids: list[int]) -> str: ...

    def piece(self, index: int) -> str: ...

    def starts_word(self, piece: str) -> bool: ...

    def ordinary_ids(self) -> list[int]: ...


def sentencepiece_model(serialized: bytes) -> SentencePieceModel:
    """Parses the content of a SentencePiece `.model` file."""
    return sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined]


def replace_first_pieces(model: SentencePieceModel, count: int, special: Sequence[str]) -> None:
    """Puts special pieces in the place of a model's first `count`, which moves all other ids."""
    unknown, kept = model.pieces[model.trainer_spec.unk_id].piece, list(model.pieces[count:])
    del model.pieces[:]
    for piece in special:
        model.pieces.add(piece=piece, type="UNKNOWN" if piece == unknown else "CONTROL")
    model.pieces.extend(kept)
    model.trainer_spec.unk_id = [piece.piece for piece in model.pieces].index(unknown)


class SentencePieces:
    """A SentencePiece model, whose special ids are taken to be BigBird's."""

    keeps_end = False

    def __init__(self, serialized: bytes, source: str) -> None:
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(serialized)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"{source} is not a SentencePiece model; give a .model file, a tokenizer.json, or "
                "none to train one."
            ) from error
        self.size = self._processor.GetPieceSize()
        if self.size <= MASK_ID:
            raise ValueError(
                f"{source} has only {self.size} pieces, but [CLS], [SEP] and [MASK] are ids "
                f"{CLS_ID} to {MASK_ID}; use a larger vocabulary."
            )
        ids = (PAD_ID, START_ID, END_ID, CLS_ID, SEP_ID, MASK_ID, self._processor.unk_id())
        self.special = dict(zip(_SPELLINGS, ids, strict=True))
        # BigBird's own models define [SEP] and others as pieces that text can spell.
        model = sentencepiece_model(serialized)
        spelled = [p for i in ids if (p := model.pieces[i]).type == p.USER_DEFINED]
        for piece in spelled:
            piece.type = piece.CONTROL
        self._serialized = model.SerializeToString() if spelled else serialized
        self._processor.LoadFromSerializedProto(self._serialized)

    def encode(self, text: str) -> list[int]:
        return self._processor.EncodeAsIds(text)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[Span]]:
        encoded = self._processor.EncodeAsOffsetMapping(text)
        ids, spans = encoded["ids"], list(encoded["offsets"])
        for index in reversed(range(len(ids) - 1)):  # only a character's last byte has its span
            if self._processor.IsByte(ids[index]) and spans[index][0] == spans[index][1]:
                spans[index] = spans[index + 1]
        return ids, spans

    def frame(self, texts: int) -> Frame:
        return Frame.of_text(after=[END_ID]) if texts == 1 else Frame.of_bert(CLS_ID, SEP_ID)

    def for_export(self) -> bytes:
        return self._serialized

    def decode(self, ids: list[int]) -> str:
        return self._processor.DecodeIds(ids)

    def piece(self, index: int) -> str:
        return self._processor.IdToPiece(index)

    def starts_word(self, piece: str) -> bool:
        return piece.startswith("\u2581")

    def ordinary_ids(self) -> list[int]:
        first = max(UNKNOWN_ID, min(self.special["unk"], _LAST_RESERVED_ID)) + 1
        return [i for i in range(first, self.size) if not self._processor.IsControl(i)]


class HubTokenizer:
    """Hugging Face's `tokenizer.json`, without its padding and truncation."""

    def __init__(self, serialized: bytes, source: str) -> None:
        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_buffer(serialized)
        except ValueError as error:
            raise ValueError(f"{source} is not a tokenizer.json ({error}).") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):  # or a text would get random ids
            tokenizer.model.dropout = None
        tokenizer.encode_special_tokens = True  # or "[PAD]" in a document would be padding
        self.size = max(tokenizer.get_vocab().values(), default=0) + 1
        self.special = {}
        has_note = f'"{_NOTE_KEY}"'.encode() in serialized
        note = json.loads(serialized)["model"].get(_NOTE_KEY, {}) if has_note else {}
        self._named: dict[str, str] = note.get("roles", {})
        self.keeps_end = note.get("keeps_end", False)
        for role, usual in _SPELLINGS.items():
            spellings = [self._named[role]] if role in self._named else usual
            if role_ids := [i for i in map(tokenizer.token_to_id, spellings) if i is not None]:
                self.special[role] = role_ids[0]
        self._continuation = getattr(tokenizer.model, "continuing_subword_prefix", None)
        self._split_spelled_specials()

    def _special_ids(self) -> set[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {i for i, token in added.items() if token.special} | {*self.special.values()}

    def _split_spelled_specials(self) -> None:
        """Cuts text that spells a special token in two, where the model itself would find it."""
        pieces = {i: self.piece(i) for i in sorted(self._special_ids())}
        matched = [p for i, p in pieces.items() if len(p) > 1 and i in self.encode(f"{p} a{p}a")]
        if matched:
            ends = "".join(sorted({re.escape(piece[-1]) for piece in matched}))
            last_character = tokenizers.Regex(f"[{ends}](?<={'|'.join(map(re.escape, matched))})")
            split = tokenizers.pre_tokenizers.Split(last_character, "merged_with_next")
            steps = [step for step in (self._tokenizer.pre_tokenizer, split) if step is not None]
            self._tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[Span]]:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        # The library miscounts if SentencePiece's rules delete the first characters of a text.
        normalizer, dropped = self._tokenizer.normalizer, 0
        while normalizer and dropped < len(text) and not normalizer.normalize_str(text[dropped]):
            dropped += 1
        if dropped:
            rest = self._tokenizer.encode(text[dropped:], add_special_tokens=False)
            if rest.ids == encoding.ids:
                return rest.ids, [(start + dropped, end + dropped) for start, end in rest.offsets]
        return encoding.ids, encoding.offsets

    def frame(self, texts: int) -> Frame:
        samples = [tokenizers.Encoding() for _ in range(texts)]
        for index, sample in enumerate(samples):
            sample.pad(1, pad_id=self.size, pad_type_id=index)  # an id that no piece has
        framed = self._tokenizer.post_process(samples[0], samples[1] if texts > 1 else None)
        places = [place for place, i in enumerate(framed.ids) if i == self.size]
        gaps = list(zip([0, *(place + 1 for place in places)], [*places, None], strict=True))
        ids, types = (tuple(tuple(x[a:b]) for a, b in gaps) for x in (framed.ids, framed.type_ids))
        return Frame(ids, types, tuple(framed.type_ids[place] for place in places))

    def for_transformers(self) -> tokenizers.Tokenizer:
        """Returns a copy that gives our ids once it is told to read special tokens as text."""
        return tokenizers.Tokenizer.from_str(self._tokenizer.to_str())

    def for_export(self) -> bytes:
        """A file cannot say that its special tokens are text, so they become plain pieces."""
        tokenizer = self.for_transformers()
        added, model = tokenizer.get_added_tokens_decoder(), tokenizer.model
        plain = [t.content for t in added.values() if t.special]
        plain = [piece for piece in plain if model.token_to_id(piece) is not None]
        if plain and tokenizer.decoder is not None:  # which then has to leave them out itself
            whole = tokenizers.Regex(rf"\A(?:{'|'.join(map(re.escape, plain))})\z")
            steps = [tokenizers.decoders.Replace(whole, ""), tokenizer.decoder]
            tokenizer.decoder = tokenizers.decoders.Sequence(steps)
        content = json.loads(tokenizer.to_str())
        content["added_tokens"] = [t for t in content["added_tokens"] if t["content"] not in plain]
        return with_note(content, self._named, self.keeps_end)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def piece(self, index: int) -> str:
        return self._tokenizer.id_to_token(index) or ""

    def starts_word(self, piece: str) -> bool:
        if self._continuation:
            return not piece.startswith(self._continuation)
        return piece.startswith(("\u2581", "\u0120", "\u010a"))  # the last two: space, newline

    def ordinary_ids(self) -> list[int]:
        return sorted(set(self._tokenizer.get_vocab().values()) - self._special_ids())


def with_note(content: Mapping[str, Any], roles: Mapping[str, str], keeps_end: bool) -> bytes:
    """Serializes a `tokenizer.json`, and notes in it which tokens have `roles`, and `keeps_end`."""
    entries = {"roles": dict(roles)} | ({"keeps_end": True} if keeps_end else {})
    note = {_NOTE_KEY: {"format_version": 1, **entries}} if roles or keeps_end else {}
    return json.dumps({**content, "model": content["model"] | note}, ensure_ascii=False).encode()
