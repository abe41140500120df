"""Which settings have an effect where. One that is given and would have none is refused."""

import logging
from collections.abc import Collection, Iterator

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.architecture_table import config_class
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.model import DecoderSettings
from bigbird_ckpt.config.run import LoraSettings, OptimizerSettings
from bigbird_ckpt.config.task_table import task_entry
from bigbird_ckpt.config.tasks import (
    SINGLE_LABEL,
    ClassificationSettings,
    PretrainingSettings,
    SearchSettings,
)
from bigbird_ckpt.optimizers.registry import OPTIMIZERS
from bigbird_ckpt.recompute.policies.policy_options import POLICY_FLAGS

_log = logging.getLogger(__name__)
_OF_FILES = {"label_column", "summary_column"}
_OF_A_RUNS_LENGTH = {"num_train_epochs", "num_train_steps", "early_stopping_patience", "replicas"}
# What a task does around its model that takes ids. Exports record the rest of its settings.
_OF_A_TASKS_LOSS = {
    *("class_weights", "stratify_batches", "label_smoothing", "masked_lm_prob"),
    *("max_predictions_per_seq", "preprocessed_data"),
}
# What an optimizer that is compiled into a model on strings decides by itself.
OF_THE_OPTIMIZER = {
    *("optimizer", "learning_rate", "lr_schedule", "num_warmup_steps", "warmup_ratio"),
    *("max_grad_norm", *OPTIMIZERS["AdamW"].arguments.values()),
}
_OF_THE_POOLER = ("pooling", "pooler_act")
_KEEP_NEWLINES = ("answering", "tagging", "embedding")
# What to do in Python in place of a flag that only the commands have.
REMEDIES = {
    "num_train_epochs": "give epochs to fit",
    "num_train_steps": "give epochs and steps_per_epoch to fit",
    "early_stopping_patience": "give keras.callbacks.EarlyStopping to fit",
    "validation_share": "give validation_split to fit",
    "memory_limit": "give recompute_memory_budget, which bounds the step and not the process",
}


def settings_in_python(params: Params, task: str | None, takes_strings: bool) -> set[str]:
    """Returns the names of the settings that act on a model which `from_pretrained` makes.

    Args:
        params: The settings of the pretrained model.
        task: The model's task, or None for a backbone.
        takes_strings: Whether it is a Keras model on strings, or one that takes ids.
    """
    task = task or ("summarization" if params.get("has_decoder") else None)
    names = config_class(params).declared().keys() - DecoderSettings.declared().keys()
    names |= {*POLICY_FLAGS, *LoraSettings.declared(), "precision", "seed"}
    names |= set() if task in _KEEP_NEWLINES else {"substitute_newline"}
    if task is None:
        return names | {"label_names", "problem_type"}  # for an export with a head of the user's
    entry = task_entry(task)
    names |= entry.settings.declared().keys() - _OF_FILES
    if not takes_strings:
        return names - _OF_A_TASKS_LOSS
    names |= {"eval_batch_size", "micro_batch_size", "jit_compile", "num_frozen_layers"}
    if entry.command is None:  # an embedder, which has no loss and pools by itself
        return names - {*_OF_THE_POOLER}
    return names | OptimizerSettings.declared().keys() - _OF_A_RUNS_LENGTH


def _switched_off(params: Params) -> Iterator[tuple[Collection[str], str]]:
    """Yields settings that another one leaves without effect, with the reason."""
    optimizer = OptimizerSettings.from_params(params).optimizer
    head, search = ClassificationSettings.from_params(params), SearchSettings.from_params(params)
    if entry := OPTIMIZERS.get(optimizer):
        every = {flag for other in OPTIMIZERS.values() for flag in other.arguments.values()}
        yield every - {*entry.arguments.values()}, f"{optimizer} does not use it"
    if head.cut_documents:
        cause = "documents are cut; give --nocut_documents to read them in windows"
        yield ("window_overlap", "window_pooling"), cause
    if head.head_modules:
        yield _OF_THE_POOLER, "the model's head pools by itself"
    if head.problem_type != SINGLE_LABEL:
        yield ("stratify_batches",), "a document does not have exactly one class"
    if "num_labels" in params and head.num_labels > 1:  # a backbone may leave it open
        yield ("score_activation",), "the model does not give one score"
    if "search_rules" in params and search.search_rules == "upstream":
        yield ("early_stopping",), "only --search_rules=huggingface reads it"
    if search.beam_size == 1:
        yield ("alpha", "early_stopping"), "the search is greedy; give a --beam_size above 1"
    if PretrainingSettings.from_params(params).preprocessed_data:
        yield ("masked_lm_prob",), "preprocessed data is masked already"


def check_effects(
    task: str | None, params: Params, given: Collection[str], is_shared: bool = False
) -> None:
    """Refuses the `given` settings that other `params` leave without effect.

    A setting that has its default value asks for nothing. `is_shared` is as in `refuse_setting`,
    and holds too if `given` is a whole dictionary of flags.
    """
    usual = {name: x.default for name, x in flag_table.settings_of(task, params).items()}
    for names, cause in _switched_off(params):
        for name in sorted(set(names) & set(given) & usual.keys()):
            if params[name] != usual[name]:
                refuse_setting(name, cause, is_shared or flag_table.GIVEN in given)


def refuse_setting(name: str, cause: str, is_shared: bool) -> None:
    """Raises `ValueError` for a setting without effect, or warns if its dictionary `is_shared`.

    Google's users share one dictionary of flags among runs, so it may hold some that a run ignores.
    """
    problem = f"--{name} has no effect, because {cause}."
    if not is_shared:
        raise ValueError(f"{problem} Leave it out.")
    _log.warning("%s", problem)
