"""What the Keras models on strings have in common."""

import base64
import contextlib
import dataclasses
import functools
import io
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.migration import migrated
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.files.writing import replacing
from bigbird_ckpt.layers.frozen import frozen_config, restore_frozen
from bigbird_ckpt.models.backbone import backbone_of
from bigbird_ckpt.pretrained.hub_export import save_pretrained
from bigbird_ckpt.recompute.layers.steps import outside_the_step
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.tasks.rows import Rows
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.prediction import Predictor
from bigbird_ckpt.training.storage.export import write_saved_model
from bigbird_ckpt.training.task import Records, Results, Task

FORMAT_VERSION = 1
_UNLEARNED_LENGTH = "unlearned_length"  # an entry in Keras' file of weights

_Task = TypeVar("_Task", bound=Task)
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Shorter:
    """Holds a stretched network's copy at its former length, where Keras does not track it."""

    network: keras.layers.Layer | None = None


class TextModel(keras.Model):
    """A task's model with its vocabulary, which answers strings and can be saved and exported.

    Attributes:
        task: The task, with its settings.
        network: The layer that takes ids.
        vocabulary: What turns a string into ids.
    """

    task_name: ClassVar[str]

    def __init__(self, task: Task, vocabulary: Vocabulary, **kwargs: Any) -> None:
        if (dtype := kwargs.pop("dtype", None)) is not None:
            task = task.updated(precision=keras.dtype_policies.get(dtype).name)
        super().__init__(**kwargs)
        self.vocabulary, self.task = vocabulary, task
        self.network = task.build_model(seeds=False)
        trained = set(map(id, task.trained_weights(self.network)))
        for weight in self.network.weights:
            weight.trainable = id(weight) in trained
        self._predictors: dict[tuple[str, ...], Predictor] = {}  # by the model's inputs
        self._as_trained: dict[str, Any] = {}  # settings that undo a length which it never learned
        self._shorter = _Shorter()
        self.built = True

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_listed = isinstance(inputs, list | np.ndarray)
        return super().__call__(tf.constant(inputs) if is_listed else inputs, *args, **kwargs)

    def _update_settings(self, **changes: Any) -> None:
        self.task, self._predictors = self.task.updated(**changes), {}
        backbone_of(self.network).params.update(changes)  # from which exports take them

    def _note_training(self) -> None:
        """From now on, the model predicts at its own length."""
        if self._as_trained:
            self._as_trained, self._predictors, self._shorter = {}, {}, _Shorter()
            self.test_function = None

    def _at_trained_length(self, task: _Task) -> _Task:
        return task.updated(**self._as_trained) if self._as_trained else task

    def _answering_network(self) -> keras.layers.Layer:
        """Keras saves and loads any layer that a property returns, so this is a method."""
        return self._shorter.network or self.network

    def _shorten_if_untrained(self) -> None:
        """Gives `_answering_network` the current weights, at the length of their training."""
        if not self._as_trained:
            return
        if self._shorter.network is None:
            task = self._at_trained_length(self.task)
            _log.warning(
                "Until the model is trained at its new length, it predicts from %d tokens at a "
                "time.",
                task.settings.data.max_encoder_length,
            )
            with outside_the_step(self), self.distribute_strategy.scope():
                self._shorter.network = task.build_model(seeds=False)
        for short, long in zip(self._shorter.network.weights, self.network.weights, strict=True):
            short.assign(long.value[tuple(map(slice, short.shape))])
            short.trainable = long.trainable

    def _as_it_predicts(self) -> keras.layers.Layer:
        """Returns the model, or its network at the former length while the new one is unlearned."""
        self._shorten_if_untrained()
        return self._shorter.network or self

    def _answer_call(
        self, answer: Callable[[Any, keras.layers.Layer], Any], training: bool | None
    ) -> Any:
        """Returns `answer(task, network)`, at an unlearned length only if the call can train it."""
        if self.trainable and (training or internals.is_recording()):
            self._note_training()
        if not self._as_trained or internals.in_symbolic_call():
            return answer(self.task, self.network)
        if replica := tf.distribute.get_replica_context():
            replica.merge_call(lambda _: self._shorten_if_untrained())
        else:
            self._shorten_if_untrained()
        task, shorter = self._at_trained_length(self.task), self._shorter
        at_former_length = functools.partial(answer, task, self._answering_network())
        without_gradient = _untrainable if self.trainable else tf.stop_gradient
        # A call that is traced now may still run after the model has been trained. The check is
        # stateless, so that it can be recomputed; its argument keeps it from becoming a constant.
        entry = tf.reshape(min(self.weights, key=lambda weight: np.prod(weight.shape)), [-1])[0]
        return tf.cond(
            tf.numpy_function(lambda _: self._shorter is shorter, [entry], tf.bool, stateful=False),
            lambda: tf.nest.map_structure(without_gradient, at_former_length()),
            lambda: answer(self.task, self.network),
        )

    def save_own_variables(self, store: Any) -> None:
        """Notes beside the weights if they have yet to learn their length. Keras calls this."""
        super().save_own_variables(store)
        if self._as_trained:
            store[_UNLEARNED_LENGTH] = np.array(True)

    def load_own_variables(self, store: Any) -> None:
        """Counts weights without that note as trained at this model's length. Keras calls this."""
        names = list(store.keys())
        super().load_own_variables({x: store[x] for x in names if x != _UNLEARNED_LENGTH})
        if _UNLEARNED_LENGTH not in names:
            self._note_training()

    def _collected(self, answers: list[Results]) -> Any:
        """Returns what `predict` gives for the answers."""
        return answers

    def _predicting(self) -> Task:
        if not self.task.answers_documents:
            raise TypeError(f"{type(self).__name__} answers no document; fine-tune it for a task.")
        return self.task

    @property
    def _asked_names(self) -> Sequence[str]:
        return list(self._predicting().input_columns())

    def _answered(self, task: Task, records: Records, verbose: Any) -> list[Results]:
        """Answers with a variant of the model's task, at a length that the model was trained at."""
        task = self._at_trained_length(task)
        self._shorten_if_untrained()
        if task.serving_inputs not in self._predictors:
            network = self._answering_network()
            self._predictors[task.serving_inputs] = Predictor(task, network, self.vocabulary)
        predictor = self._predictors[task.serving_inputs]
        pairs = predictor.answers(records, task)  # whose warnings are shown at any verbosity
        with _quiet_unless(verbose):
            return [answer for _, answer in pairs]

    def answers(self, x: Any, verbose: Any = "auto") -> list[Results]:
        """Returns for each document the dictionary that `bigbird-ckpt predict` writes.

        Args:
            x: The documents, in any form that `predict` takes.
            verbose: 0 hides the progress bar.

        Raises:
            TypeError, ValueError: As `predict` does.

        Example:
            A classifier's answer has the label, and each label's probability::

                [answer] = model.answers(["A film to see twice."])
                print(answer["label"], answer["probability_of"])
        """
        return self._answered(self._predicting(), Rows.of(x, None, self._asked_names), verbose)

    def predict(
        self, x: Any, batch_size: int | None = None, verbose: Any = "auto", callbacks: Any = None
    ) -> Any:
        """Answers documents, in batches of like length. The model's class says with what.

        A document that is longer than `max_encoder_length` is read in overlapping windows. Only a
        `Summarizer`, and a model with `cut_documents`, cut it instead, with a warning. A model
        that `from_pretrained` made longer reads at its former length until it has been trained.

        Args:
            x: The documents, as a list, an array, a tensor, pandas data, a dictionary of columns or
                a `tf.data.Dataset`. Each is a string, or a tuple if the model reads two texts.
            batch_size: The most windows to compute at a time. It becomes the `eval_batch_size`.
            verbose: 0 hides the progress bar.
            callbacks: Keras callbacks, which are told of the start and the end.

        Raises:
            TypeError: If `x` is one string or a set, or the model is a `MaskedLanguageModel`.
            ValueError: For a document that is empty or no string, which the message names.

        Example:
            There is one result for each document, in order::

                results = model.predict(["A short note.", long_report], verbose=0)
        """
        if batch_size and batch_size != self.task.settings.run.eval_batch_size:
            self._update_settings(eval_batch_size=batch_size)
        listeners = keras.callbacks.CallbackList(callbacks, model=self)
        listeners.on_predict_begin()
        results = self._collected(self.answers(x, verbose))
        listeners.on_predict_end()
        return results

    def save(self, filepath: PathLike, overwrite: bool = True, **kwargs: Any) -> None:
        """Writes a `.keras` file, which replaces an earlier one only once it is whole.

        Args:
            filepath: The file to write.
            overwrite, **kwargs: As in Keras.

        Raises:
            OSError: If the file cannot be written. An earlier one is then as it was.
            ValueError: If its name does not end in `.keras`.

        Example:
            `keras.saving.load_model` and `from_pretrained` both open the file::

                model.save("reviews.keras")
        """
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError("Keras' older .h5 format cannot hold this model; write a .keras file.")
        _save_whole(functools.partial(super().save, **kwargs), filepath, overwrite)

    def save_weights(self, filepath: PathLike, overwrite: bool = True, **kwargs: Any) -> None:
        """Writes a `.weights.h5` file, which replaces an earlier one only once it is whole.

        Args:
            filepath: The file to write.
            overwrite, **kwargs: As in Keras.

        Raises:
            OSError: If the file cannot be written. An earlier one is then as it was.

        Example:
            A model with the same settings reads the file with `load_weights`::

                model.save_weights("reviews.weights.h5")
        """
        _save_whole(functools.partial(super().save_weights, **kwargs), filepath, overwrite)

    def save_pretrained(self, folder: PathLike) -> None:
        """Writes the model and its tokenizer in Hugging Face's format, with any LoRA merged in.

        Args:
            folder: New, empty or an earlier export, which is replaced.

        Raises:
            ValueError: If `transformers` has no class that computes the same, or if the folder
                holds other files.

        Example:
            Both `transformers` and `from_pretrained` load the folder::

                model.save_pretrained("reviews")
        """
        save_pretrained(self, Path(folder))

    def export(
        self, filepath: PathLike, format: str = "tf_saved_model", verbose: Any = None
    ) -> None:
        """Writes the SavedModel of `--do_export`, which runs wherever TensorFlow does.

        It takes ids, and the vocabulary is in its folder `assets.extra`. The signature
        `serving_default` reads one window. For a classifier or an embedder, `documents` or
        `document_pairs` reads documents of any length, and answers as `predict` does.

        Args:
            filepath: The folder to write: new, empty or an earlier export, which is replaced.
            format: Only "tf_saved_model".
            verbose: Accepted as in Keras; it has no effect.

        Raises:
            ValueError: For another `format`, or a folder that holds anything but an earlier export.

        Example:
            Serving needs TensorFlow, but not this package::

                model.export("served")
                serve = tf.saved_model.load("served").signatures["serving_default"]
        """
        folder, task = _export_folder(filepath, format), self._at_trained_length(self.task)
        self._shorten_if_untrained()
        write_saved_model(task, self._answering_network(), self.vocabulary, folder)

    def get_config(self) -> dict[str, Any]:
        """Returns what `model.save` stores besides the weights: the settings and the vocabulary."""
        return {
            "name": self.name,
            "params": dict(self.task.settings.params),
            "vocabulary": base64.b64encode(self.vocabulary.serialized).decode(),
            "version": FORMAT_VERSION,
            "as_trained": dict(self._as_trained),
            **frozen_config(self),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Makes the model that `get_config` described. `keras.saving.load_model` calls this.

        Raises:
            ValueError: If a later release wrote the config.
        """
        if config["version"] != FORMAT_VERSION:
            raise ValueError(f"This model has format {config['version']!r}; upgrade bigbird-ckpt.")
        arguments: dict[str, Any] = {
            "params": migrated(config["params"], cls.task_name),
            "vocabulary": Vocabulary(base64.b64decode(config["vocabulary"])),
        }
        model = cls(**arguments, **cls._stored_arguments(config), name=config["name"])
        restore_frozen(model, config)
        model._as_trained = dict(config.get("as_trained", {}))
        return model

    @classmethod
    def _stored_arguments(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the constructor's arguments besides the settings and the vocabulary."""
        return {}


def _save_whole(save: Callable[..., None], filepath: PathLike, overwrite: bool) -> None:
    """Keras writes straight into the file, so a failure would destroy the earlier one."""
    if "://" in str(filepath) or (not overwrite and Path(filepath).exists()):
        save(filepath, overwrite=overwrite)  # which uploads, or asks the user
        return
    with replacing(Path(filepath)) as partial:
        try:
            save(partial)
        except ValueError as error:
            raise ValueError(str(error).replace(str(partial), str(filepath))) from error


def _untrainable(output: tf.Tensor) -> tf.Tensor:
    """A gradient would reach only the shorter copy of the weights, and so train nothing."""
    remedy = "The model still reads at its former length; to train it, call it with training=True."
    return tf.raw_ops.PreventGradient(input=output, message=remedy)


def _export_folder(filepath: PathLike, export_format: str) -> Path:
    """Checks the arguments of Keras' `export`, and returns the folder to write."""
    if export_format != "tf_saved_model":
        raise ValueError(
            f"A model on strings cannot be exported as {export_format!r}; use tf_saved_model, or "
            "save_pretrained."
        )
    return local_path(filepath, "filepath").absolute()


def _quiet_unless(verbose: object) -> contextlib.AbstractContextManager[object]:
    """Hides the progress bar if Keras' `verbose` is 0."""
    return contextlib.nullcontext() if verbose else contextlib.redirect_stderr(io.StringIO())
