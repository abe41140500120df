"""The Keras model that turns strings into vectors."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.presets import still_open
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.pretrained.huggingface.sentence_modules import SentenceModules
from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.running import run_block
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.runtime.internals import unconverted
from bigbird_ckpt.tasks.chosen_flags import chosen_flags
from bigbird_ckpt.tasks.embedding.task import EmbeddingTask, PassageTask, open_embedder
from bigbird_ckpt.tasks.loading import as_trained, for_inference, pretrained_params
from bigbird_ckpt.tasks.rows import Rows
from bigbird_ckpt.tasks.text_model import TextModel
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.setting_effects import check_effects
from bigbird_ckpt.training.stepping.passes import cuts_padding, needed_length
from bigbird_ckpt.training.task import Results


@keras.saving.register_keras_serializable("bigbird_ckpt")
class TextEmbedder(TextModel):
    """Gives one vector for each string, as `bigbird-ckpt embed` does, however long the string is.

    A call has gradients, so the model can be part of one with a loss of your own. It must be made
    outside XLA.

    Args:
        params: The settings by their flags' names. This makes a model with random weights; to start
            from a trained one, call `from_pretrained`.
        vocabulary: What `load_vocabulary` returns.
        modules: The prompt, the pooling and the normalization. By default, the tokens' mean.
        **kwargs: The arguments of a Keras model, such as `name`.

    Raises:
        ValueError: If a setting is out of range, or the settings do not go together.

    Example:
        This gives a row for each text, normalized as the model's own files say::

            model = TextEmbedder.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
            vectors = model.predict(["A short note.", long_report])
    """

    task_name = "embedding"
    task: EmbeddingTask

    takes_micro_batch_size = True

    def __init__(
        self,
        params: Params,
        vocabulary: Vocabulary,
        modules: SentenceModules | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(EmbeddingTask(params, modules), vocabulary, **kwargs)
        self.supports_jit = False

    @property
    def sentence_modules(self) -> SentenceModules:
        """The prompt, the pooling and the normalization."""
        return self.task.modules

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: PathLike,
        prompt: str | None = None,
        prompt_name: str | None = None,
        **flags: Any,
    ) -> Self:
        """Loads an encoder, with the pooling of its sentence-transformers files if it has any.

        Args:
            name_or_folder: As in `bigbird_ckpt.from_pretrained`.
            prompt: Text to put before each document, in place of the model's default prompt.
            prompt_name: The name of one of the model's own prompts, in place of `prompt`.
            **flags: Flags of the model and of memory, over those that are set on `FLAGS`. With
                `cut_documents`, only a document's start is read, as in sentence-transformers.

        Raises:
            ValueError: If the model cannot be had, has a decoder, or pools in a way that we do not,
                or if a flag would have no effect on it.

        Example:
            An E5 model expects a prompt before each document::

                model = TextEmbedder.from_pretrained("intfloat/e5-small-v2", prompt="passage: ")
        """
        source, modules = open_embedder(name_or_folder, prompt, prompt_name)
        flags = chosen_flags(source, cls.task_name, flags, takes_strings=True)
        params = pretrained_params(source, cls.task_name, flags)
        check_effects(cls.task_name, params, flags)
        model = cls(
            {**params, **still_open(for_inference(params), flags)},
            Vocabulary(source.vocabulary or b""),
            modules,
        )
        model._as_trained = as_trained(source, cls.task_name, flags)
        model.task.load(model.network, source)
        return model

    @unconverted
    def call(
        self, inputs: tf.Tensor, training: bool | None = None, micro_batch_size: int | None = None
    ) -> tf.Tensor:
        """Returns a vector for each string, as a tensor with gradients.

        Args:
            inputs: A vector of strings.
            training: Whether dropout is on.
            micro_batch_size: The most windows to compute at a time, in both passes. The wrapper
                `Recompute` gives its own. By default it is the flag of this name, and without that
                all are computed at once.

        Raises:
            InvalidArgumentError: For a string that is empty or no valid UTF-8.

        Example:
            This gives the similarities for a loss of your own::

                scores = model(queries, training=True) @ tf.transpose(model(texts, training=True))
        """
        micro_batch_size = micro_batch_size or self.task.settings.memory.micro_batch_size
        embed = functools.partial(self._vectors, inputs, training, micro_batch_size)
        return self._answer_call(embed, training)

    def _vectors(
        self,
        inputs: tf.Tensor,
        training: bool | None,
        micro_batch_size: int | None,
        task: EmbeddingTask,
        network: keras.layers.Layer,
    ) -> tf.Tensor:
        settings = task.settings
        length, is_cut_short = settings.data.max_encoder_length, cuts_padding(settings)

        def encode(texts: np.ndarray) -> list[np.ndarray]:
            rows = [
                (
                    np.pad(ids, (0, length - len(ids)), constant_values=settings.model.pad_id),
                    np.pad(mask, (0, length - len(mask))),
                    owner,
                )
                for owner, record in enumerate(Rows.of(texts, None, ["text"]))
                for ids, mask in task.encode(record, self.vocabulary)[0]
            ]
            ids, mask, owners = (np.array(field, np.int32) for field in zip(*rows, strict=True))
            needed = needed_length(settings, ids)
            return [ids[:, :needed], mask[:, :needed], owners]

        ids, mask, owners = tf.numpy_function(encode, [inputs], [tf.int32] * 3, stateful=False)
        ids, mask = (
            tf.ensure_shape(x, [None, None if is_cut_short else length]) for x in (ids, mask)
        )
        windows = Block.of(network, functools.partial(task.window_parts, network))
        plan = (
            LayerPlan("full", micro_batch_size=micro_batch_size)
            if micro_batch_size
            else LayerPlan()
        )
        parts = run_block(windows, plan, (ids, mask, training), {}, bool(training))
        vectors = task.vectors(parts, tf.reshape(owners, [-1]), tf.shape(inputs)[0])
        return tf.ensure_shape(vectors, [inputs.shape[0], task.width])

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, int]:
        """Returns (documents, entries in a vector), for Keras' functional models."""
        return input_shape[0], self.task.width

    def predict(  # type: ignore[override]
        self,
        x: Any,
        verbose: Any = "auto",
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> np.ndarray:
        """Returns an array with each document's vector, pooled over all its windows.

        Args:
            x: Strings, as a list, an array, a tensor, pandas data or a `tf.data.Dataset`.
            verbose: 0 hides the progress bar.
            prompt, prompt_name: As in `from_pretrained`, for this call only.

        Raises:
            TypeError: If `x` is one string or a set.
            ValueError: For a document that is empty or no string, or an unknown `prompt_name`.

        Example:
            Queries may need another prompt than documents::

                vectors = model.predict(["How long do bees live?"], prompt="query: ")
        """
        task = EmbeddingTask(
            self.task.settings.params, self.task.modules.with_prompt(prompt, prompt_name)
        )
        return self._collected(self._answered(task, Rows.of(x, None, ["text"]), verbose))

    def passages(
        self,
        x: Any,
        verbose: Any = "auto",
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[list[Results]]:
        """Divides each document into overlapping passages, and embeds each passage on its own.

        A passage is one window: at most `max_encoder_length` tokens, of which it shares
        `window_overlap` with the next. A document that fits is one passage.

        Args:
            x, verbose, prompt, prompt_name: As in `predict`.

        Returns:
            For each document a list of dictionaries, with a passage's `vector` and its `start` and
            `end`. The passage's text is `document[start:end]`.

        Raises:
            TypeError, ValueError: As `predict` does.

        Example:
            This prints the passage of a report that is closest to a question::

                [passages], [query] = model.passages([report]), model.predict([question])
                best = max(passages, key=lambda passage: passage["vector"] @ query)
                print(report[best["start"] : best["end"]])
        """
        task = PassageTask(
            self.task.settings.params, self.task.modules.with_prompt(prompt, prompt_name)
        )
        return [y["passages"] for y in self._answered(task, Rows.of(x, None, ["text"]), verbose)]

    def _collected(self, answers: list[Results]) -> np.ndarray:
        return np.stack([answer["vector"] for answer in answers])

    def get_config(self) -> dict[str, Any]:
        """Returns what `model.save` stores besides the weights, with the prompt and the pooling."""
        modules, cuts = dataclasses.asdict(self.task.modules), self.task.options.cut_documents
        return super().get_config() | {"modules": modules, "cut_documents": cuts}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Makes the model that `get_config` described. `keras.saving.load_model` calls this.

        A config that has `cut_documents` only among its flags is of a model that did not cut.
        """
        params = {**config["params"], "cut_documents": config.get("cut_documents", False)}
        return super().from_config({**config, "params": params})

    @classmethod
    def _stored_arguments(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        fields = keras.saving.deserialize_keras_object(dict(config["modules"]))
        return {"modules": SentenceModules(**fields)}
