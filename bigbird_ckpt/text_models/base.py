"""What the Keras models on strings have in common."""

import base64
import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.data.batches import evaluation_batches, training_batches
from bigbird_ckpt.data.holdout import hold_out
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.optimizers.registry import get_optimizer
from bigbird_ckpt.optimizers.schedules import get_schedule
from bigbird_ckpt.pretrained.hub_export import save_pretrained
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.recompute.runtime.internals import unconverted
from bigbird_ckpt.tasks import pretrained_params
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.text_models.rows import Rows
from bigbird_ckpt.training import inheritance, resolution
from bigbird_ckpt.training.prediction import Predictor
from bigbird_ckpt.training.task import Batch, PredictingTask, Records, Results, task_class

FORMAT_VERSION = 1

_FIELDS = "fields"  # the key under which `call` gets a tokenized batch
_OF_THE_COMMAND = ("memory_limit", "micro_batch_size", "gradient_accumulation_steps")


class TextModel(keras.Model):
    """A task's model with its vocabulary. `fit`, `evaluate` and `predict` take strings.

    It needs no `compile`: each `fit` then has a new optimizer with the fine-tuning defaults, whose
    schedule spans that call. Compile it to use an optimizer, and metrics, of your own.

    Attributes:
        task: The task, with its settings.
        network: The layer that takes ids.
    """

    task_name: ClassVar[str]
    input_names: tuple[str, ...] = ("text",)
    target_name: ClassVar[str] = ""
    optimizer: keras.optimizers.Optimizer | None

    def __init__(self, params: Params, vocabulary: Vocabulary, **kwargs: Any) -> None:
        """Makes a model with random weights. `params` are flags, over the task's defaults."""
        super().__init__(**kwargs)
        params = flag_table.completed(self.task_name, params)
        params = resolution.with_vocabulary(
            params, vocabulary, max(params["vocab_size"], len(vocabulary))
        )
        self.vocabulary, self.task = vocabulary, task_class(self.task_name)(params)
        self.network = self.task.build_model(seeds=False)
        for weight in self.network.weights:
            weight.trainable = weight.trainable and not self.task.is_frozen(weight.path)
        self._predictor: Predictor | None = None
        self.built = True
        self.compile()

    @classmethod
    def from_pretrained(cls, name_or_folder: PathLike, **flags: Any) -> Self:
        """Starts from a Hugging Face model or one of our runs, with its head if that fits.

        Args:
            name_or_folder: As in `bigbird_ckpt.from_pretrained`.
            **flags: Any flags of the model and of optimization, such as `max_encoder_length`,
                `use_gradient_checkpointing`, `lora_rank` and `learning_rate`.
        """
        if own := [name for name in _OF_THE_COMMAND if name in flags]:
            raise ValueError(f"{own[0]} works only in the command's own loop; leave it out.")
        source = open_source(name_or_folder)
        if source.vocabulary is None:
            raise ValueError(f"{source.path} holds no vocabulary; copy its tokenizer's files too.")
        params = pretrained_params(source, cls.task_name, flags) | {"num_train_epochs": 1}
        params = inheritance.for_fine_tuning(cls.task_name, params, source)
        model = cls(params, Vocabulary(source.vocabulary))
        model.task.load(model.network, source)
        return model

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """As in Keras. With no optimizer `fit` makes one, and with no loss it is the task's."""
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
        """Answers a vector of strings, outside XLA. `predict` is faster on more than a few."""
        if isinstance(inputs, Mapping):
            loss, outputs = self._loss_and_outputs(tuple(inputs[_FIELDS]), bool(training))
            if self.loss is None or outputs is None:
                self.add_loss(tf.reduce_sum(loss))
            return tf.zeros([]) if outputs is None else outputs
        task, length = self._predicting(), self.task.settings.data.max_encoder_length

        def encode(texts: np.ndarray) -> list[np.ndarray]:
            records = Rows.of(texts, None, self._asked_names)
            windows = [task.encode(record, self.vocabulary)[0] for record in records]
            if max(map(len, windows)) > 1:
                raise ValueError("A call takes only documents of one window; use predict.")
            firsts = [own[0] for own in windows]
            pads = [task.settings.model.pad_id, *[0] * (len(task.serving_inputs) - 1)]
            return [
                np.array([[*ids, *[pad] * (length - len(ids))] for ids in field], np.int32)
                for field, pad in zip(zip(*firsts, strict=True), pads, strict=True)
            ]

        types = [tf.int32] * len(task.serving_inputs)
        fields = tf.nest.flatten(tf.numpy_function(encode, [inputs], types, stateful=False))
        fields = [tf.ensure_shape(x, (inputs.shape[0], length)) for x in fields]
        return self._shown(task.serve(self.network, *fields))

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_listed = isinstance(inputs, list | np.ndarray)
        return super().__call__(tf.constant(inputs) if is_listed else inputs, *args, **kwargs)

    def _loss_and_outputs(self, batch: Batch, training: bool) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The outputs, if there are any, are those for Keras' metrics and losses."""
        return self.task.loss(self.network, batch, training), None

    def _labels(self, batch: Batch) -> tf.Tensor:
        """Returns what Keras' metrics and losses compare the outputs with."""
        return batch[1]

    def _shown(self, served: dict[str, tf.Tensor]) -> Any:
        """Returns what a call gives for the result of `Task.serve`."""
        return served

    def _collected(self, answers: list[Results]) -> Any:
        """Returns what `predict` gives for the answers."""
        return answers

    def _predicting(self) -> PredictingTask:
        if not isinstance(self.task, PredictingTask):
            raise TypeError(f"{type(self).__name__} answers no document; fine-tune it for a task.")
        return self.task

    @property
    def _asked_names(self) -> Sequence[str]:
        return list(self._predicting().input_columns())

    def _batches(self, data: tf.data.Dataset) -> tf.data.Dataset:
        return data.map(unconverted(lambda *batch: ({_FIELDS: batch}, self._labels(batch))))

    def _for_evaluation(self, records: Records, batch_size: int | None) -> tf.data.Dataset:
        examples = self.task.tokenize(records, self.vocabulary)
        size = batch_size or self.task.settings.run.eval_batch_size
        return self._batches(evaluation_batches(examples, size))

    def _rows(self, x: Any, y: Any = None) -> Rows:
        return Rows.of(x, y, self.input_names, self.target_name)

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
        """Trains on documents `x` and their targets `y`. Other arguments are Keras'.

        `validation_split` is seeded and stratified. Batches are always full and shuffled.
        """
        if weighted := [n for n in ("sample_weight", "class_weight") if kwargs.get(n) is not None]:
            raise ValueError(f"{weighted[0]} is not supported; give the model class_weights.")
        settings, train = self.task.settings, self._rows(x, y)
        given = validation_data if isinstance(validation_data, tuple) else (validation_data,)
        records: Records = train
        held: Records | None = None if validation_data is None else self._rows(*given)
        if validation_split and held is None:
            records, held = hold_out(
                train,
                lambda r: self.task.stratum(r, settings.params),
                validation_split,
                settings.run.seed,
            )
        self._learn_labels(records, [held] if held else [])
        examples = self.task.tokenize(records, self.vocabulary)
        size = min(batch_size or settings.optimizer.train_batch_size, len(examples))
        steps = kwargs.pop("steps_per_epoch", None) or -(-len(examples) // size)
        start = kwargs.get("initial_epoch", 0) * steps * size
        data = self._batches(training_batches(examples, size, settings.run.seed, start))
        if held:
            kwargs["validation_data"] = self._for_evaluation(
                held, kwargs.pop("validation_batch_size", None)
            )
        with self._some_optimizer(steps * (epochs - kwargs.get("initial_epoch", 0))):
            return super().fit(
                data, epochs=epochs, steps_per_epoch=steps, **kwargs | {"shuffle": False}
            )

    @contextlib.contextmanager
    def _some_optimizer(self, steps: int) -> Iterator[None]:
        if self.optimizer is not None:
            yield
            return
        task = resolution.with_length(self.task, max(steps, 1))
        own = task.settings.optimizer
        optimizer = get_optimizer(
            task.settings.params, get_schedule(own, task.settings.model.hidden_size)
        )
        optimizer.global_clipnorm = own.max_grad_norm or None
        self.optimizer, self.train_function = self._scaled(optimizer), None
        try:
            yield
        finally:
            self.optimizer = self.train_function = None

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, **kwargs: Any
    ) -> Any:
        """Returns the loss and the metrics on documents `x` and their targets `y`."""
        spec = x.element_spec if isinstance(x, tf.data.Dataset) else None
        if not (isinstance(spec, tuple) and isinstance(spec[0], Mapping) and _FIELDS in spec[0]):
            x = self._for_evaluation(self._rows(x, y), batch_size)  # or else `fit` has done so
        return super().evaluate(x, **kwargs)

    def answers(self, x: Any, verbose: Any = "auto") -> list[Results]:
        """Returns for each document what `bigbird-ckpt predict` writes."""
        if self._predictor is None:
            self._predictor = Predictor(self._predicting(), self.network, self.vocabulary)
        with quiet_unless(verbose):
            pairs = self._predictor.answers(Rows.of(x, None, self._asked_names))
            return [answer for _, answer in pairs]

    def predict(
        self, x: Any, batch_size: int | None = None, verbose: Any = "auto", callbacks: Any = None
    ) -> Any:
        """Answers documents, in batches of like length. Callbacks hear of the start and the end."""
        if batch_size and batch_size != self.task.settings.run.eval_batch_size:
            self.task, self._predictor = self.task.updated(eval_batch_size=batch_size), None
        listeners = keras.callbacks.CallbackList(callbacks, model=self)
        listeners.on_predict_begin()
        results = self._collected(self.answers(x, verbose))
        listeners.on_predict_end()
        return results

    def save_pretrained(self, folder: PathLike) -> None:
        """Writes Hugging Face's format, with any LoRA merged into the weights."""
        save_pretrained(self.network, Path(folder), self.vocabulary)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "params": dict(self.task.settings.params),
            "vocabulary": base64.b64encode(self.vocabulary.serialized).decode(),
            "version": FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(config["params"], stored_vocabulary(config), name=config["name"])


def stored_vocabulary(config: Mapping[str, Any]) -> Vocabulary:
    """Returns the vocabulary in a saved model's config, whose format it checks."""
    if config["version"] != FORMAT_VERSION:
        raise ValueError(f"This model has format {config['version']!r}; upgrade bigbird-ckpt.")
    return Vocabulary(base64.b64decode(config["vocabulary"]))


def quiet_unless(verbose: object) -> contextlib.AbstractContextManager[object]:
    """Hides the progress bar if Keras' `verbose` is 0."""
    return contextlib.nullcontext() if verbose else contextlib.redirect_stderr(io.StringIO())
