"""Writes a model in Hugging Face's format, or says why `transformers` would not agree with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import keras
import numpy as np
import safetensors.numpy

from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.core.model_base import BigBirdModel, backbone_of
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.files.writing import check_replaceable, write_folder, write_json
from bigbird_ckpt.functional.primitives import get_activation
from bigbird_ckpt.pretrained.huggingface import hub_config, hub_names
from bigbird_ckpt.pretrained.huggingface.hub_config import PEGASUS, PEGASUS_EPSILON
from bigbird_ckpt.pretrained.huggingface.hub_tensors import WEIGHTS_FILE
from bigbird_ckpt.pretrained.huggingface.hub_tokenizers import write_tokenizer
from bigbird_ckpt.pretrained.loading import weights_by_path
from bigbird_ckpt.text.vocabulary import Vocabulary

FORMAT_VERSION = 1

_MARK = "bigbird_ckpt.json"
_CLASSES = {"bert": "Bert", "roberta": "Roberta", "big_bird": "BigBird", PEGASUS: "BigBirdPegasus"}
_HEADS = {
    "classifier/kernel": "ForSequenceClassification",
    "cls/seq_relationship/output_bias": "ForPreTraining",
    "cls/predictions/output_bias": "ForMaskedLM",
}


def check(model: keras.layers.Layer, folder: Path) -> None:
    """Raises `ValueError` unless `save_pretrained` would take these."""
    _kind(model)
    check_replaceable(folder, _MARK)


def save_pretrained(
    model: keras.layers.Layer, folder: PathLike, vocabulary: Vocabulary | None = None
) -> None:
    """Writes a folder that `transformers` loads with the same results.

    Args:
        model: A `BertModel`, a `TransformerModel`, or a task's model with its head.
        folder: New, empty or an earlier export.
        vocabulary: To be written as the tokenizer.

    Raises:
        ValueError: If `transformers` has no class that computes the same.
    """
    target = local_path(folder, "folder").absolute()
    check(model, target)
    (family, head), backbone = _kind(model), backbone_of(model)
    config = hub_config.from_config(backbone.config, family)
    config["architectures"] = [_CLASSES[family] + head]
    tensors = _tensors(_weights(model), backbone.config, family, head)
    if head == "ForSequenceClassification":
        count = len(_weights(model)["classifier/bias"].numpy())
        names = backbone.params.get("label_names") or [f"LABEL_{i}" for i in range(count)]
        config |= {
            "id2label": dict(enumerate(names)),
            "label2id": {n: i for i, n in enumerate(names)},
        }
    if vocabulary is not None and family == "big_bird":
        for key, role in (("bos", "start"), ("eos", "end"), ("sep", "sep")):
            config[f"{key}_token_id"] = vocabulary.special(role)
    with write_folder(target) as partial:
        (partial / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        write_json(partial / "config.json", config)
        write_json(partial / _MARK, {"format_version": FORMAT_VERSION})
        if vocabulary is not None:
            length = backbone.config.max_encoder_length
            newline = backbone.params.get("substitute_newline")
            write_tokenizer(vocabulary, partial, length, family != PEGASUS, newline)


def _weights(model: keras.layers.Layer) -> dict[str, keras.Variable]:
    weights = weights_by_path(model)
    scope = hub_names.scope_of(weights)
    return {path.removeprefix(scope): weight for path, weight in weights.items()}


def _refuse(cause: str) -> NoReturn:
    raise ValueError(f"This model cannot be exported for transformers, {cause}.")


def _kind(model: keras.layers.Layer) -> tuple[str, str]:
    """Returns the family and the end of the class name under which the model computes the same."""
    backbone, weights = backbone_of(model), _weights(model)
    config, is_sparse = backbone.config, _is_sparse(backbone)
    if is_sparse and config.attention_rules != "huggingface":
        _refuse(
            "which uses no random blocks at inference. Give --attention_rules=huggingface, and "
            "evaluate again under it"
        )
    if is_sparse and config.pattern_length != "document":
        _refuse(
            "where the sparse pattern follows each document's own length, and not our padding. "
            "Give --pattern_length=document, and evaluate again under it"
        )
    has_decoder = len(backbone.stacks) > 1
    if (config.norm_type == "prenorm") != has_decoder:
        _refuse("whose BigBird is postnorm as an encoder alone, and prenorm with a decoder")
    if has_decoder:
        if config.layer_norm_epsilon != PEGASUS_EPSILON:
            _refuse(f"whose BigBirdPegasus needs --layer_norm_epsilon={PEGASUS_EPSILON}")
        hub_config.from_config(config, PEGASUS)
        return PEGASUS, "ForConditionalGeneration"
    head = next((name for path, name in _HEADS.items() if path in weights), "Model")
    activation = get_activation(config.pooler_act)
    is_tanh, classifies = activation is get_activation("tanh"), head == "ForSequenceClassification"
    if config.pooling != "first" and head != "ForMaskedLM":
        _refuse("whose heads read the first token. Train with --pooling=first")
    family = "roberta" if config.pad_id == 1 and head != "ForPreTraining" else "bert"
    looks_like_bert = is_tanh if classifies else config.norm_before_dropout
    if is_sparse or config.rescale_embedding or not looks_like_bert:
        family = "big_bird"
    wanted = config.hidden_act if classifies and family == "big_bird" else "tanh"
    if activation is not get_activation(wanted) and head != "ForMaskedLM":
        _refuse(f"whose {_CLASSES[family]}{head} needs training with --pooler_act={wanted}")
    if family == "roberta" and head == "ForMaskedLM" and config.hidden_act != "gelu_erf":
        family = "bert"  # RoBERTa's head has that activation whatever its config says
    hub_config.from_config(config, family)
    return family, head


def _is_sparse(backbone: BigBirdModel) -> bool:
    return bool(backbone.encoder.encoder_layers[0].attn_layer.attention_type != "original_full")


def _tensors(
    weights: Mapping[str, keras.Variable], config: ModelConfig, family: str, head: str
) -> dict[str, np.ndarray]:
    prefix = "" if head == "Model" else hub_names.BASE_PREFIXES[family]
    base = {
        path: prefix + name for path, name in hub_names.base_names(family, vars(config)).items()
    }
    if head == "ForSequenceClassification":
        heads = hub_names.classifier_names(family)
    else:
        heads = {} if head == "Model" else hub_names.language_head_names(family)
    # BigBird's classes keep a pooler even where their head does not read it.
    pairs = [(p, n) for p, n in base.items() if family == "big_bird" or p not in heads]
    tensors = {}
    for path, name in [*pairs, *heads.items()]:
        if (value := _value(weights, path, config, family)) is not None:
            tensors[name] = np.ascontiguousarray(hub_names.oriented(path, value))
    return tensors


def _value(weights: Mapping[str, Any], path: str, config: ModelConfig, family: str) -> Any:
    """Returns a weight, what stands in for one that our model lacks, or None to leave it out."""
    shared = path.replace("decoder/", "encoder/", 1).replace("decoder_position", "position")
    weight = weights.get(path, weights.get(shared))
    if weight is not None:
        offset = hub_config.position_offset(family, config.pad_id) * ("position" in path)
        return np.pad(weight.numpy(), [(offset, 0), (0, 0)]) if offset else weight.numpy()
    if path == "logits_bias":
        return np.zeros(config.vocab_size, np.float32)
    is_bias = "/attention/" in path and family != PEGASUS
    return np.zeros(config.hidden_size, np.float32) if is_bias else None
