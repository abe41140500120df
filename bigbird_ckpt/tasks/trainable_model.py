"""The Keras models on strings that have a task's loss. Their `fit` takes the commands' step."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.split_records import SPLITS, as_json, read_splits
from bigbird_ckpt.data.batches import evaluation_batches, training_batches
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.data.holdout import Ledger
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.models.backbone import backbone_of
from bigbird_ckpt.optimizers.registry import make_optimizer
from bigbird_ckpt.optimizers.schedules import get_schedule
from bigbird_ckpt.pretrained.loading import LoadReport
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.recompute.layers.layer_classes import plain_class
from bigbird_ckpt.recompute.runtime.internals import unconverted
from bigbird_ckpt.tasks.chosen_flags import chosen_flags
from bigbird_ckpt.tasks.loading import as_trained, log_loading, pretrained_params
from bigbird_ckpt.tasks.rows import NO_WEIGHTS, Rows
from bigbird_ckpt.tasks.text_model import TextModel
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import flag_checks, inheritance, resolution, splitting
from bigbird_ckpt.training.partition import run_of
from bigbird_ckpt.training.prediction import report_cuts
from bigbird_ckpt.training.setting_effects import OF_THE_OPTIMIZER, check_effects
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.stepping.passes import cuts_padding, needed_length
from bigbird_ckpt.training.stepping.steps import TrainStep
from bigbird_ckpt.training.storage.checkpoints import read_ledger
from bigbird_ckpt.training.task import Batch, Records, Task, task_class

_log = logging.getLogger(__name__)
_FIELDS = "fields"  # the key under which `call` gets a tokenized batch


class TrainableTextModel(TextModel):
    """A model whose `fit` and `evaluate` take strings and their targets.

    It needs no `compile`: each `fit` then has a new optimizer with the fine-tuning defaults, whose
    schedule spans that call. Compile it to use an optimizer, and metrics, of your own.

    If a subclass overrides `train_step`, `compute_loss` or `call`, `fit` calls `train_step` as any
    Keras model does, with one whole batch for each update.
    """

    input_names: tuple[str, ...] = ("text",)
    target_name: ClassVar[str] = ""
    has_outputs: ClassVar[bool] = False  # for Keras' own losses and metrics
    optimizer: keras.optimizers.Optimizer | None
    train_function: Any

    def __init__(self, params: Params, vocabulary: Vocabulary, **kwargs: Any) -> None:
        """Makes a model with random weights. `params` are flags, over the task's defaults."""
        params = flag_table.completed(self.task_name, params)
        settings = Settings.from_params(params, self.task_name)
        rows = max(settings.data.vocab_size, len(vocabulary))
        task = task_class(self.task_name)(resolution.with_vocabulary(settings, vocabulary, rows))
        super().__init__(task, vocabulary, **kwargs)
        self._step_task: Task | None = None  # with the settings of `train_function`
        self._ledger: Ledger | None = None  # of the documents that it is known to have been given
        self._tests_windows = False  # whether `test_function` was made for them
        self.autocast = False  # the only floats that a call gets are pooled outputs
        self.compile()

    @classmethod
    def from_pretrained(cls, name_or_folder: PathLike, **flags: Any) -> Self:
        """Starts from a Hugging Face model or one of our runs, with its head if that fits.

        Args:
            name_or_folder: As in `bigbird_ckpt.from_pretrained`.
            **flags: Any flags of the model, of memory and of optimization, such as
                `max_encoder_length`, `micro_batch_size`, `lora_rank` and `learning_rate`. They
                overrule those that are set on `FLAGS`.

        Raises:
            ValueError: If the model cannot be had, has no tokenizer, or conflicts with `flags`, or
                if a flag would have no effect on it.

        Example:
            This prepares RoBERTa for training with adapters::

                model = TextClassifier.from_pretrained("FacebookAI/roberta-base", lora_rank=8)
        """
        source = open_source(name_or_folder)
        if source.vocabulary is None:
            raise ValueError(f"{source.path} holds no vocabulary; copy its tokenizer's files too.")
        flags = chosen_flags(source, cls.task_name, flags, takes_strings=True)
        params = pretrained_params(source, cls.task_name, flags)
        settings = Settings.from_params(params, cls.task_name).replace(num_train_epochs=1)
        params = dict(inheritance.for_fine_tuning(settings, source).params)
        check_effects(cls.task_name, params, flags)
        model = cls(params, Vocabulary(source.vocabulary))
        flag_checks.check_updates(model.task.settings)
        report = model.task.load(model.network, source)
        log_loading(source, report)
        model._note_loading(report, flags)
        if run := run_of(model.task, source):
            model._ledger = read_ledger(run)
        model._as_trained = as_trained(source, cls.task_name, flags)
        return model

    def save_own_variables(self, store: Any) -> None:
        """Notes beside the weights how their trainings held documents out. Keras calls this."""
        super().save_own_variables(store)
        if splits := self.task.settings.run.splits:
            store[SPLITS] = np.frombuffer(splits.encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        """Takes that note over with the weights. Keras calls this."""
        names = list(store.keys())
        super().load_own_variables({x: store[x] for x in names if x != SPLITS})
        if SPLITS not in names:
            return
        splits = np.asarray(store[SPLITS]).tobytes().decode()
        if splits != self.task.settings.run.splits:
            self._update_settings(splits=splits)
            self._ledger = None

    def _note_loading(self, report: LoadReport, flags: Params) -> None:
        """Is told which weights `from_pretrained` left new, and which flags it was given."""

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Sets the optimizer, the loss and the metrics, as in Keras. Calling it is optional.

        Args:
            optimizer: A Keras optimizer or its name. With none, each `fit` makes one from the
                model's settings. Under `mixed_float16` it gets a loss scale.
            loss: A Keras loss of the labels and a classifier's outputs. With none it is the task's.
            **kwargs: Keras' own, such as `metrics` and `jit_compile`.

        Raises:
            ValueError: If Keras knows no optimizer, loss or metric of a name that is given.

        Example:
            This trains at a constant rate, and keeps the optimizer's state between calls of `fit`::

                model.compile(keras.optimizers.AdamW(2e-5))
        """
        is_compared = loss is not None or kwargs.get("metrics") or kwargs.get("weighted_metrics")
        self._ignores_compiled = bool(is_compared and not self.has_outputs)
        if loss is None and kwargs.get("loss_weights") is not None:
            raise ValueError("loss_weights has no effect without a loss of your own; give both.")
        if kwargs.setdefault("jit_compile", "auto") == "auto":
            kwargs["jit_compile"] = self.task.settings.compiles_whole_step
        if optimizer is not None:
            optimizer = self._scaled(keras.optimizers.get(optimizer))
        super().compile(optimizer=optimizer, loss=loss, **kwargs)

    def _scaled(self, optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
        is_half = self.task.settings.memory.precision == "mixed_float16"
        if is_half and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return keras.optimizers.LossScaleOptimizer(optimizer)
        return optimizer

    @unconverted
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        """Answers a vector of strings with tensors. `predict` is faster on more than a few.

        The call works in a `tf.function`, but not under XLA, which cannot run the tokenizer.

        Args:
            inputs: Strings, (documents,), or (documents, 2) if the model reads two texts.
            training: Whether the call is part of training. Strings are answered without dropout.

        Raises:
            InvalidArgumentError: For a document that cannot be read. Also for one that needs
                several windows, unless the model is a classifier; give those to `predict`.

        Example:
            Call the model itself, as with any Keras layer::

                outputs = model(["A film to see twice."])
        """
        if isinstance(inputs, Mapping):
            loss, outputs = self._loss_and_outputs(tuple(inputs[_FIELDS]), bool(training))
            if self.loss is None or outputs is None:
                self.add_loss(tf.reduce_sum(loss))
            return tf.zeros([]) if outputs is None else outputs
        self._predicting()
        return self._answer_call(functools.partial(self._served, inputs), training)

    def _served(self, inputs: tf.Tensor, task: Task, network: keras.layers.Layer) -> Any:
        length, has_windows = task.settings.data.max_encoder_length, task.pools_windows
        shape = (
            inputs.shape[0],
            *[None] * has_windows,
            None if cuts_padding(task.settings) else length,
        )

        def encode(texts: np.ndarray) -> tuple[np.ndarray, ...]:
            records, pad_id = Rows.of(texts, None, self._asked_names), task.settings.model.pad_id
            windows, cuts = zip(*(task.encode(x, self.vocabulary) for x in records), strict=True)
            if max(map(len, windows)) > 1 and not has_windows:
                raise ValueError("A call takes only documents of one window; use predict.")
            if any(cuts):
                report_cuts(records, len(cuts), sum(cuts), length)
            batch = np.zeros((len(types), len(windows), max(map(len, windows)), length), np.int32)
            batch[0] = pad_id
            for document, of_document in enumerate(windows):
                for window, fields in enumerate(of_document):
                    for field, ids in zip(batch, fields, strict=True):
                        field[document, window, : len(ids)] = ids
            batch = batch[..., : needed_length(task.settings, batch[0])]
            return tuple(batch if has_windows else batch[:, :, 0])

        types = [tf.int32] * len(task.serving_inputs)
        fields = tf.nest.flatten(tf.numpy_function(encode, [inputs], types, stateful=False))
        fields = [tf.ensure_shape(x, shape) for x in fields]
        return self._shown(task.serve(network, *fields))

    def _loss_and_outputs(self, batch: Batch, training: bool) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The outputs, if there are any, are those for Keras' metrics and losses."""
        task = self._at_trained_length(self.task)
        return task.loss(self._answering_network(), batch, training), None

    def _labels(self, batch: Batch) -> tf.Tensor:
        """Returns what Keras' metrics and losses compare the outputs with."""
        return batch[1]

    def _shown(self, served: dict[str, tf.Tensor]) -> Any:
        """Returns what a call gives for the result of `Task.serve`."""
        return served

    def _batches(self, data: tf.data.Dataset) -> tf.data.Dataset:
        return data.map(unconverted(lambda *batch: ({_FIELDS: batch}, self._labels(batch))))

    def _for_evaluation(self, records: Records, batch_size: int | None) -> tf.data.Dataset:
        examples = self._at_trained_length(self.task).tokenize(records, self.vocabulary)
        size = batch_size or self.task.settings.run.eval_batch_size
        replicas = self.distribute_strategy.num_replicas_in_sync
        size = max(min(size, len(examples)) // replicas, 1) * replicas  # Keras needs equal shares
        data = evaluation_batches(examples, size)
        return self._batches(
            data.map(self._without_padding) if cuts_padding(self.task.settings) else data
        )

    @unconverted
    def _without_padding(self, *batch: tf.Tensor) -> Batch:
        """Keeps a batch of short documents from paying for the model's whole length."""
        task = self.task
        length = tf.numpy_function(
            lambda ids: np.int32(needed_length(task.settings, ids)), batch[:1], tf.int32
        )
        return tuple(
            tf.ensure_shape(x[..., : tf.reshape(length, [])], [*x.shape[:-1], None])
            if place in task.token_fields
            else x
            for place, x in enumerate(batch)
        )

    def _rows(self, x: Any, y: Any = None) -> Rows:
        if self._ignores_compiled and not self._overridden_method():
            raise ValueError(
                f"A {type(self).__name__} has a loss of its own, and no outputs for another loss "
                "or a metric; compile it without those."
            )
        rows = Rows.of(x, y, self.input_names, self.target_name)
        if rows.targets is not None and not self.target_name:
            raise ValueError(
                f"A {type(self).__name__} learns from no targets; give only the texts."
            )
        return rows

    def _divided(
        self, whole: Records, validation_data: Any, share: float
    ) -> tuple[Records, Records | None, splitting.History]:
        """Returns the records to train on and to score, and the history after that training."""
        if share and validation_data is not None:
            raise ValueError("validation_split has no effect beside validation_data; give one.")
        given = validation_data if isinstance(validation_data, tuple) else (validation_data,)
        if len(given) > 2 and given[2] is not None:
            raise ValueError(f"validation_data has {len(given)} parts. {NO_WEIGHTS}")
        task, sides = self.task, splitting.Sides(whole)
        history = splitting.History(read_splits(task.settings.params), self._ledger)
        if share:
            sides = splitting.hold_out(task, whole, share, history)
        history = splitting.after_training(task, sides, history)
        if validation_data is None:
            return sides.train, sides.held, history
        assert history.ledger is not None
        rows = dataclasses.replace(self._rows(*given[:2]), name="validation_data")
        scored = splitting.untrained(task, rows, history.ledger.trained)
        return whole, scored or splitting.as_check_of_the_fit(rows), history

    def _learn_labels(self, train: Records, others: list[Records]) -> None:
        """Lets the first training data name what the head has no names for."""

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        *,
        validation_data: Any = None,
        validation_split: float = 0.0,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Trains on documents `x` and their targets `y`.

        A step is one update, from `gradient_accumulation_steps` batches of `batch_size` examples,
        each in passes of `micro_batch_size`. Batches are always full and shuffled.
        Long documents are read in windows, or cut, as `predict` describes.

        Args:
            x: The documents, in any form that `predict` takes, or a `Dataset` with their targets.
            y: One target for each document, as the model's class describes.
            batch_size: The examples in a batch. By default it is `train_batch_size`, which a short
                run of a classifier on long documents lowers.
            epochs: The number of passes over the examples.
            validation_data: `(x, y)` or a `Dataset`, to be scored after each epoch. Documents that
                the model is known to be trained on are left out, unless there are no others.
            validation_split: In place of that, the share of the documents to hold out. The choice
                follows `seed`, and takes the same share of each class. Documents that the model
                is known to have been trained on are never held out.
            **kwargs: Keras' own, such as `callbacks`, `steps_per_epoch` and `verbose`.

        Returns:
            Keras' `History`, with each epoch's loss and metrics.

        Raises:
            ValueError: For a document or a target that cannot be read, which the message names,
                and for accumulation or micro-batches in a subclass that changes the step.

        Example:
            This holds out a tenth of the documents, and scores them after each epoch::

                history = model.fit(documents, targets, epochs=2, validation_split=0.1)
        """
        _refuse_weights(kwargs)
        if not kwargs.get("shuffle", True):
            raise ValueError(
                "Batches are always shuffled, in an order that `seed` decides; leave shuffle out."
            )
        settings = self.task.settings
        records, held, history = self._divided(self._rows(x, y), validation_data, validation_split)
        self._learn_labels(records, [held] if held else [])
        examples = self.task.tokenize(records, self.vocabulary)
        replicas = self.distribute_strategy.num_replicas_in_sync
        has_own_steps = batch_size or kwargs.get("steps_per_epoch")
        task = self.task if has_own_steps else resolution.for_epochs(self.task, examples, epochs)
        size = min(batch_size or task.settings.optimizer.train_batch_size, len(examples))
        size = max(size // replicas, 1)
        per_step = size * replicas * settings.optimizer.gradient_accumulation_steps
        steps = kwargs.pop("steps_per_epoch", None) or -(-len(examples) // per_step)
        first_epoch = kwargs.get("initial_epoch", 0)
        start = first_epoch * steps * per_step
        seed, classes = settings.run.seed, task.stratified_classes(examples)
        data = self._batches(training_batches(examples, per_step, seed, start, classes=classes))
        self._note_training()
        self._update_settings(splits=as_json(history.splits))
        self._ledger = history.ledger
        if held:
            kwargs["validation_data"] = self._for_evaluation(
                held, kwargs.pop("validation_batch_size", None)
            )
        with self._training(examples, size, steps * (epochs - first_epoch)):
            return super().fit(
                data, epochs=epochs, steps_per_epoch=steps, **kwargs | {"shuffle": False}
            )

    @contextlib.contextmanager
    def _training(self, examples: Examples, batch_size: int, steps: int) -> Iterator[None]:
        """Sets the step for one `fit`. An optimizer that the step makes lasts only as long."""
        task, has_optimizer = (
            resolution.for_examples(self.task, examples).updated(train_batch_size=batch_size),
            self.optimizer is not None,
        )
        sees_batches = self.loss is not None or self._overridden_method()  # which must stay whole
        if examples.windowed_fields and sees_batches and not task.settings.memory.micro_batch_size:
            task = task.updated(micro_batch_size=batch_size)
        if has_optimizer:  # which has its own schedule and clipping
            chosen = task.settings.given - task.settings.derived
            if unused := sorted(chosen & OF_THE_OPTIMIZER):
                _log.warning("The compiled optimizer is used, and not %s.", ", ".join(unused))
            task = task.updated(max_grad_norm=0.0)
        else:
            task = resolution.with_length(task, max(steps, 1))
        if bool(self.jit_compile) != task.settings.compiles_whole_step:
            task = task.updated(jit_compile=bool(self.jit_compile))
        if self._step_task is None or self._step_task.settings != task.settings:
            self._step_task, self.train_function = task, None
        try:
            self.make_train_function()
            yield
        finally:
            if not has_optimizer:
                self.optimizer = self.train_function = None

    def make_train_function(self, force: bool = False) -> None:
        """Has Keras take the commands' step, unless a subclass changes Keras' own.

        `fit` calls this. With `force` the step is made anew, even if there is one.
        """
        if self.train_function is not None and not force:
            return
        task, strategy = self._step_task or self.task, self.distribute_strategy
        if task.settings.policy.memory_budget:  # an earlier step has put its plan in its place
            backbone_of(self).policy = task.settings.policy
        if method := self._overridden_method():
            self._prepare_keras_step(task, method)
            with self._uncompiled_if(task.settings.data.has_long_documents):
                super().make_train_function(force)
            return
        layout = Layout(strategy if strategy.num_replicas_in_sync > 1 else None)
        step = TrainStep(task, self.network, layout, self.optimizer, self._training_loss)
        self.optimizer, count = step.optimizer, task.settings.optimizer.gradient_accumulation_steps
        mean_loss = next(metric for metric in self.metrics if metric.name == "loss")

        def train_function(iterator: Iterator[Any]) -> dict[str, Any]:
            for _ in range(self.steps_per_execution):
                local = map(strategy.experimental_local_results, next(iterator)[0][_FIELDS])
                fields = (tf.split(tf.concat(parts, 0), count) for parts in local)
                with _eagerly() if self.run_eagerly else contextlib.nullcontext():
                    loss = step(list(zip(*fields, strict=True)))
                strategy.run(mean_loss.update_state, (tf.constant(loss),))
            return self.get_metrics_result()

        self.train_function = train_function

    @contextlib.contextmanager
    def _uncompiled_if(self, has_windows: bool) -> Iterator[None]:
        """XLA would compile one of Keras' own steps again for each number of windows."""
        before = self.jit_compile
        self.jit_compile: bool = before and not has_windows
        try:
            yield
        finally:
            self.jit_compile = before

    def _overridden_method(self) -> str | None:
        """Names a method of Keras' step that the user has replaced, in a class or on the model."""
        model_class = plain_class(type(self))  # without what `enable_recomputation` adds
        for name in ("train_step", "compute_loss", "call"):
            is_inherited = getattr(model_class, name) is getattr(TrainableTextModel, name)
            if name in vars(self) or not is_inherited:
                return name
        return None

    def _prepare_keras_step(self, task: Task, overridden: str) -> None:
        """Refuses what only the commands' step can do, and makes the optimizer if there is none."""
        settings, updates = task.settings, task.settings.optimizer
        is_in_parts = settings.micro_batch_size < updates.train_batch_size
        if is_in_parts or updates.gradient_accumulation_steps > 1:
            raise ValueError(
                f"{type(self).__name__} overrides {overridden}, so each update is one call of "
                "train_step on a whole batch. Leave out micro_batch_size and "
                "gradient_accumulation_steps; a Keras optimizer that you compile can accumulate."
            )
        if self.optimizer is None:
            schedule = get_schedule(updates, settings.model.hidden_size)
            with self.distribute_strategy.scope():
                optimizer = make_optimizer(updates, schedule)
                optimizer.global_clipnorm = updates.max_grad_norm or None
                self.optimizer = self._scaled(optimizer)

    def _training_loss(self, batch: Batch) -> tf.Tensor:
        """Returns what `Task.loss` does, or the compiled loss, and updates the compiled metrics."""
        inputs, labels = {_FIELDS: batch}, self._labels(batch)
        if self.loss is not None:
            outputs = self(inputs, training=True)
            replicas = self.distribute_strategy.num_replicas_in_sync  # by which Keras divides
            loss = self.compute_loss(inputs, labels, outputs) * replicas
        else:
            loss, outputs = self._loss_and_outputs(batch, True)
            if penalties := [tf.cast(x, loss.dtype) for x in self.network.losses]:
                loss += tf.add_n(penalties) / loss.shape.num_elements()
        if outputs is not None:
            self.compute_metrics(inputs, labels, outputs)
        return loss

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, **kwargs: Any
    ) -> Any:
        """Returns the loss and the metrics on documents `x` and their targets `y`.

        Args:
            x, y: As in `fit`.
            batch_size: The examples in a batch. By default it is `eval_batch_size`.
            **kwargs: Keras' own, such as `return_dict` and `verbose`.

        Raises:
            ValueError: For a document or a target that cannot be read, which the message names.

        Example:
            With `return_dict`, the figures come by name::

                loss = model.evaluate(documents, targets, return_dict=True)["loss"]
        """
        _refuse_weights(kwargs)
        spec = x.element_spec if isinstance(x, tf.data.Dataset) else None
        if not (isinstance(spec, tuple) and isinstance(spec[0], Mapping) and _FIELDS in spec[0]):
            x = self._for_evaluation(self._rows(x, y), batch_size)  # or else `fit` has done so
        self._shorten_if_untrained()
        has_windows = x.element_spec[0][_FIELDS][0].shape.rank == 3
        with self._uncompiled_if(has_windows):
            self.make_test_function(force=has_windows != self._tests_windows)
        self._tests_windows = has_windows
        return super().evaluate(x, **kwargs)


def _refuse_weights(arguments: Mapping[str, Any]) -> None:
    for name in ("sample_weight", "class_weight"):
        if arguments.get(name) is not None:
            raise ValueError(f"{name} is not supported; give the model class_weights.")


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
