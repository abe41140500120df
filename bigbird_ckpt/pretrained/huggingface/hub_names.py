"""Which of Hugging Face's tensors is which of our weights. Loading and export share this table."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bigbird_ckpt.pretrained.huggingface.hub_config import PEGASUS

BASE_PREFIXES = {"bert": "bert.", "big_bird": "bert.", "roberta": "roberta.", PEGASUS: "model."}
WORDS = "embeddings/word_embeddings"
# Our path, without the model's scope, and their name.
Names = dict[str, str]

_PROJECTIONS = ("query", "key", "value")


def oriented(path: str, value: np.ndarray) -> np.ndarray:
    """Turns their layout of a weight into ours, or ours into theirs."""
    if path == "logits_bias":
        return value[None] if value.ndim == 1 else value.reshape(-1)
    return value.T if path.endswith("/kernel") else value


def _expanded(modules: Mapping[str, str]) -> Names:
    names: Names = {}
    for ours, theirs in modules.items():
        parts = ("gamma", "beta") if ours.endswith("LayerNorm") else ("kernel", "bias")
        names |= {f"{ours}/{parts[0]}": f"{theirs}.weight", f"{ours}/{parts[1]}": f"{theirs}.bias"}
    return names


def base_names(family: str, params: Mapping[str, Any]) -> Names:
    """Returns the weights of the model without heads. Their names lack `BASE_PREFIXES`."""
    if family == PEGASUS:
        return _expanded(dict(_pegasus_modules(params))) | {
            WORDS: "shared.weight",
            "embeddings/position_embeddings": "encoder.embed_positions.weight",
            "embeddings/decoder_position_embeddings": "decoder.embed_positions.weight",
        }
    modules = {"encoder/LayerNorm": "embeddings.LayerNorm"}
    modules["pooler/dense"] = "pooler" if family == "big_bird" else "pooler.dense"
    inner = [f"attention/self/{part}" for part in _PROJECTIONS] + ["intermediate/dense"]
    inner += [f"{a}output/{b}" for a in ("attention/", "") for b in ("dense", "LayerNorm")]
    for index in range(params["num_hidden_layers"]):
        for path in inner:
            theirs = f"encoder.layer.{index}.{path.replace('/', '.')}"
            modules[f"encoder/layer_{index}/{path}"] = theirs
    tables = [f"{kind}_embeddings" for kind in ("word", "position", "token_type")]
    return _expanded(modules) | {f"embeddings/{t}": f"embeddings.{t}.weight" for t in tables}


def _pegasus_modules(params: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    shared = {
        "attention/self/LayerNorm": "self_attn_layer_norm",
        "intermediate/LayerNorm": "final_layer_norm",
        "intermediate/dense": "fc1",
        "output/dense": "fc2",
    }
    encoder = shared | {"attention/output/dense": "self_attn.output"}
    decoder = shared | {
        "attention/output/dense": "self_attn.out_proj",
        "attention/encdec_output/dense": "encoder_attn.out_proj",
        "attention/encdec/LayerNorm": "encoder_attn_layer_norm",
    }
    for part in _PROJECTIONS:
        encoder[f"attention/self/{part}"] = f"self_attn.self.{part}"
        decoder[f"attention/self/{part}"] = f"self_attn.{part[0]}_proj"
        decoder[f"attention/encdec/{part}"] = f"encoder_attn.{part[0]}_proj"
    for stack, modules, count in (
        ("encoder", encoder, params["num_hidden_layers"]),
        ("decoder", decoder, params["num_decoder_layers"] or params["num_hidden_layers"]),
    ):
        yield f"{stack}/LayerNorm", f"{stack}.layernorm_embedding"
        for index in range(count):
            for ours, theirs in modules.items():
                yield f"{stack}/layer_{index}/{ours}", f"{stack}.layers.{index}.{theirs}"


def classifier_names(family: str) -> Names:
    """BigBird's and RoBERTa's heads have a dense layer of their own, which is our pooler."""
    if family == "bert":
        return _expanded({"classifier": "classifier"})
    return _expanded({"pooler/dense": "classifier.dense", "classifier": "classifier.out_proj"})


def language_head_names(family: str) -> Names:
    """Returns the weights that score words and next sentences."""
    if family == PEGASUS:
        return {"logits_bias": "final_logits_bias"}
    dense, norm, bias = "transform.dense", "transform.LayerNorm", "bias"
    head = "cls.predictions"
    if family == "roberta":
        head, dense, norm = "lm_head", "dense", "layer_norm"
    names = {"cls/predictions/output_bias": f"{head}.{bias}"} | _expanded(
        {
            "cls/predictions/transform/dense": f"{head}.{dense}",
            "cls/predictions/transform/LayerNorm": f"{head}.{norm}",
        }
    )
    if family != "roberta":
        names["cls/seq_relationship/output_weights"] = "cls.seq_relationship.weight"
        names["cls/seq_relationship/output_bias"] = "cls.seq_relationship.bias"
    return names


def scope_of(paths: Mapping[str, Any]) -> str:
    """Returns what comes before the paths of a model's own weights, slash included."""
    scopes = [path.removesuffix(WORDS) for path in paths if path.endswith(WORDS)]
    if len(scopes) != 1:
        raise ValueError(
            f"The model holds {len(scopes)} BertModels or TransformerModels; give exactly one."
        )
    return scopes[0]


def scoped(scope: str, path: str) -> str:
    """The pre-training heads lie outside the model's scope."""
    return path if path.startswith("cls/") else scope + path
