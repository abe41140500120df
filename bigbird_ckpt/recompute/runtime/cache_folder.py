"""Where compiled programs and the planner's measurements are kept. This needs no TensorFlow."""

import os
from pathlib import Path


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("BIGBIRD_CKPT_CACHE") or Path(caches, "bigbird_ckpt"))
