"""SentencePiece vocabularies with BigBird's special ids."""

import io
import random
from collections.abc import Iterable, Iterator

import sentencepiece

from bigbird_ckpt.core.files import PathLike, local_path

PAD_ID, END_ID, START_ID, CLS_ID, SEP_ID, MASK_ID, UNKNOWN_ID = 0, 1, 2, 65, 66, 67, 100

_LAST_RESERVED_ID = 105  # The unknown id of Pegasus' vocabulary.
_MIN_TRAINED_SIZE = 512  # The special ids, 256 bytes and some room for the alphabet.
_PASSAGE_LENGTH = 1000  # Characters. SentencePiece skips passages of more than 4192 bytes.
_SAMPLE_SIZE = 20_000  # Passages, which bounds the time and memory of training.


class Vocabulary:
    """Turns text into ids. `serialized` is the content of a SentencePiece `.model` file."""

    def __init__(self, serialized: bytes, source: str = "The vocabulary") -> None:
        self.serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(serialized)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"{source} is not a SentencePiece model; give a .model file, or none to train one."
            ) from error
        if len(self) <= SEP_ID:
            raise ValueError(
                f"{source} has only {len(self)} pieces, but [CLS] and [SEP] are ids {CLS_ID} and "
                f"{SEP_ID}; use a larger vocabulary."
            )

    @classmethod
    def from_file(cls, path: PathLike) -> "Vocabulary":
        file = local_path(path, "vocab_model_file")
        if file.is_file():
            return cls(file.read_bytes(), str(file))
        problem = "is not bundled" if path in ("gpt2", "pegasus") else "is not a file"
        raise ValueError(
            f"vocab_model_file {str(path)!r} {problem}; give the path of a SentencePiece .model "
            "file, or none to train a vocabulary on the data."
        )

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
        return self._processor.GetPieceSize()

    def encode(self, text: str) -> list[int]:
        return self._processor.EncodeAsIds(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`. Padding and other control ids give none."""
        return self._processor.DecodeIds([int(i) for i in ids])

    def word_starts(self) -> list[bool]:
        """Tells for each id whether its piece follows white space."""
        return [self._processor.IdToPiece(i).startswith("\u2581") for i in range(len(self))]

    def ordinary_ids(self) -> list[int]:
        """Returns the ids that stand for text: those after both the special and the unknown one."""
        first = max(UNKNOWN_ID, min(self._processor.unk_id(), _LAST_RESERVED_ID)) + 1
        return [i for i in range(first, len(self)) if not self._processor.IsControl(i)]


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
