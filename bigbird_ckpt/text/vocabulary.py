"""Vocabularies: SentencePiece models with BigBird's special ids, and Hugging Face's tokenizers."""

import functools
import io
import json
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import sentencepiece

from bigbird_ckpt.files.hub import ModelFiles
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.text import tokenization
from bigbird_ckpt.text.tokenization import (
    CLS_ID,
    END_ID,
    MASK_ID,
    PAD_ID,
    SEP_ID,
    START_ID,
    UNKNOWN_ID,
    Frame,
    Span,
)

SHORTCUTS = {"gpt2": "google/bigbird-roberta-base", "pegasus": "google/bigbird-pegasus-large-arxiv"}
SENTENCEPIECE_FILE, TOKENIZER_FILE = "vocab.model", "tokenizer.json"

_MIN_TRAINED_SIZE = 512  # The special ids, 256 bytes and some room for the alphabet.
_PASSAGE_LENGTH = 1000  # Characters. SentencePiece skips passages of more than 4192 bytes.
_SAMPLE_SIZE = 20_000  # Passages, which bounds the time and memory of training.


class Vocabulary:
    """Turns text into ids.

    Attributes:
        serialized: The content of a SentencePiece `.model` file or of a `tokenizer.json`.
        file_name: The name under which a run keeps that content.
        keeps_end: Whether a text that is cut loses its start, as some pretrained models expect.
    """

    def __init__(self, serialized: bytes, source: str = "The vocabulary") -> None:
        is_json = serialized.lstrip().startswith(b"{")
        tokenizer_class = tokenization.HubTokenizer if is_json else tokenization.SentencePieces
        self._tokenizer: tokenization.Tokenizer = tokenizer_class(serialized, source)
        self._source, self.keeps_end = source, self._tokenizer.keeps_end
        self.serialized = _without_limits(serialized) if is_json else serialized
        self.file_name = TOKENIZER_FILE if is_json else SENTENCEPIECE_FILE

    @classmethod
    def from_file(cls, path: PathLike) -> "Vocabulary":
        """Reads a file, or fetches BigBird's vocabulary `gpt2` or `pegasus` from the hub."""
        file = vocabulary_path(path)
        return cls(file.read_bytes(), str(file))

    @classmethod
    def train(cls, texts: Iterable[str], max_size: int) -> "Vocabulary":
        """Learns at most `max_size` byte-pair pieces from a fixed random sample of `texts`.

        Unseen characters become bytes, and no text maps to a special id.
        """
        if max_size < _MIN_TRAINED_SIZE:
            raise ValueError(f"vocab_size is {max_size}; use at least {_MIN_TRAINED_SIZE}.")
        named = {CLS_ID: "[CLS]", SEP_ID: "[SEP]", MASK_ID: "[MASK]"}
        sample, model = _sample(_passages(texts)), io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.Train(
                sentence_iterator=iter(sample),
                model_writer=model,
                model_type="bpe",
                vocab_size=max_size,
                hard_vocab_limit=False,
                byte_fallback=True,
                pad_id=PAD_ID,
                eos_id=END_ID,
                bos_id=START_ID,
                unk_id=UNKNOWN_ID,
                control_symbols=[
                    named.get(i, f"<unused_{i}>") for i in range(START_ID + 1, UNKNOWN_ID)
                ],
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"Cannot train a vocabulary of {max_size} pieces on this text; raise vocab_size or "
                f"give a vocab_model_file. SentencePiece says: {str(error).rpartition('] ')[2]}"
            ) from error
        return cls(model.getvalue())

    def __len__(self) -> int:
        return self._tokenizer.size

    def has_pieces_of(self, other: "Vocabulary") -> bool:
        """Tells whether each id means the same in both, even if their formats differ."""
        return len(self) == len(other) and all(
            self._tokenizer.piece(i) == other._tokenizer.piece(i) for i in self.ordinary_ids()
        )

    def special(self, role: str) -> int:
        """Returns the id of "pad", "start", "end", "cls", "sep", "mask" or "unk"."""
        if role not in self._tokenizer.special:
            raise ValueError(f"{self._source} has no {role} token; use another vocabulary.")
        return self._tokenizer.special[role]

    def special_pieces(self) -> dict[str, str]:
        """Returns the spelling of each special id that there is, by its role."""
        return {role: self._tokenizer.piece(i) for role, i in self._tokenizer.special.items()}

    def encode(self, text: str) -> list[int]:
        """Adds no special id. Text that spells one, such as `[SEP]`, stays text."""
        return self._tokenizer.encode(text)

    def cut(self, ids: list[int], count: int) -> list[int]:
        """Returns the first `count` ids, or the last under `keeps_end`."""
        return ids[max(len(ids) - count, 0) :] if self.keeps_end else ids[:count]

    def encode_start(self, text: str, count: int) -> tuple[list[int], bool]:
        """Returns the `count` ids that `cut` keeps, and whether there are more.

        For a text's start, it reads only as much as that takes.
        """
        size = len(text) if self.keeps_end else 16 * count + 1024
        # Cutting a text changes its last few ids, so far more than `count` must be there.
        while len(ids := self.encode(text[:size])) < 2 * count + 64 and size < len(text):
            size *= 4
        return self.cut(ids, count), len(ids) > count

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[Span]]:
        """Returns what `encode` does, and for each id the characters of `text` that it stands for.

        A span is `(start, end)`, without white space at either end, so an id of white space alone
        has an empty one. Ids that share a character, as the bytes of an emoji do, each cover it.
        """
        ids, spans = self._tokenizer.encode_with_offsets(text)
        return ids, [_trimmed(text, span) for span in spans]

    @functools.cached_property
    def text_frame(self) -> Frame:
        """What an encoder gets around one text."""
        return Frame.of_text([self.special("cls")], [self.special("sep")])

    @functools.cached_property
    def summary_frame(self) -> Frame:
        """What `transformers` puts around the document or the summary of an encoder-decoder."""
        return self._tokenizer.frame(1)

    @functools.cached_property
    def pair_frame(self) -> Frame:
        """What `transformers` puts around a pair of texts; BERT's frame if the file has none."""
        pair_frame = self._tokenizer.frame(2)
        return (
            pair_frame
            if pair_frame.size
            else Frame.of_bert(self.special("cls"), self.special("sep"))
        )

    def encode_pair(
        self, first: str, second: str, length: int
    ) -> tuple[list[int], list[int], bool]:
        """Returns the ids and token types of a framed pair, and whether it was cut to `length`.

        The longer text is cut first, as in `transformers`.
        """
        room = length - self.pair_frame.size
        if room < 2:
            raise ValueError(
                f"max_encoder_length is {length}, but a pair of texts needs at least "
                f"{self.pair_frame.size + 2}."
            )
        texts = [self.encode(first), self.encode(second)]
        is_cut = sum(map(len, texts)) > room
        shorter, longer = sorted(texts, key=len)
        shorter[:] = self.cut(shorter, room // 2 if is_cut else room)
        longer[:] = self.cut(longer, room - len(shorter))
        return *self.pair_frame.around(*texts), is_cut

    def for_export(self) -> bytes:
        """Returns a `file_name` with which its library, given no options, encodes as we do.

        It neither cuts nor pads, and text that spells a special token stays text.
        """
        return self._tokenizer.for_export()

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`. Special ids, and a model's spare ones, give none."""
        return self._tokenizer.decode([int(i) for i in ids if i < len(self)])

    def word_starts(self) -> list[bool]:
        """Tells for each id whether its piece starts a word."""
        return [self._tokenizer.starts_word(self._tokenizer.piece(i)) for i in range(len(self))]

    def ordinary_ids(self) -> list[int]:
        """Returns the ids that stand for text."""
        return self._tokenizer.ordinary_ids()


def vocabulary_path(path: PathLike) -> Path:
    """Returns the file that a `vocab_model_file` stands for. `gpt2` and `pegasus` are fetched."""
    file = local_path(path, "vocab_model_file")
    if not file.is_file() and path in SHORTCUTS:
        repository = SHORTCUTS[str(path)]
        try:
            file = ModelFiles(repository).get("spiece.model")
        except ValueError as error:
            raise ValueError(
                f"Cannot fetch the {path} vocabulary from the Hugging Face hub. Download "
                f"spiece.model from https://huggingface.co/{repository} on any machine, and "
                "give its path as vocab_model_file."
            ) from error
    if not file.is_file():
        raise ValueError(
            f"vocab_model_file {str(path)!r} is not a file; give a SentencePiece .model file, "
            "a tokenizer.json, gpt2, pegasus, or none to train a vocabulary on the data."
        )
    return file


def _without_limits(serialized: bytes) -> bytes:
    """Returns a `tokenizer.json` that neither cuts nor pads, so that others read it as we do."""
    if not re.search(rb'"(truncation|padding)"\s*:\s*\{', serialized):
        return serialized
    content = json.loads(serialized) | {"truncation": None, "padding": None}
    return json.dumps(content, ensure_ascii=False).encode()


def _trimmed(text: str, span: Span) -> Span:
    part = text[span[0] : span[1]].lstrip()
    start = span[1] - len(part)
    return start, start + len(part.rstrip())


def _passages(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        for start in range(0, len(text), _PASSAGE_LENGTH):
            yield text[start : start + _PASSAGE_LENGTH]


def _sample(passages: Iterable[str]) -> list[str]:
    """Samples in Python: SentencePiece would swallow the errors of a reader that it iterates."""
    rng = random.Random(0)
    kept: list[str] = []
    for seen, passage in enumerate(passages):
        if seen < _SAMPLE_SIZE:
            kept.append(passage)
        elif (slot := rng.randrange(seen + 1)) < _SAMPLE_SIZE:
            kept[slot] = passage
    return kept
