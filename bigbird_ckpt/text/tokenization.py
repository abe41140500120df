"""The two libraries that turn text into ids, behind one interface."""

from typing import Protocol

import sentencepiece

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


class Tokenizer(Protocol):
    """`special` has the ids of those of pad, start, end, cls, sep, mask and unk that exist."""

    size: int
    special: dict[str, int]

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def piece(self, index: int) -> str: ...

    def starts_word(self, piece: str) -> bool: ...

    def ordinary_ids(self) -> list[int]: ...


class SentencePieces:
    """A SentencePiece model, whose special ids are taken to be BigBird's."""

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

    def encode(self, text: str) -> list[int]:
        return self._processor.EncodeAsIds(text)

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
        import tokenizers  # late, so that --help does not wait for it

        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_buffer(serialized)
        except ValueError as error:
            raise ValueError(f"{source} is not a tokenizer.json ({error}).") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # or "[PAD]" in a document would be padding
        self.size = max(tokenizer.get_vocab().values(), default=0) + 1
        self.special = {}
        for role, spellings in _SPELLINGS.items():
            if found := [i for i in map(tokenizer.token_to_id, spellings) if i is not None]:
                self.special[role] = found[0]
        self._continuation = getattr(tokenizer.model, "continuing_subword_prefix", None)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def piece(self, index: int) -> str:
        return self._tokenizer.id_to_token(index) or ""

    def starts_word(self, piece: str) -> bool:
        if self._continuation:
            return not piece.startswith(self._continuation)
        return piece.startswith(("\u2581", "\u0120", "\u010a"))  # the last two: space, newline

    def ordinary_ids(self) -> list[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        special = {i for i, token in added.items() if token.special} | {*self.special.values()}
        return sorted(set(self._tokenizer.get_vocab().values()) - special)
