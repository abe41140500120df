"""The settings that only one task has."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from bigbird_ckpt.config.fields import Inherit, Resume, SettingGroup, setting
from bigbird_ckpt.config.model import OF_THE_MODEL, RULES, DecoderSettings

SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"
REGRESSION = "regression"
USUAL_OVERLAP, OVERLAP_DIVISOR = 128, 4  # the tokens that windows share, and their largest part


def overlap_of(size: int, given: int | None) -> int:
    """Returns the tokens that windows share if each has room for `size` of the document."""
    return min(USUAL_OVERLAP, size // OVERLAP_DIVISOR) if given is None else given


# fmt: off
class WindowSettings(SettingGroup):
    """How a document that is longer than the model is read in windows."""

    window_overlap: int | None = setting(
        None, "Tokens that a long document's windows share. Unset, 128, or a quarter of a smaller "
        "window.", Resume.TRAINING, Inherit.SAME_TASK, low=0)

    def window_rules(self, length: int) -> dict[str, Any]:
        """Returns what an export says about the reading of long documents.

        `length` is that of a window, of which two tokens are special. The overlap is that of one
        text; beside a prompt or a second text, the default is at most a quarter of the room left.
        """
        overlap = overlap_of(length - 2, self.window_overlap)
        rules = {"window_length": length, "window_overlap": overlap}
        return rules | {"overlap_is_default": self.window_overlap is None}


class CuttingSettings(WindowSettings):
    """Whether a long document is read in windows at all."""

    cut_documents: bool = setting(
        False, "Read only the start of a long document, in place of all its windows.", Resume.KEPT,
        Inherit.SAME_TASK)

    def window_rules(self, length: int) -> dict[str, Any]:
        return super().window_rules(length) | {"cut_documents": self.cut_documents}


class PoolingSettings(CuttingSettings):
    """How a classifier gives one answer for a document that is longer than the model."""

    window_pooling: str | None = setting(
        None, "How the windows' logits become the document's. Unset, max for a model that gives a "
        "pair of texts one score, and otherwise mean.", Resume.KEPT, Inherit.SAME_TASK,
        choices=("mean", "max"))


class ClassificationSettings(PoolingSettings):
    """What a label is, and where it stands."""

    num_labels: int = setting(
        2, "Number of classes. With named labels, as many as there are.", **OF_THE_MODEL, low=1)
    label_column: str = setting(
        "label", "The column or field that holds each label.", Resume.TRAINING)
    label_names: list[str] | None = setting(
        None, "The classes in order, with commas. Unset, the data's.", **OF_THE_MODEL)
    problem_type: str = setting(
        SINGLE_LABEL, "One class, any number of classes, or a number.", **OF_THE_MODEL,
        choices=(SINGLE_LABEL, MULTI_LABEL, REGRESSION))
    text_pair_column: str | None = setting(
        None, "The column or field of a second text to read with the first.", Resume.KEPT)
    class_weights: list[str] | str | None = setting(
        None, "balanced, or each class's weight in the loss, with commas.", Resume.TRAINING)
    stratify_batches: bool = setting(
        False, "Give each batch its share of every class. On in short runs on long documents.",
        Resume.TRAINING)
    scale_new_head: bool = setting(
        True, "Scale a new head so that it passes on all of the signal.", Resume.FREE)
    head_modules: str | None = setting(
        None, "A cross-encoder's modules after its encoder, as JSON, in place of the pooler.",
        **OF_THE_MODEL, is_flag=False)
    score_activation: str = setting(
        "linear", "What a cross-encoder applies to its score. Training sets it to linear.",
        **OF_THE_MODEL, is_flag=False)
    weight_of_each_class: Sequence[float] = setting(
        (), "The numbers that class_weights came to.", Resume.FREE, is_flag=False)
    labels_are_multi_hot: bool | None = setting(
        None, "Whether the training data has a 0 or 1 for each class.", Resume.FREE, is_flag=False)

    @property
    def chosen_pooling(self) -> str:
        """What `window_pooling` comes to. A reranker goes by its best window."""
        has_one_score = self.problem_type == REGRESSION or self.num_labels == 1
        return self.window_pooling or ("max" if self.text_pair_column and has_one_score else "mean")

    def window_rules(self, length: int) -> dict[str, Any]:
        return super().window_rules(length) | {
            "window_pooling": self.chosen_pooling,
            "pair_pooling": dataclasses.replace(self, text_pair_column="any").chosen_pooling,
            "reads_pairs": bool(self.text_pair_column),
        }


class SearchSettings(SettingGroup):
    """How a summary is searched for."""

    beam_size: int = setting(
        5, "Sequences that the search keeps. 1 is greedy search.", Resume.FREE, Inherit.SAME_TASK,
        low=1)
    alpha: float = setting(
        0.8, "Length penalty of beam search; more favours longer summaries.", Resume.FREE,
        Inherit.SAME_TASK)
    search_rules: str = setting(
        "upstream", "Whose beam search to follow.", Resume.FREE, Inherit.SAME_TASK, choices=RULES)
    early_stopping: str = setting(
        "false", "When beam search under huggingface rules stops, as there.", Resume.FREE,
        Inherit.SAME_TASK, choices=("false", "true", "never"))
    min_decoder_length: int = setting(
        0, "Fewest ids in a summary that is written, with its end.", Resume.FREE, Inherit.SAME_TASK,
        low=0)
    no_repeat_ngram_size: int = setting(
        0, "Write no run of this many ids twice. 0 allows any.", Resume.FREE, Inherit.SAME_TASK,
        low=0)
    repetition_penalty: float = setting(
        1.0, "Above 1, ids that were written become less likely.", Resume.FREE, Inherit.SAME_TASK,
        low=0)
    forced_first_id: int | None = setting(
        None, "The id with which every summary begins.", Resume.FREE, Inherit.SAME_TASK, low=0)
    forced_last_id: int | None = setting(
        None, "The id that closes a summary of full length.", Resume.FREE, Inherit.SAME_TASK, low=0)


class SummarizationSettings(SearchSettings, DecoderSettings):
    """The decoder, its search, and how summaries are read and scored."""

    summary_column: str = setting(
        "summary", "The column or field that holds each summary.", Resume.TRAINING)
    text_rules: str = setting(
        "upstream",
        "huggingface reads texts as they are, and adds the tokenizer's special ids around them.",
        **OF_THE_MODEL, choices=RULES)
    label_smoothing: float = setting(
        0.1, "Weight moved from the right id to the rest.", Resume.TRAINING, low=0, high=1)


class PretrainingSettings(SettingGroup):
    """What is masked and predicted."""

    masked_lm_prob: float = setting(
        0.15, "Share of the tokens to predict.", Resume.TRAINING, low=0, high=1)
    max_predictions_per_seq: int = setting(
        75, "Most tokens to predict in one example. Unset, it grows with the length.",
        Resume.TRAINING, low=1, is_fitted=True)
    preprocessed_data: bool = setting(
        False, "Read examples that are already tokenized and masked.", Resume.TRAINING)
    use_nsp: bool = setting(
        False, "Also predict whether the second segment follows the first.", Resume.FIXED)


class AnswerSearchSettings(WindowSettings):
    """Which spans may be an answer."""

    max_answer_length: int = setting(
        30, "Most tokens in an answer.", Resume.TRAINING, Inherit.SAME_TASK, low=1)
    allow_no_answer: bool = setting(
        False, "Let the model find none. Training on such questions sets it.", Resume.TRAINING,
        Inherit.ALWAYS)


class AnsweringSettings(AnswerSearchSettings):
    """The search for an answer, and the head."""

    qa_feed_forward: bool = setting(
        False, "Give the head one more feed-forward, as BigBird's has.", **OF_THE_MODEL)
    first_answer_only: bool = setting(
        False, "Train only on a question's first answer, as runs without a list of documents did.",
        is_flag=False)


class TaggingSettings(WindowSettings):
    """The tags that a word can get."""

    tag_names: list[str] | None = setting(
        None, "The tags in order, with commas. Unset, the data's.", **OF_THE_MODEL)
