"""Package metadata and dependencies. Tool settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

SOURCE = Path(__file__).with_name("bigbird_ckpt") / "__init__.py"
(VERSION,) = re.findall(r'__version__ = "(.+)"', SOURCE.read_text(encoding="utf-8"))
TFDS = ["tensorflow-datasets>=4.9", "importlib-resources"]  # it imports the second undeclared
KERAS_HUB = "keras-hub-nightly>=0.33.0.dev0"  # release 0.32 does not import with Keras 3.16

setup(
    name="bigbird-ckpt",
    version=VERSION,
    description="Gradient checkpointing for TensorFlow and Keras 3, and BigBird models",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["bigbird_ckpt", "bigbird_ckpt.*"]),
    py_modules=["bigbird_ckpt_launcher"],
    package_data={"bigbird_ckpt": ["py.typed"]},
    python_requires=">=3.11",
    install_requires=[
        "absl-py>=2.1",
        "chardet>=7.4",
        "filelock>=3.12",
        "huggingface-hub>=0.34",
        "ijson>=3.2",
        "keras>=3.13,<3.17",
        "numpy>=1.26,<2.6",  # TensorFlow 2.22 cannot be imported with 2.6
        "openpyxl>=3.1",
        "psutil>=5.9",
        "pyarrow>=15",
        "regex>=2023.12.25",
        "rouge-score>=0.1.2",
        "safetensors>=0.4.3",
        "scikit-learn>=1.4",
        "sentencepiece>=0.2.2",
        "tensorboard>=2.20",
        "tensorflow>=2.21,<2.23",
        "tokenizers>=0.20,<1",  # 1.0 has another interface, which transformers does not take
        "tqdm>=4.66",
    ],
    extras_require={
        "test": [
            *("pytest>=8", "pytest-xdist", "hypothesis>=6.100", "ruff", "mypy"),
            *("import-linter>=2.18", "griffe>=1.5", "seqeval>=1.2"),
            *("matplotlib", "nbclient", "ipykernel", "build", "tensorflow-text", KERAS_HUB, *TFDS),
        ],
        "text": ["tensorflow-text"],
        "tfds": TFDS,
        "transformers": ["torch", "transformers>=5", "peft", "sentence-transformers"],
        # The wheel of TensorFlow 2.21 does not have cuSOLVER on its search path.
        "gpu": ["tensorflow[and-cuda]>=2.22; sys_platform == 'linux'"],
        "plot": ["matplotlib"],
        "benchmark": [
            *("torch>=2.13", "transformers", "accelerate", "peft", "bitsandbytes"),
            *("jax", "matplotlib", KERAS_HUB),
        ],
    },
    entry_points={"console_scripts": ["bigbird-ckpt = bigbird_ckpt_launcher:main"]},
)
