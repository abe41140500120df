"""The models of the GPU benchmark, as sizes that both TensorFlow and PyTorch are given."""

from typing import Any

Sizes = dict[str, Any]
FORMAT_VERSION = 1  # of the folder that `benchmark_gpu_steps.py` writes
INDEX = "steps.json"
LORA_RANK, MIB = 8, 2**20

MODELS: dict[str, Sizes] = {
    "bigbird": {
        **{"batch": 4, "length": 4096, "precision": "mixed_bfloat16"},
        **{"layers": 12, "width": 768, "heads": 12, "inner": 3072, "vocabulary": 50_358},
        **{"block": 64, "tile_sizes": [1024, 4096]},
    },
    "modernbert": {
        **{"batch": 1, "length": 8192, "precision": "mixed_bfloat16"},
        **{"layers": 22, "width": 768, "heads": 12, "inner": 1152, "vocabulary": 50_368},
        **{"window": 128, "tile_sizes": [512, 2048]},
    },
    "smollm2": {
        **{"batch": 1, "length": 8192, "precision": "bfloat16"},
        **{"layers": 30, "width": 576, "heads": 9, "inner": 1536, "vocabulary": 49_152},
        **{"key_heads": 3, "tile_sizes": [512, 2048]},
    },
    # Its length is the side of a volume.
    "unet": {
        **{"batch": 1, "length": 192, "precision": "mixed_bfloat16"},
        **{"width": 16, "tile_sizes": [32]},
    },
    "lstm": {
        "batch": 32,
        "length": 4000,
        "precision": "float32",
        "width": 512,
        "tile_sizes": [250],
    },
}
NETWORKS = ("unet", "lstm")  # which take floats, and have no stack for a policy
FEATURES = 8  # of each step of a series
# Sizes that only show that the commands work.
TINY: Sizes = {
    **{"batch": 2, "length": 128, "precision": "float32"},
    **{"layers": 2, "width": 16, "heads": 2, "inner": 32, "vocabulary": 100},
    **{"block": 8, "window": 16, "key_heads": 1, "tile_sizes": [32]},
}


def input_shape(name: str, sizes: Sizes) -> list[int]:
    """Returns that of one of the `NETWORKS`, with its channels last."""
    batch, length = sizes["batch"], sizes["length"]
    return [batch, length, FEATURES] if name == "lstm" else [batch, length, length, length, 1]
