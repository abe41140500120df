"""A Hugging Face model as a source of weights, settings and a vocabulary."""

import dataclasses
import functools
from typing import Any, NoReturn

import numpy as np

from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.tasks import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bigbird_ckpt.files.hub import ModelFiles, read_json
from bigbird_ckpt.models.architecture import family_of
from bigbird_ckpt.models.family import (
    ANSWERER,
    CLASSIFIER,
    GENERATOR,
    MASKED_LM,
    NO_HEAD,
    PRETRAINING,
    TAGGER,
    Family,
    Json,
    Names,
    scoped,
)
from bigbird_ckpt.pretrained.huggingface import cross_encoders
from bigbird_ckpt.pretrained.huggingface.export_mark import with_mark
from bigbird_ckpt.pretrained.huggingface.hub_config import read_config
from bigbird_ckpt.pretrained.huggingface.hub_generation import read_generation
from bigbird_ckpt.pretrained.huggingface.hub_tensors import StoredTensors, list_tensors
from bigbird_ckpt.pretrained.huggingface.hub_tokenizers import read_tokenizer
from bigbird_ckpt.pretrained.huggingface.peft_adapters import Adapter
from bigbird_ckpt.pretrained.huggingface.sentence_modules import listed_modules
from bigbird_ckpt.pretrained.huggingface.torch_files import StoredTensor
from bigbird_ckpt.pretrained.weight_source import Shapes, WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary

# The path of the last layer of each head that a task trains.
OUTPUT_LAYERS = {CLASSIFIER: "classifier", TAGGER: "tagger", ANSWERER: "qa_outputs"}

_PROBLEM_TYPES = (SINGLE_LABEL, MULTI_LABEL, REGRESSION)
_BUFFERS = (".position_ids", ".token_type_ids")  # which older files hold beside the weights


def open_hub_model(files: ModelFiles) -> WeightSource:
    """Fetches what is needed, and checks that the config and the tensors belong together."""
    return _HubModel(files).source


def hub_vocabulary(files: ModelFiles) -> bytes | None:
    """Returns a model's tokenizer as `Vocabulary` takes it, without fetching the weights."""
    base, _, config = _base_and_config(files)
    family, stated = family_of(config, str(files)), str(config.get("architectures"))
    head = next((head for head in OUTPUT_LAYERS if head in stated), NO_HEAD)
    if cross_encoders.has_head_of_modules(files, listed_modules(files)):
        head = CLASSIFIER
    return _tokenizer(files, base, family, config, family.to_params(config, str(files)), head)


def _base_and_config(files: ModelFiles) -> tuple[ModelFiles, Adapter | None, dict[str, Any]]:
    """Returns the files with the weights, any adapter of those, and the config of both together."""
    if (adapter := Adapter.find(files)) is None:
        return files, None, read_json(files.get("config.json"))
    config = read_json(files.find("config.json") or adapter.base.get("config.json"))
    if adapter.head and adapter.head not in str(config.get("architectures")):
        config["architectures"] = [adapter.head]
        if not files.find("config.json") or adapter.base is files:
            config |= {"id2label": None, "problem_type": None}  # which were another head's
    return adapter.base, adapter, config


def _tokenizer(
    files: ModelFiles, base: ModelFiles, family: Family, config: Json, params: Json, head: str
) -> bytes | None:
    """An adapter without a tokenizer uses that of its base."""
    serialized = read_tokenizer(files, family, config, params, head)
    if serialized is None and base is not files:
        return read_tokenizer(base, family, config, params, head)
    return serialized


def _pad_id(vocabulary: Vocabulary, params: Json) -> int:
    """Returns the vocabulary's. A RoBERTa also gives the config's no position, wherever it is."""
    stated, pad_id = params.get("pad_id"), vocabulary.special("pad")
    if params.get("positions_skip_padding") and stated != pad_id:
        roles = vocabulary.special_pieces().keys() - {"pad", "mask"}
        if stated in (*map(vocabulary.special, roles), *vocabulary.ordinary_ids()):
            raise ValueError(
                f"The model has pad_token_id={stated}, which texts have too, so that token has no "
                "position in transformers; use another model."
            )
    return pad_id


