"""The answers that a record gives, and where they stand in its context."""

import dataclasses
import re
from typing import Any

from bigbird_ckpt.data.records import Record
from bigbird_ckpt.text.tokenization import Span

_NEAR = 8  # characters by which the offset of even the shortest answer may be off


@dataclasses.dataclass(frozen=True)
class Answer:
    """A text, and the character of the context at which the file says that it starts."""

    text: str
    start: int | None


def answers_of(record: Record) -> list[Answer]:
    """Reads any of the usual layouts. A question that has no answer gives an empty list."""
    if record.has("is_impossible") and str(record.value("is_impossible")).lower() in ("true", "1"):
        return []
    value = record.nested("answers")
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        starts = value.get("answer_start") or [None] * len(value["text"])
        if not isinstance(starts, list) or len(starts) != len(value["text"]):
            raise record.error("'answers' needs an 'answer_start' for each 'text'; correct it.")
        value = [{"text": t, "answer_start": s} for t, s in zip(value["text"], starts, strict=True)]
    elif not isinstance(value, list | dict):
        start = record.value("answer_start") if record.has("answer_start") else None
        value = {"text": "" if value is None else value, "answer_start": start}
    answers = [_answer(record, x) for x in (value if isinstance(value, list) else [value])]
    return [answer for answer in answers if answer.text.strip()]


def _answer(record: Record, value: Any) -> Answer:
    text, start = (
        (value.get("text"), value.get("answer_start")) if isinstance(value, dict) else (value, None)
    )
    if not isinstance(text, str):
        raise record.error(
            f"'answers' is {record.shown('answers')}; each must be a string, or have one as 'text'."
        )
    if start in (None, "") or not text.strip():
        return Answer(text, None)
    if not re.fullmatch(r"\s*-?\d{1,18}(\.0*)?\s*", str(start)):
        raise record.error(f"'answer_start' is {start!r}; give the number of a character, from 0.")
    return Answer(text, int(float(start)))


def _pattern(text: str) -> str:
    return r"\s+".join(map(re.escape, text.split()))


def is_in_context(record: Record, answer: Answer) -> bool:
    """Tells whether the answer's text occurs in the context, whatever its white space."""
    return bool(re.search(_pattern(answer.text), record.text("context")))


def locate(record: Record, answer: Answer) -> tuple[Span | None, bool]:
    """Returns the answer's characters, and whether its `answer_start` was wrong.

    The span is None if the text occurs several times, and a wrong offset does not tell which is
    meant. With no offset at all, it is the first.
    """
    context, text, start = record.text("context"), answer.text, answer.start
    if start is not None and start >= 0 and context.startswith(text, start):
        first = start + len(text) - len(text.lstrip())
        return (first, first + len(text.strip())), False
    pattern = _pattern(text)
    spans = [match.span() for match in re.finditer(pattern, context)]
    if not spans:
        raise record.error(
            f"the answer {text[:60]!r} is not in the context; copy it from there, or leave it "
            "empty if there is none."
        )
    if start is None:
        words = (match.span() for match in re.finditer(rf"(?<!\w){pattern}(?!\w)", context))
        return next(words, spans[0]), False
    if len(spans) > 1:
        spans = [span for span in spans if abs(span[0] - start) <= max(len(text), _NEAR)]
    return spans[0] if len(spans) == 1 else None, True
