"""Writes a model in Hugging Face's format, or says why `transformers` would not agree with it."""

import dataclasses
import functools
import logging
import re
from pathlib import Path
from typing import Any

import keras

from bigbird_ckpt.config.tasks import REGRESSION, ClassificationSettings
from bigbird_ckpt.files.hub import read_json
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.files.writing import check_replaceable, write_folder, write_json
from bigbird_ckpt.models.architecture import architecture_of
from bigbird_ckpt.models.backbone import Backbone, backbone_of, scope_of
from bigbird_ckpt.models.family import (
    ANSWERER,
    CLASSIFIER,
    GENERATOR,
    MASKED_LM,
    NO_HEAD,
    PRETRAINING,
    TAGGER,
    Family,
    Readers,
    refuse_export,
    scoped,
)
from bigbird_ckpt.pretrained.huggingface import cross_encoders, hub_tokenizers
from bigbird_ckpt.pretrained.huggingface.export_mark import MARK, TASK_OF_HEAD, mark_of
from bigbird_ckpt.pretrained.huggingface.hub_generation import GENERATION_FILE, generation_config
from bigbird_ckpt.pretrained.huggingface.hub_source import OUTPUT_LAYERS
from bigbird_ckpt.pretrained.huggingface.hub_tensors import WEIGHTS_FILE, write_safetensors
from bigbird_ckpt.pretrained.huggingface.sentence_modules import (
    SENTENCE_FILES,
    SentenceModules,
    write_sentence_modules,
)
from bigbird_ckpt.pretrained.huggingface.tokenizer_options import OPTIONS_FILE
from bigbird_ckpt.pretrained.loading import weight_readers
from bigbird_ckpt.recompute.runtime.internals import sublayers
from bigbird_ckpt.text.vocabulary import TOKENIZER_FILE, Vocabulary

_log = logging.getLogger(__name__)
# The files of sentence-transformers that an export may have.
_MODULE_FILE = re.compile(rf"\d+_[A-Za-z]+/(config\.json|{WEIGHTS_FILE})")

# What only some exports have. An earlier export's must not stay beside the new weights.
_OPTIONAL_FILES = (TOKENIZER_FILE, OPTIONS_FILE, GENERATION_FILE)
# What `transformers` would read along with an export, and what we never write.
_FOREIGN_FILES = (
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "spiece.model"),
    *("sentencepiece.bpe.model", "adapter_config.json"),
)
# A layer that is or holds a head names one of these as its `exported_head`. The first decides.
_HEADS = (CLASSIFIER, TAGGER, ANSWERER, PRETRAINING, MASKED_LM)


def check(model: keras.layers.Layer, folder: Path) -> None:
    """Raises `ValueError` unless `save_pretrained` would take these."""
    Export.of(model)
    check_replaceable(folder, MARK)
    for name in _FOREIGN_FILES:
        if (folder / name).exists():
            raise ValueError(
                f"{folder / name} would be read as part of the new model; move it away."
            )


def optional_files(folder: Path) -> list[str]:
    """Returns the files of an earlier export in `folder` that the next one may not have."""
    mark = read_json(folder / MARK) if (folder / MARK).is_file() else {}
    listed = map(str, mark.get("sentence_files", ()))
    return [
        *_OPTIONAL_FILES,
        *(x for x in listed if x in SENTENCE_FILES or _MODULE_FILE.fullmatch(x)),
    ]


def save_pretrained(
    model: keras.layers.Layer, folder: PathLike, vocabulary: Vocabulary | None = None
) -> None:
    """Writes a folder that `transformers` loads with the same results. LoRA is merged in.

    Args:
        model: A `BertModel`, a `TransformerModel`, a task's model with its head, or a model on
            strings. The folder of a `TextEmbedder` is also one for sentence-transformers.
        folder: New, empty or an earlier export.
        vocabulary: To be written as the tokenizer. A model on strings brings its own.

    Raises:
        ValueError: If `transformers` has no class that computes the same, as for a custom head,
            or if the folder holds other files.

    Example:
        `transformers.AutoModel.from_pretrained("longer")` then loads the stretched model::

            model = bigbird_ckpt.from_pretrained("FacebookAI/roberta-base", max_encoder_length=4096)
            vocabulary = bigbird_ckpt.load_vocabulary("FacebookAI/roberta-base")
            bigbird_ckpt.save_pretrained(model, "longer", vocabulary)
    """
    target = local_path(folder, "folder").absolute()
    vocabulary = vocabulary or getattr(model, "vocabulary", None)
    modules = getattr(model, "sentence_modules", None)
    check(model := as_it_predicts(model), target)
    Export.of(model).write(target, vocabulary, modules)


def as_it_predicts(model: keras.layers.Layer) -> keras.layers.Layer:
    """A stretched model on strings predicts with a shorter network until it has been trained."""
    return model._as_it_predicts() if hasattr(model, "_as_it_predicts") else model


