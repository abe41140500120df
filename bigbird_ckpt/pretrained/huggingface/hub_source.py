"""A Hugging Face model as a source of weights, settings and a vocabulary."""

import dataclasses
import functools
from typing import Any, NoReturn

import numpy as np

from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.files.hub import ModelFiles, read_json
from bigbird_ckpt.pretrained.huggingface.families import family_of
from bigbird_ckpt.pretrained.huggingface.family import (
    ANSWERER,
    CLASSIFIER,
    GENERATOR,
    MASKED_LM,
    NO_HEAD,
    PRETRAINING,
    TAGGER,
    WORDS,
    Names,
    oriented,
    scope_of,
    scoped,
)
from bigbird_ckpt.pretrained.huggingface.hub_generation import read_generation
from bigbird_ckpt.pretrained.huggingface.hub_tensors import StoredTensors
from bigbird_ckpt.pretrained.huggingface.hub_tokenizers import read_tokenizer
from bigbird_ckpt.pretrained.weight_source import Shapes, WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary

# The path of the last layer of each head that a task trains.
OUTPUT_LAYERS = {CLASSIFIER: "classifier", TAGGER: "tagger", ANSWERER: "qa_outputs"}

_PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")
_BUFFERS = (".position_ids", ".token_type_ids")  # which older files hold beside the weights


def open_hub_model(files: ModelFiles) -> WeightSource:
    """Fetches what is needed, and checks that the config and the tensors belong together."""
    return _HubModel(files).source


def hub_vocabulary(files: ModelFiles) -> bytes | None:
    """Returns a model's tokenizer as `Vocabulary` takes it, without fetching the weights."""
    config = read_json(files.get("config.json"))
    family, stated = family_of(config, str(files)), str(config.get("architectures"))
    head = next((head for head in OUTPUT_LAYERS if head in stated), NO_HEAD)
    return read_tokenizer(files, family, family.to_params(config, str(files)), head)


