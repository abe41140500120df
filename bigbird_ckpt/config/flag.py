"""One flag as data."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Flag:
    """One flag. `kind` is needed only where the default is None and the values are not strings."""

    name: str
    default: Any
    help: str
    kind: type | None = None
    choices: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None

    @property
    def value_type(self) -> type:
        return self.kind or (str if self.default is None else type(self.default))
