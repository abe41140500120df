"""The version of the configs in which recomputed layers are saved.

Version 1 gives a layer's `granularity` and `tile_size`. Version 2 gives its whole policy. In
version 3, a model may leave its layers to the planner, by giving them as "planned".
"""

from typing import Any

FORMAT_VERSION = 3


def check_version(version: Any) -> None:
    """Refuses a saved config that a later release wrote."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"This layer was saved in format {version!r}, but this release of bigbird_ckpt reads "
            f"formats up to {FORMAT_VERSION}. Upgrade bigbird_ckpt."
        )