class _HubModel:
    """The files of one model, matched with the paths of our weights."""

    def __init__(self, files: ModelFiles) -> None:
        self._origin, self._json = str(files), read_json(files.get("config.json"))
        self._family = family = family_of(self._json, self._origin)
        params = family.to_params(self._json, self._origin)
        self._config, self._tensors = ModelConfig.from_params(params), StoredTensors(files)
        self._has_prefix = any(name.startswith(family.prefix) for name in self._tensors.shapes)
        self._body, self._zeros = self._find_body()
        self._head, self._head_names = self._find_head()
        if self._head == CLASSIFIER:
            params |= self._classifier_params()
        elif self._head == TAGGER:
            labels = self._labels()
            numbered = [f"LABEL_{index}" for index in range(labels["num_labels"])]
            params["tag_names"] = labels["label_names"] or numbered
        elif self._head == ANSWERER:
            params["qa_feed_forward"] = any("qa_classifier/" in x for x in self._head_names)
        if family.has_decoder:
            params |= read_generation(files, self._json, params)
        if (serialized := read_tokenizer(files, family, params, self._head)) is not None:
            params["pad_id"] = Vocabulary(serialized, f"The tokenizer of {files}").special("pad")
        self.source = WeightSource(
            self._origin,
            list(self._tensors.shapes),
            self._tensors.read,
            serialized,
            params,
            self._adapted,
        )

    def _disagree(self, problem: str) -> NoReturn:
        raise ValueError(f"{self._origin} {problem}; copy or download it again.")

    def _word_tables(self) -> list[str]:
        """Returns the names under which the file holds what should be one table of words."""
        names = (self._family.body_names(self._config)[WORDS], *self._family.tied_words)
        spellings = [start + name for name in names for start in (self._family.prefix, "")]
        return [name for name in spellings if name in self._tensors.shapes]

    def _find_body(self) -> tuple[Names, list[str]]:
        """Returns the tensor of each weight that has one, and the paths of those that are zero."""
        stored, prefix = self._tensors.shapes, self._family.prefix * self._has_prefix
        own = self._family.body_names(self._config)
        absent = self._family.absent_biases(self._json)
        zeros = [path for path in own if path.endswith(absent)]
        wanted = {path: prefix + name for path, name in own.items() if path not in zeros}
        wanted[WORDS] = next(iter(self._word_tables()), wanted[WORDS])
        found = {path: name for path, name in wanted.items() if name in stored}
        if lost := [n for p, n in wanted.items() if p not in found and "pooler/" not in p]:
            self._disagree(
                f"lacks {len(lost)} of the tensors that its config.json calls for, such as "
                f"{lost[0]}"
            )
        roots = tuple({f"{prefix}{name.partition('.')[0]}." for name in own.values()})
        known = {*found.values(), *self._word_tables()}
        inside = [n for n in stored if n.startswith(roots) and not n.endswith(_BUFFERS)]
        if surplus := [name for name in inside if name not in known]:
            self._disagree(
                f"has {len(surplus)} tensors for which its config.json has no place, such as "
                f"{surplus[0]}"
            )
        for path, name in found.items():
            self._check_shape(name, self._stated_shape(path))
        return found, zeros

    def _stated_shape(self, path: str) -> tuple[int, ...]:
        """Returns the shape that the config gives a tensor of the body, in their layout."""
        config, width = self._config, self._config.hidden_size
        positions = config.max_position_embeddings + self._family.position_offset(config.pad_id)
        rows = {
            WORDS: config.vocab_size,
            "embeddings/token_type_embeddings": config.type_vocab_size,
        }
        if path.startswith("embeddings/"):
            return rows.get(path, positions), width
        outputs = config.intermediate_size if "/intermediate/dense/" in path else width
        contracts = "/output/dense/" in path and "/attention/" not in path
        inputs = config.intermediate_size if contracts else width
        return (outputs, inputs) if path.endswith("/kernel") else (outputs,)

    def _check_shape(self, name: str, stated: tuple[int, ...]) -> None:
        if (shape := self._tensors.shapes[name]) != stated:
            self._disagree(f"has {name} of shape {shape}, where its config.json says {stated}")

    def _find_head(self) -> tuple[str, Names]:
        """Heads for texts, tokens and choices can have the same names, so the class decides."""
        stated = self._json.get("architectures")
        for head, names in self._family.head_names(self._config).items():
            is_whole = all(name in self._tensors.shapes for name in names.values())
            if head in OUTPUT_LAYERS and is_whole and (not stated or head in str(stated)):
                return head, names
        return NO_HEAD, {}

    def _labels(self) -> dict[str, Any]:
        kernel = self._head_names[f"{OUTPUT_LAYERS[self._head]}/kernel"]
        count, named = self._tensors.shapes[kernel][0], self._json.get("id2label")
        if not isinstance(named, dict):
            return {"num_labels": count, "label_names": None}
        self._check_shape(kernel, (len(named), self._config.hidden_size))
        names = [named.get(str(index)) for index in range(count)]
        is_named = all(isinstance(name, str) for name in names) and names[0] != "LABEL_0"
        return {"num_labels": count, "label_names": names if is_named else None}

    def _classifier_params(self) -> dict[str, Any]:
        found, stated = self._labels(), self._json.get("problem_type")
        if stated not in (None, *_PROBLEM_TYPES):
            raise ValueError(
                f"{self._origin} has the problem_type {stated!r}; use a model with one of "
                f"{', '.join(_PROBLEM_TYPES)}."
            )
        single, multi, regression = _PROBLEM_TYPES
        is_score = found["num_labels"] == 1 and stated != multi
        return found | {
            "problem_type": regression if is_score else stated or single,
            "pooler_act": self._family.pooler_activation(self._config, CLASSIFIER),
        }

    def _language_heads(self) -> Names:
        """Returns the heads that score words, if they use the word table itself as ours do."""
        is_tied = self._json.get("tie_word_embeddings", True)
        if not (is_tied and self._tensors.are_equal(*self._word_tables())):
            if self._family.has_decoder:
                raise ValueError(
                    f"{self._origin} has word tables that differ ({', '.join(self._word_tables())})"
                    ", but only a model with one shared table can be loaded; use another model."
                )
            return {}
        heads, stored = self._family.head_names(self._config), self._tensors.shapes
        return {
            path: spelling
            for head in (MASKED_LM, PRETRAINING, GENERATOR)
            for path, name in heads.get(head, {}).items()
            for spelling in (name.replace(".bias", ".decoder.bias"), name)
            if spelling in stored
        }

    def _adapted(self, shapes: Shapes) -> WeightSource:
        """Returns the source under the paths of a model whose weights have these shapes."""
        scope, names = scope_of(shapes), dict(self._body)
        if self._family.has_decoder or "cls/predictions/output_bias" in shapes:
            names |= self._language_heads()
        last = f"{OUTPUT_LAYERS.get(self._head)}/"
        if shape := shapes.get(f"{scope}{last}bias"):
            fits = shape == self._tensors.shapes[self._head_names[f"{last}bias"]]
            names |= {p: n for p, n in self._head_names.items() if fits or not p.startswith(last)}
            self._check_whole_head(scope, shapes)
        names = {path: name for path, name in names.items() if scoped(scope, path) in shapes}
        readers = {
            whole: functools.partial(self._read, path, names.get(path), shapes[whole])
            for path in (*names, *self._zeros)
            if (whole := scoped(scope, path)) in shapes
        }
        unused = sorted(self._tensors.shapes.keys() - {*names.values()})
        return dataclasses.replace(
            self.source, names=[*readers, *unused], read=lambda path: readers[path]()
        )

    def _check_whole_head(self, scope: str, shapes: Shapes) -> None:
        if lacking := [path for path in self._head_names if scope + path not in shapes]:
            raise ValueError(
                f"The head of {self._origin} has {lacking[0]}, which the model lacks; build the "
                "model with from_pretrained."
            )

    def _read(self, path: str, name: str | None, shape: tuple[int, ...]) -> np.ndarray:
        if name is None:
            return np.zeros(shape, np.float32)
        value = oriented(path, self._tensors.read(name))
        if path.endswith("position_embeddings"):
            # Repeating the table keeps what it has learned about neighbours (Beltagy et al., 2020).
            used = value[self._family.position_offset(self._config.pad_id) :]
            return np.resize(used, (shape[0], *value.shape[1:]))
        return value