@dataclasses.dataclass(frozen=True)
class Export:
    """A model, with the family and the head under which `transformers` computes the same."""

    backbone: Backbone
    family: Family
    head: str
    scope: str
    readers: Readers  # by their paths without the scope
    head_modules: str | None = None  # a head that only sentence-transformers can run

    @classmethod
    def of(cls, model: keras.layers.Layer, merges_lora: bool = True) -> "Export":
        backbone, readers = backbone_of(model), weight_readers(model, merges_lora)
        scope, config = scope_of(model), backbone.exported_config()
        declared = {getattr(layer, "exported_head", None) for layer in (model, *sublayers(model))}
        heads = (head for head in _HEADS if head in declared)
        head = GENERATOR if backbone.has_decoder else next(heads, NO_HEAD)
        options = ClassificationSettings.from_params(backbone.params)
        modules = options.head_modules if head == CLASSIFIER else None
        head = NO_HEAD if modules else head
        families = architecture_of(backbone.params).families
        family = next((x for x in families if x.takes(config, head)), None)
        if family is None:
            hint = ", such as an encoder alone with --norm_type=prenorm" * bool(families)
            refuse_export(f"which has no class for this {config.architecture} model{hint}")
        unscoped = {path.removeprefix(scope): read for path, read in readers.items()}
        export = cls(backbone, family, head, scope, unscoped, modules)
        family.to_config(config, head)
        family.check_export(config, head)
        placed = {scoped(scope, export.model_path(path)) for path, _ in export.names}
        placed |= {weight.path for weight in backbone.pooler_weights()}  # which a head may not read
        if modules:
            placed |= {scope + path for path in cross_encoders.head_paths(modules)}
        if lost := [path for path in readers if path not in placed]:
            refuse_export(
                f"whose {family.class_name}{head} has no place for {lost[0]}. To export the model "
                "without that head, give only its BertModel or TransformerModel"
            )
        return export

    @functools.cached_property
    def names(self) -> list[tuple[str, str]]:
        return self.family.names(self.backbone.config, self.head)

    def write(
        self, target: Path, vocabulary: Vocabulary | None, modules: SentenceModules | None = None
    ) -> None:
        """Writes the folder, which replaces an earlier export only once it is whole."""
        backbone, family, config = self.backbone, self.family, self.config_json(vocabulary)
        width, length = backbone.config.hidden_size, backbone.config.max_encoder_length
        task = "embedding" if modules else TASK_OF_HEAD.get(self.task_head)
        mark = mark_of(task, backbone.params, length, backbone.requested_length)
        with write_folder(target, optional_files(target)) as partial:
            write_safetensors(partial / WEIGHTS_FILE, self.tensors())
            write_json(partial / "config.json", config)
            if modules is not None:
                write_sentence_modules(modules, partial, width, length)
                mark["sentence_files"] = SENTENCE_FILES
            elif self.head_modules:
                head = self.head_modules, self.readers
                mark["sentence_files"] = cross_encoders.write_head(*head, partial, width, length)
            write_json(partial / MARK, mark)
            if family.has_decoder:
                write_json(partial / GENERATION_FILE, generation_config(backbone.params))
            if vocabulary is not None:
                has_types = config.get("type_vocab_size", 0) > 1
                fills_masks = self.head in (MASKED_LM, PRETRAINING)
                hub_tokenizers.write_tokenizer(
                    vocabulary, partial, backbone.params, family.has_decoder, has_types, fills_masks
                )
        if task and not mark["windows"].get("cut_documents"):
            _log.warning(
                "This model reads a document of more than %d tokens in windows, and transformers "
                "does not by itself. To get the same answers there, divide it as `windows` in %s "
                "says; see 'Long documents in transformers' in docs/models.md.",
                *(backbone.requested_length, target / MARK),
            )

    @property
    def task_head(self) -> str:
        """The head that the model has, even if `transformers` is to load only its encoder."""
        return CLASSIFIER if self.head_modules else self.head

    def model_path(self, path: str) -> str:
        """Returns the weight that does the work of `path`."""
        return self.family.model_path(path, self.readers)

    def config_json(self, vocabulary: Vocabulary | None) -> dict[str, Any]:
        # A backbone that was given no problem_type exports none.
        options = ClassificationSettings.from_params({"problem_type": None, **self.backbone.params})
        config = self.family.to_config(self.backbone.exported_config(), self.head)
        if self.task_head in (CLASSIFIER, TAGGER):
            count = self.readers[f"{OUTPUT_LAYERS[self.task_head]}/kernel"]().shape[1]
            labels = options.label_names or [f"LABEL_{index}" for index in range(count)]
            if len(labels) != count:
                raise ValueError(f"label_names has {len(labels)} names for {count} labels.")
            config["id2label"] = dict(enumerate(labels))
            config["label2id"] = {label: index for index, label in enumerate(labels)}
        if self.task_head == CLASSIFIER and options.problem_type:
            config["problem_type"] = options.problem_type
            activation = options.score_activation
            # Unless it is told otherwise, a CrossEncoder gives the sigmoid of a single score.
            if options.problem_type == REGRESSION or activation != "linear":
                config |= cross_encoders.activation_config(activation)
        if vocabulary is not None and not self.family.has_decoder:
            for key, role in (("bos", "start"), ("eos", "end"), ("cls", "cls"), ("sep", "sep")):
                config[f"{key}_token_id"] = vocabulary.special(role)
        return config

    def tensors(self) -> Readers:
        """Returns a function for each of their tensors, by its name."""
        config = self.backbone.config
        readers = self.family.with_stand_ins(self.readers, config, self.head)
        read = functools.partial(self.family.exported, config)
        return {name: functools.partial(read, path, readers) for path, name in self.names}