class _HubModel:
    """The files of one model, matched with the paths of our weights."""

    def __init__(self, files: ModelFiles) -> None:
        self._origin = str(files)
        base, adapter, self._json = _base_and_config(files)
        self._family = family = family_of(self._json, self._origin)
        params = read_config(family, self._json, self._origin)
        self._config, tensors = model_config(params), list_tensors(base)
        tensors = adapter.merged(tensors, family.prefix) if adapter else tensors
        self._tensors, length = StoredTensors(tensors, self._origin), None
        self._has_prefix = any(name.startswith(family.prefix) for name in self._tensors.shapes)
        self._body, self._zeros = self._find_body()
        self._head, self._head_names = self._find_head()
        listed = listed_modules(files)
        self._has_modules = has_modules = cross_encoders.has_head_of_modules(files, listed)
        if has_modules or self._head == CLASSIFIER:
            scorer = cross_encoders.read_cross_encoder(files, self._json, listed, has_modules)
            if has_modules:
                self._take_head(scorer, tensors)
            else:
                params["pooler_act"] = family.pooler_activation(self._config, CLASSIFIER)
            params |= {**self._classifier_params(), **scorer.params}
            length = scorer.length and min(scorer.length, self._config.max_position_embeddings)
        elif self._head == TAGGER:
            labels = self._labels()
            numbered = [f"LABEL_{index}" for index in range(labels["num_labels"])]
            params["tag_names"] = labels["label_names"] or numbered
        elif self._head == ANSWERER:
            params["qa_feed_forward"] = any("qa_classifier/" in x for x in self._head_names)
        refusals = {}
        if family.has_decoder:
            search, unfollowed = read_generation(base, self._json, params)
            params |= search
            if unfollowed:
                refusals["search_rules"] = (
                    f"{files} has {unfollowed}, which our search does not follow. To search "
                    "without it, give --search_rules=huggingface."
                )
        serialized = _tokenizer(files, base, family, self._json, params, self._head)
        if serialized is not None:
            params["pad_id"] = _pad_id(Vocabulary(serialized, f"The tokenizer of {files}"), params)
        elif self._config.pad_id in map(self._json.get, ("cls_token_id", "sep_token_id")):
            refusals["pad_id"] = (
                f"{files} has pad_token_id={self._config.pad_id}, which is also a token of every "
                "text. Copy its tokenizer's files too, or give a pad_id that no text has."
            )
        names, read = list(self._tensors.shapes), self._tensors.read
        source = WeightSource(self._origin, names, read, serialized, params, self._adapted, length)
        self.source = with_mark(dataclasses.replace(source, refusals=refusals), base, self._head)

    def _take_head(
        self, scorer: cross_encoders.CrossEncoder, tensors: dict[str, StoredTensor]
    ) -> None:
        """Takes a head of modules. The config's labels count only if they can be that head's."""
        self._tensors = StoredTensors(tensors | scorer.tensors, self._origin)
        self._head, self._head_names = CLASSIFIER, scorer.names
        [count] = self._tensors.shapes[scorer.names["classifier/bias"]]
        if len(self._json.get("id2label") or ()) != count:
            self._json |= {"id2label": None, "problem_type": None}

    def _disagree(self, problem: str) -> NoReturn:
        raise ValueError(f"{self._origin} {problem}; copy or download it again.")

    def _word_tables(self) -> list[str]:
        """Returns the names under which the file holds what should be one table of words."""
        family = self._family
        names = (family.body_names(self._config)[family.word_table], *family.tied_words)
        spellings = [start + name for name in names for start in (family.prefix, "")]
        return [name for name in spellings if name in self._tensors.shapes]

    def _find_body(self) -> tuple[Names, list[str]]:
        """Returns the tensor of each weight that has one, and the paths of those that are zero."""
        stored, prefix = self._tensors.shapes, self._family.prefix * self._has_prefix
        body = self._family.body_names(self._config)
        absent = self._family.absent_biases(self._json)
        zeros = [path for path in body if path.endswith(absent)]
        wanted = {path: prefix + name for path, name in body.items() if path not in zeros}
        if tables := self._word_tables():
            wanted[self._family.word_table] = tables[0]
        present = {path: name for path, name in wanted.items() if name in stored}
        if lost := [name for path, name in wanted.items() if path not in present]:
            self._disagree(
                f"lacks {len(lost)} of the tensors that its config.json calls for, such as "
                f"{lost[0]}"
            )
        pooler = self._family.pooler_names(self._config, prefix)
        present |= {path: name for path, name in pooler.items() if name in stored}
        roots = tuple({f"{prefix}{name.partition('.')[0]}." for name in body.values()})
        known = {*present.values(), *self._word_tables()}
        inside = [n for n in stored if n.startswith(roots) and not n.endswith(_BUFFERS)]
        if surplus := [name for name in inside if name not in known]:
            self._disagree(
                f"has {len(surplus)} tensors for which its config.json has no place, such as "
                f"{surplus[0]}"
            )
        for path, name in present.items():
            if stated := self._family.stated_shape(self._config, path):
                self._check_shape(name, stated)
        # A generator's file may leave out the bias of the logits, which is never trained.
        has_other_head = any(head in str(self._json.get("architectures")) for head in OUTPUT_LAYERS)
        generator = self._family.head_names(self._config).get(GENERATOR, {})
        zeros += [path for path, n in generator.items() if n not in stored and not has_other_head]
        return present, zeros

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
        if not self._has_modules:  # whose last layer may have any width
            self._check_shape(kernel, (len(named), self._config.hidden_size))
        names = [named.get(str(index)) for index in range(count)]
        is_named = all(isinstance(name, str) for name in names) and names[0] != "LABEL_0"
        return {"num_labels": count, "label_names": names if is_named else None}

    def _classifier_params(self) -> dict[str, Any]:
        labels, stated = self._labels(), self._json.get("problem_type")
        if stated not in (None, *_PROBLEM_TYPES):
            raise ValueError(
                f"{self._origin} has the problem_type {stated!r}; use a model with one of "
                f"{', '.join(_PROBLEM_TYPES)}."
            )
        is_score = labels["num_labels"] == 1 and stated != MULTI_LABEL
        return labels | {"problem_type": REGRESSION if is_score else stated or SINGLE_LABEL}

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

    def _adapted(self, scope: str, shapes: Shapes) -> WeightSource:
        """Returns the source under the paths of a model whose weights have these shapes."""
        names = dict(self._body)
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
        return self._family.loaded(self._config, path, self._tensors.read(name), shape)
