"""The keys that a reader of a model's files understands. It refuses every other key by name."""

import dataclasses
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

OFF: Sequence[Any] = (False, {}, [])  # the values with which an option does nothing, as 0 does


@dataclasses.dataclass(frozen=True)
class KnownKeys:
    """The keys that one JSON object may have. A key whose value is null states nothing.

    Attributes:
        followed: The keys that the reader acts on, with spaces between them.
        harmless: Those that change no output, in the same form. A `*` stands for any text.
        limited: Those that may have only these values.
    """

    followed: str = ""
    harmless: str = ""
    limited: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "KnownKeys") -> "KnownKeys":
        return KnownKeys(
            f"{self.followed} {other.followed}",
            f"{self.harmless} {other.harmless}",
            {**self.limited, **other.limited},
        )

    def __contains__(self, key: str) -> bool:
        names = [*self.followed.split(), *self.harmless.split(), *self.limited]
        return key in names or any(fnmatch.fnmatchcase(key, x) for x in names if "*" in x)

    def unfollowed(self, content: Mapping[str, Any]) -> str | None:
        """Returns the first entry that is not understood, as `key=value`, or None."""
        for key, value in content.items():
            is_allowed = value in self.limited[key] if key in self.limited else key in self
            if value is not None and not is_allowed:
                return f"{key}={value!r}"
        return None

    def check(self, content: object, place: str) -> None:
        """Raises `ValueError` for an entry that is not understood. `place` names the file."""
        if not isinstance(content, Mapping):
            refuse_entry(repr(content), place)
        if entry := self.unfollowed(content):
            refuse_entry(entry, place)


def refuse_entry(entry: str, place: str) -> NoReturn:
    """Raises the `ValueError` for something in a model's file that we do not follow."""
    raise ValueError(
        f"{place} has {entry}, which is not followed, so the model could give other results here. "
        "Use another model. If you know that this entry changes nothing, remove it from a local "
        "copy of the model's folder."
    )
