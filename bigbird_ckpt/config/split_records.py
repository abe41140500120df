"""What weights record of the documents that their trainings held out. Exports carry this."""

import dataclasses
import json
from collections.abc import Mapping

from bigbird_ckpt.config.fields import Params

SPLITS = "splits"  # the key of `params` that holds each task's record, as JSON


@dataclasses.dataclass(frozen=True)
class SplitRecord:
    """How the trainings for one task held documents out. It names no document.

    Attributes:
        seed: It gives each document a rank from 0 to 1, and the lowest of each class are held out.
        share: The part of the documents that the last training held out.
        unseen_share: No document of a lower rank than this was ever trained on.
        documents, characters: The size of the last training's data, with what it held out.
        held_characters: The size of what it held out, or 0 unless seed and share alone chose that.
        is_sure: Whether no earlier training can have seen what it held out.
        is_listed: Whether the list of documents in its checkpoints covers all the trainings.
    """

    seed: int = 0
    share: float = 0.0
    unseen_share: float = 0.0
    documents: int = 0
    characters: int = 0
    held_characters: int = 0
    is_sure: bool = True
    is_listed: bool = True


def read_splits(params: Params) -> dict[str, SplitRecord]:
    """Returns the record of each task that the weights of these `params` were trained for."""
    return {task: SplitRecord(**x) for task, x in json.loads(params.get(SPLITS, "{}")).items()}


def as_json(records: Mapping[str, SplitRecord]) -> str:
    """Returns the value of the setting `splits` from which `read_splits` gets these records."""
    return json.dumps({task: dataclasses.asdict(x) for task, x in records.items()})
