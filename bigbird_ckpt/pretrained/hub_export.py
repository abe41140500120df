"""Writes a model in Hugging Face's format, or says why `transformers` would not agree with it."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np

from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.core.model_base import BigBirdModel, backbone_of
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.files.writing import check_replaceable, write_folder, write_json
from bigbird_ckpt.functional.primitives import activation_config, get_activation
from bigbird_ckpt.functional.random_plans import most_full_blocks
from bigbird_ckpt.functional.search_rules import SearchRules
from bigbird_ckpt.pretrained.huggingface import hub_tokenizers
from bigbird_ckpt.pretrained.huggingface.families import FAMILIES
from bigbird_ckpt.pretrained.huggingface.family import (
    CLASSIFIER,
    GENERATOR,
    MASKED_LM,
    NO_HEAD,
    PRETRAINING,
    TAGGER,
    Family,
    Readers,
    oriented,
    refuse_export,
    scope_of,
    scoped,
)
from bigbird_ckpt.pretrained.huggingface.hub_generation import GENERATION_FILE, generation_config
from bigbird_ckpt.pretrained.huggingface.hub_source import OUTPUT_LAYERS
from bigbird_ckpt.pretrained.huggingface.hub_tensors import WEIGHTS_FILE, write_safetensors
from bigbird_ckpt.pretrained.loading import weight_readers
from bigbird_ckpt.text.vocabulary import TOKENIZER_FILE, Vocabulary

FORMAT_VERSION = 1

MARK = "bigbird_ckpt.json"
# What only some exports have. An earlier export's must not stay beside the new weights.
_OPTIONAL_FILES = (TOKENIZER_FILE, hub_tokenizers.OPTIONS_FILE, GENERATION_FILE)
# What `transformers` would read along with an export, and what we never write.
_FOREIGN_FILES = (
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "spiece.model"),
    *("sentencepiece.bpe.model", "adapter_config.json"),
)
# A weight that shows each head. The first that a model has decides.
_HEAD_WEIGHTS = {
    **{head: f"{layer}/kernel" for head, layer in OUTPUT_LAYERS.items()},
    PRETRAINING: "cls/seq_relationship/output_bias",
    MASKED_LM: "cls/predictions/output_bias",
}


def check(model: keras.layers.Layer, folder: Path) -> None:
    """Raises `ValueError` unless `save_pretrained` would take these."""
    Export.of(model)
    check_replaceable(folder, MARK)
    for name in _FOREIGN_FILES:
        if (folder / name).exists():
            raise ValueError(
                f"{folder / name} would be read as part of the new model; move it away."
            )


def save_pretrained(
    model: keras.layers.Layer, folder: PathLike, vocabulary: Vocabulary | None = None
) -> None:
    """Writes a folder that `transformers` loads with the same results. LoRA is merged in.

    Args:
        model: A `BertModel`, a `TransformerModel`, or a task's model with its head.
        folder: New, empty or an earlier export.
        vocabulary: To be written as the tokenizer.

    Raises:
        ValueError: If `transformers` has no class that computes the same, as for a custom head.
    """
    target = local_path(folder, "folder").absolute()
    check(model, target)
    Export.of(model).write(target, vocabulary)


@dataclasses.dataclass(frozen=True)
class Export:
    """A model, with the family and the head under which `transformers` computes the same."""

    backbone: BigBirdModel
    family: Family
    head: str
    scope: str
    readers: Readers  # by their paths without the scope

    @classmethod
    def of(cls, model: keras.layers.Layer, merges_lora: bool = True) -> "Export":
        backbone, readers = backbone_of(model), weight_readers(model, merges_lora)
        scope, config = scope_of(readers), _effective_config(backbone)
        found = (head for head, path in _HEAD_WEIGHTS.items() if scoped(scope, path) in readers)
        head = GENERATOR if len(backbone.stacks) > 1 else next(found, NO_HEAD)
        family = next((x for x in FAMILIES.values() if x.takes(config, head)), None)
        if family is None:
            refuse_export("which has no encoder alone with --norm_type=prenorm")
        own = {path.removeprefix(scope): read for path, read in readers.items()}
        export = cls(backbone, family, head, scope, own)
        family.to_config(config, head)
        export._check_pooler()
        placed = {scoped(scope, export.own_path(path) or path) for path, _ in export.names}
        unread = (f"{scope}pooler/dense/",)
        if lost := [path for path in readers if path not in placed and not path.startswith(unread)]:
            refuse_export(
                f"whose {family.class_name}{head} has no place for {lost[0]}. To export the model "
                "without that head, give only its BertModel or TransformerModel"
            )
        return export

    @functools.cached_property
    def names(self) -> list[tuple[str, str]]:
        return self.family.names(self.backbone.config, self.head)

    def write(self, target: Path, vocabulary: Vocabulary | None) -> None:
        """Writes the folder, which replaces an earlier export only once it is whole."""
        backbone, family, config = self.backbone, self.family, self.config_json(vocabulary)
        with write_folder(target, _OPTIONAL_FILES) as partial:
            write_safetensors(partial / WEIGHTS_FILE, self.tensors())
            write_json(partial / "config.json", config)
            write_json(partial / MARK, {"format_version": FORMAT_VERSION})
            if family.has_decoder:
                rules = SearchRules.from_params(backbone.params)
                write_json(partial / GENERATION_FILE, generation_config(backbone.config, rules))
            if vocabulary is not None:
                has_types = config.get("type_vocab_size", 0) > 1
                hub_tokenizers.write_tokenizer(
                    vocabulary, partial, backbone.params, family.has_decoder, has_types
                )

    def _check_pooler(self) -> None:
        config, paths = self.backbone.config, dict(self.names)
        if self.head not in (NO_HEAD, CLASSIFIER, PRETRAINING) or "pooler/dense/bias" not in paths:
            return
        if config.pooling != "first":
            refuse_export("whose heads read the first token. Train with --pooling=first")
        wanted = self.family.pooler_activation(config, self.head)
        if get_activation(config.pooler_act) is not get_activation(wanted):
            refuse_export(
                f"whose {self.family.class_name}{self.head} needs training with "
                f"--pooler_act={activation_config(wanted)}"
            )

    def own_path(self, path: str) -> str | None:
        """Returns the weight that does the work of `path`. A decoder may share the encoder's."""
        shared = path.replace("decoder/", "encoder/", 1).replace("decoder_position", "position")
        return next((x for x in (path, shared) if x in self.readers), None)

    def config_json(self, vocabulary: Vocabulary | None) -> dict[str, Any]:
        params = self.backbone.params
        config = self.family.to_config(_effective_config(self.backbone), self.head)
        if self.head in (CLASSIFIER, TAGGER):
            count = self.readers[_HEAD_WEIGHTS[self.head]]().shape[1]
            labels = params.get("label_names") or [f"LABEL_{index}" for index in range(count)]
            if len(labels) != count:
                raise ValueError(f"label_names has {len(labels)} names for {count} labels.")
            config["id2label"] = dict(enumerate(labels))
            config["label2id"] = {label: index for index, label in enumerate(labels)}
        if self.head == CLASSIFIER and params.get("problem_type"):
            config["problem_type"] = params["problem_type"]
        if vocabulary is not None and not self.family.has_decoder:
            for key, role in (("bos", "start"), ("eos", "end"), ("sep", "sep")):
                config[f"{key}_token_id"] = vocabulary.special(role)
        return config

    def tensors(self) -> Readers:
        """Returns a function for each of their tensors, by its name."""
        config = self.backbone.config
        readers = self.family.with_stand_ins(self.readers, config, self.head)

        def read(path: str) -> np.ndarray:
            own = path if path in readers else self.own_path(path)
            value = readers[own]() if own else np.zeros(self._absent_shape(path), np.float32)
            if path.endswith("position_embeddings"):
                value = np.pad(value, [(self.family.position_offset(config.pad_id), 0), (0, 0)])
            return oriented(path, value)

        return {name: functools.partial(read, path) for path, name in self.names}

    def _absent_shape(self, path: str) -> tuple[int, ...]:
        """Our model may lack biases and token types. Zeros stand in for them."""
        config, layer = self.backbone.config, path.removesuffix("bias")
        if path.endswith("token_type_embeddings"):
            return 2, config.hidden_size
        if path == "logits_bias":
            return (config.vocab_size,)
        return self.readers[self.own_path(f"{layer}kernel") or path]().shape[1:]


def _effective_config(backbone: BigBirdModel) -> ModelConfig:
    """Returns the config with the layers' real attention type. Refuses other sparse patterns."""
    config = backbone.config
    if backbone.encoder.encoder_layers[0].attn_layer.attention_type == "original_full":
        return dataclasses.replace(config, attention_type="original_full")
    if config.attention_rules != "huggingface":
        refuse_export(
            "which uses no random blocks at inference. Give --attention_rules=huggingface, and "
            "evaluate again under it"
        )
    full_up_to = most_full_blocks(config.num_rand_blocks) * config.block_size
    if config.pattern_length != "document" and config.max_encoder_length > full_up_to:
        refuse_export(
            "where the sparse pattern follows each document's own length, and not our padding. "
            "Give --pattern_length=document, and evaluate again under it"
        )
    return config
