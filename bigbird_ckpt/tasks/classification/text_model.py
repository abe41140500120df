"""The Keras model that classifies strings."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.tasks import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bigbird_ckpt.pretrained.loading import LoadReport
from bigbird_ckpt.tasks.classification.labels import class_number
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.tasks.rows import Rows
from bigbird_ckpt.tasks.trainable_model import TrainableTextModel
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Batch, Records, Results

_HAS_ACTIVATION = "score_has_activation"  # an entry in Keras' file of weights
_METRICS = {
    SINGLE_LABEL: lambda: keras.metrics.SparseCategoricalAccuracy("accuracy"),
    MULTI_LABEL: keras.metrics.BinaryAccuracy,
    REGRESSION: lambda: keras.metrics.MeanAbsoluteError("mae"),
}


@keras.saving.register_keras_serializable("bigbird_ckpt")
class TextClassifier(TrainableTextModel):
    """Classifies or scores documents. A call and `predict` give probabilities, or the scores.

    For more than two classes give `num_labels` or `label_names`. Labels are those names, or
    numbers. With any `text_pair_column`, each document is a pair of strings. `predict` gives an
    array with a row for each document and a column for each of `label_names`; `answers` gives the
    probabilities by name.

    A document that is longer than `max_encoder_length` is read in overlapping windows, and the mean
    of their logits is the document's. A model that gives a pair one score goes by its best window.
    `window_pooling` chooses otherwise, and `cut_documents=True` reads only the start.

    Args:
        params: The settings by their flags' names. This makes a model with random weights; to start
            from a trained one, call `from_pretrained`.
        vocabulary: What `load_vocabulary` returns.
        **kwargs: The arguments of a Keras model, such as `name`.

    Raises:
        ValueError: If a setting is out of range, or the settings do not go together.

    Example:
        This fine-tunes MiniLM on reviews, two of them at a time in each batch of 8::

            model = TextClassifier.from_pretrained(
                "sentence-transformers/all-MiniLM-L6-v2", micro_batch_size=2
            )
            model.fit(reviews, labels, batch_size=8, epochs=2)
            probabilities = model.predict(["A film to see twice."])
    """

    task_name, target_name = "classifier", "label"
    task: ClassifierTask
    has_outputs = True

    def __init__(self, params: Params, vocabulary: Vocabulary, **kwargs: Any) -> None:
        super().__init__(params, vocabulary, **kwargs)
        self.input_names = tuple(self._asked_names)
        self._new_head: bytes | None = None  # the last layer's values, if loading left them random
        self._has_others_names = False  # whether its classes' names are the starting model's

    @property
    def label_names(self) -> list[str | int]:
        """The classes, in the order of the probabilities: names, or else numbers from 0."""
        return list(self.task.problem.names)

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Sets the optimizer, the loss and the metrics, as in Keras. Calling it is optional.

        Args:
            optimizer: A Keras optimizer or its name. With none, each `fit` makes one.
            loss: A Keras loss of the labels and the probabilities, or the scores, of whole
                documents. With none it is the cross-entropy, or for regression the squared error.
            **kwargs: Keras' own. `metrics` is by default the accuracy, or for regression the mean
                absolute error.

        Raises:
            ValueError: If Keras knows no optimizer, loss or metric of a name that is given.

        Example:
            This trains a regression that outliers disturb less::

                model.compile(keras.optimizers.AdamW(2e-5), keras.losses.Huber())
        """
        kwargs.setdefault("metrics", [_METRICS[self.task.options.problem_type]()])
        super().compile(optimizer, loss, **kwargs)

    def rerank(
        self, query: str, documents: Any, top_k: int | None = None, verbose: Any = "auto"
    ) -> list[Results]:
        """Orders documents by how well they answer a query, the best first.

        The model must give a pair of texts one score, as a cross-encoder does. A long document is
        read in windows that each repeat the query, and gets the score of its best window.

        Args:
            query: The text that is searched for.
            documents: Strings, in any form that `predict` takes.
            top_k: The most results to return. By default there is one for each document.
            verbose: 0 hides the progress bar.

        Returns:
            Dictionaries with a document's `index` in `documents` and its `score`, which is the
            model's own output, after any activation that its files name for sentence-transformers.
            Documents with equal scores keep their order.

        Raises:
            TypeError: If `query` is no string, or `documents` is one string.
            ValueError: If the model has several classes, its head is untrained, a text is empty,
                or `top_k` is below 1.

        Example:
            This finds the paper that answers a question, wherever in it the answer stands::

                model = TextClassifier.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
                [best] = model.rerank("How long do bees live?", papers, top_k=1)
                print(papers[best["index"]], best["score"])
        """
        if (count := self.task.problem.labels.count) != 1:
            raise ValueError(
                f"Reranking needs a model with one score, but this one has {count} classes. Load a "
                "cross-encoder, or train with problem_type='regression' and a text_pair_column."
            )
        if not isinstance(query, str):
            raise TypeError(f"query is a {type(query).__name__}; give one string.")
        if not query.strip():
            raise ValueError("query is empty; give the text to search for.")
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k is {top_k}; give at least 1, or None for all documents.")
        if isinstance(documents, list | tuple) and not documents:  # a search may find none
            return []
        if self._has_untrained_head():
            raise ValueError(
                "The model's head is new, so its scores would be random. Load a cross-encoder, or "
                "first train this model with fit."
            )
        # An activation can round two scores to the same, so it comes after the sorting.
        task = self.task.of_pairs().updated(score_activation="linear")
        pairs = [(query, record.text("text")) for record in Rows.of(documents, None, ["text"])]
        answers = self._answered(task, Rows(pairs, ["text", "text_pair"]), verbose)
        scores = [float(row[0]) for row in self._collected(answers)]
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        if self.task.options.problem_type == REGRESSION:
            scores = self.task.outputs(tf.constant(scores, tf.float64)).numpy().tolist()
        return [{"index": index, "score": scores[index]} for index in order[:top_k]]

    def _learn_labels(self, train: Records, others: list[Records]) -> None:
        labels = self.task.problem.labels
        if self.task.options.class_weights and self.loss is not None:
            raise ValueError("class_weights has no effect on a compiled loss; leave one out.")
        # The order of a starting model's names may not be that of the user's numbers.
        are_numbers = (class_number(record.value("label")) is not None for record in train)
        keeps_names = labels.names and not (self._has_others_names and all(are_numbers))
        given = ["num_labels", "label_names"] if keeps_names else ["num_labels"]
        fixed = self.task.settings.replace(num_labels=labels.count).with_given(given)
        decided = self.task.with_settings(fixed).settings_from_data(train, others)
        self._update_settings(**decided)
        self._has_others_names = False

    def _note_loading(self, report: LoadReport, flags: Params) -> None:
        self._has_others_names = "label_names" not in flags
        kernel = self.network.head.kernel
        self._new_head = kernel.numpy().tobytes() if kernel.path in report.new else None

    def save_own_variables(self, store: Any) -> None:
        """Notes beside the weights if their score gets an activation. Keras calls this."""
        super().save_own_variables(store)
        if self.task.options.score_activation != "linear":
            store[_HAS_ACTIVATION] = np.array(True)

    def load_own_variables(self, store: Any) -> None:
        """Counts weights without that note as trained without an activation. Keras calls this."""
        names = list(store.keys())
        super().load_own_variables({x: store[x] for x in names if x != _HAS_ACTIVATION})
        if _HAS_ACTIVATION not in names:
            self._update_settings(score_activation="linear")

    def _has_untrained_head(self) -> bool:
        return self._new_head == self.network.head.kernel.numpy().tobytes()

    def _loss_and_outputs(self, batch: Batch, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        task = self._at_trained_length(self.task)
        loss, outputs = task.loss_and_outputs(self._answering_network(), batch, training)
        return loss, self._shown({self.task.problem.output: outputs})

    def _labels(self, batch: Batch) -> tf.Tensor:
        return self.task.problem.labels_of(batch[1])

    def _shown(self, served: dict[str, tf.Tensor]) -> tf.Tensor:
        return served["value"] if "value" in served else tf.exp(served["log_probs"])

    def _collected(self, answers: list[Results]) -> np.ndarray:
        return np.array([x.get("probabilities") or [x["value"]] for x in answers], np.float32)
