"""What a sentence-transformers folder says to do with the encoder's output."""

import dataclasses
import json
from typing import Any

from bigbird_ckpt.files.hub import ModelFiles, read_json

# Each mode that is followed, by its key in older files.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}


@dataclasses.dataclass(frozen=True)
class SentenceModules:
    """How a text becomes one vector.

    Attributes:
        modes: The poolings whose results are joined.
        length: The tokens that the model was trained to read, if the folder says.
        prompt: What goes before every text.
    """

    modes: tuple[str, ...] = ("mean",)
    normalizes: bool = False
    lower_case: bool = False
    length: int | None = None
    prompt: str = ""


def read_sentence_modules(files: ModelFiles) -> SentenceModules | None:
    """Returns None if the model has no `modules.json`. Refuses a module that is not followed."""
    if (path := files.find("modules.json")) is None:
        return None
    try:
        listed = [(x["type"].rpartition(".")[2], x["path"]) for x in json.loads(path.read_bytes())]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is no list of modules; copy or download it again.") from error
    kinds = [kind for kind, _ in listed]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ValueError(
            f"{files} has the modules {', '.join(kinds)}, but only Transformer, Pooling and "
            "Normalize are followed; use another model."
        )
    pooling = read_json(files.get(f"{listed[1][1]}/config.json"))
    older = [_MODES.get(key, key) for key in sorted(pooling, key=_place) if pooling[key] is True]
    modes = pooling.get("pooling_mode") or [mode for mode in older if mode != "include_prompt"]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]

    def options(name: str) -> dict[str, Any]:
        return read_json(found) if (found := files.find(name)) else {}

    own, general = (
        options("sentence_bert_config.json"),
        options("config_sentence_transformers.json"),
    )
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    unknown = [mode for mode in modes if mode not in _MODES.values()]
    if unknown or (prompt and not pooling.get("include_prompt", True)):
        raise ValueError(
            f"{files} pools with {unknown[0] if unknown else 'include_prompt off'}; use a model "
            f"with any of {', '.join(_MODES.values())} over all tokens."
        )
    length = own.get("max_seq_length") or options("tokenizer_config.json").get("model_max_length")
    is_lower = bool(own.get("do_lower_case"))
    return SentenceModules(tuple(modes), "Normalize" in kinds, is_lower, length, prompt)


def _place(key: str) -> int:
    return [*_MODES, key].index(key)
