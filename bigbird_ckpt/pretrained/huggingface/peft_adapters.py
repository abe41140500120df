"""A LoRA adapter in the format of Hugging Face's PEFT, merged into the tensors of its base."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from bigbird_ckpt.files.hub import ModelFiles, is_hub_name, read_json
from bigbird_ckpt.files.paths import local_path
from bigbird_ckpt.models import family
from bigbird_ckpt.pretrained.huggingface.hub_tensors import TORCH_FILE, WEIGHTS_FILE, list_tensors
from bigbird_ckpt.pretrained.huggingface.known_keys import OFF, KnownKeys
from bigbird_ckpt.pretrained.huggingface.torch_files import StoredTensor

CONFIG_FILE, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_FOLDER = "base"  # where our own export puts the frozen model
PREFIX = "base_model.model."  # before each name in an adapter's file
TASK_TYPES = {
    family.CLASSIFIER: "SEQ_CLS",
    family.TAGGER: "TOKEN_CLS",
    family.ANSWERER: "QUESTION_ANS",
    family.GENERATOR: "SEQ_2_SEQ_LM",
}

_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_MORE_THAN_AN_UPDATE = """
    layer_replication alora_invocation_tokens use_qalora use_bdlora arrow_config kasa_config
    trainable_token_indices target_parameters lora_bias monteclora_config megatron_config
"""
ADAPTER_KEYS = KnownKeys(
    followed="base_model_name_or_path revision lora_alpha alpha_pattern use_rslora use_dora",
    # The tensors show where the adapters are, and their ranks. The others act only in training.
    harmless="""
        r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern bias
        modules_to_save ensure_weight_tying fan_in_fan_out lora_dropout inference_mode auto_mapping
        peft_version megatron_core qalora_group_size runtime_config merge_weights velora_config
        loftq_config eva_config corda_config astra_config lora_ga_config
    """,
    limited={
        "peft_type": ["LORA"],
        "task_type": [*TASK_TYPES.values(), "FEATURE_EXTRACTION"],
        # Every other initialization changes the base's weights too, which the adapter lacks.
        "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"],
        **dict.fromkeys((*_MORE_THAN_AN_UPDATE.split(), "enable_lora"), OFF),
    },
)


class Adapter:
    """The adapter in a folder or repository.

    Attributes:
        base: The files of the model that it adapts.
        head: The head that it was trained with, as `family` names them, or None.
    """

    def __init__(self, files: ModelFiles) -> None:
        """Raises `ValueError` for an adapter that cannot be merged, or whose base is not found."""
        self._files, self._options = files, read_json(files.get(CONFIG_FILE))
        options = self._options
        if entry := ADAPTER_KEYS.unfollowed({"peft_type": "", **options}):
            self._refuse(f"has {entry}")
        heads = {task_type: head for head, task_type in TASK_TYPES.items()}
        self.base, self.head = self._find_base(), heads.get(str(options.get("task_type")))

    @classmethod
    def find(cls, files: ModelFiles) -> "Adapter | None":
        """Returns None for a model that has no adapter."""
        return cls(files) if files.find(CONFIG_FILE) else None

    def _refuse(self, problem: str) -> None:
        raise ValueError(
            f"The adapter in {self._files} {problem}, so it cannot be merged into its base model. "
            "Merge it with PEFT's merge_and_unload, and give the model that this saves."
        )

    def _find_base(self) -> ModelFiles:
        files = self._files
        weights = [name + end for name in (WEIGHTS_FILE, TORCH_FILE) for end in ("", ".index.json")]
        if files.find("config.json") and any(map(files.find, weights)):
            return files
        name = str(self._options.get("base_model_name_or_path") or "")
        # The path in our own export is out of date once the folder has moved.
        inside = files.origin / BASE_FOLDER if isinstance(files.origin, Path) else None
        if inside and inside.is_dir() and Path(name).name == BASE_FOLDER:
            return ModelFiles(inside)
        if is_hub_name(name):
            revision = self._options.get("revision")
            return ModelFiles(f"{name}@{revision}" if revision else name)
        if name and (folder := local_path(name, "The adapter's base model")).is_dir():
            return ModelFiles(folder)
        raise ValueError(
            f"{files} holds an adapter of the model {name!r}, which is not there; correct "
            f"base_model_name_or_path in its {CONFIG_FILE}."
        )

    def merged(self, base: dict[str, StoredTensor], prefix: str) -> dict[str, StoredTensor]:
        """Returns the base's tensors as the adapter changes them, and those that it adds.

        `prefix` is what a model with a head puts before its body's names. Either file may lack it.
        """
        stored = {
            name.removeprefix(PREFIX).replace(".base_layer.", "."): tensor
            for name, tensor in list_tensors(
                self._files, (ADAPTER_FILE, "adapter_model.bin")
            ).items()
        }
        if any(n.startswith(prefix) for n in stored) and not any(
            n.startswith(prefix) for n in base
        ):
            base = {prefix + name: tensor for name, tensor in base.items()}
        tensors = dict(base)
        factors: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in stored.items():
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match[1], {})[match[2]] = tensor
            elif "lora_" in name:
                self._refuse(f"has the tensor {name}")
            else:
                tensors[prefix + name if prefix + name in base else name] = tensor
        for module, pair in factors.items():
            name = next(
                (n for n in (f"{module}.weight", f"{prefix}{module}.weight") if n in tensors), ""
            )
            is_table = any(n.startswith(f"{module}.lora_embedding_") for n in stored)
            if not (name and {"A", "B"} <= pair.keys()):
                self._refuse(f"has an update for {module} that is incomplete or fits no weight")
            if is_table and (
                "magnitude_vector" in pair or "embed_tokens" in name or "shared" in name
            ):
                self._refuse(f"changes the table {module}, which is shared or rescaled")
            (rank, inputs), (outputs, _) = pair["A"].shape, pair["B"].shape
            if tensors[name].shape != ((inputs, outputs) if is_table else (outputs, inputs)):
                self._refuse(f"was trained for a {module} of another shape than {self.base} has")
            read = functools.partial(
                _merge, tensors[name], pair, self._scale(module, rank), is_table
            )
            tensors[name] = StoredTensor(tensors[name].shape, read, (str(self._files), name))
        return tensors

    def _scale(self, module: str, rank: int) -> float:
        by_pattern: dict[str, Any] = self._options.get("alpha_pattern") or {}
        fitting = (x for key, x in by_pattern.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(fitting, self._options.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._options.get("use_rslora") else rank)


def _merge(
    weight: StoredTensor, factors: dict[str, StoredTensor], scale: float, is_table: bool
) -> np.ndarray:
    values = {name: tensor.read().astype(np.float32) for name, tensor in factors.items()}
    update = np.float32(scale) * values["B"] @ values["A"]
    merged = weight.read().astype(np.float32) + (update.T if is_table else update)
    if "magnitude_vector" in values:  # DoRA gives each output's row a trained length
        merged *= (values["magnitude_vector"] / np.linalg.norm(merged, axis=1))[:, None]
    return merged
