"""The Keras model that turns strings into vectors."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.embedding.embedder import Embedder, load_encoder, open_embedder
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.pretrained.huggingface.sentence_modules import SentenceModules
from bigbird_ckpt.recompute.runtime.internals import unconverted
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.text_models.base import FORMAT_VERSION, quiet_unless, stored_vocabulary
from bigbird_ckpt.text_models.rows import Rows
from bigbird_ckpt.training.prediction import Predictor


@keras.saving.register_keras_serializable("bigbird_ckpt")
class TextEmbedder(keras.Model):
    """Gives the vectors of `bigbird-ckpt embed`. A call has gradients, and must be outside XLA."""

    def __init__(
        self, params: Params, vocabulary: Vocabulary, modules: SentenceModules, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.embedder, self.vocabulary = Embedder(params, modules), vocabulary
        self.network = self.embedder.make_model()
        for weight in self.network.pooler.weights:
            weight.trainable = False
        self._predictor = Predictor(self.embedder, self.network, vocabulary)
        self.built, self.supports_jit = True, False

    @classmethod
    def from_pretrained(cls, name_or_folder: PathLike, **flags: Any) -> Self:
        """Loads an encoder, with the pooling of its sentence-transformers files if it has any."""
        embedder, source = open_embedder(name_or_folder, flags)
        vocabulary = Vocabulary(source.vocabulary or b"")
        model = cls({**embedder.settings.params, **flags}, vocabulary, embedder.modules)
        load_encoder(model.network, source)
        return model

    @unconverted
    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        settings = self.embedder.settings
        length = settings.data.max_encoder_length

        def encode(texts: np.ndarray) -> list[np.ndarray]:
            rows = [
                (
                    np.pad(ids, (0, length - len(ids)), constant_values=settings.model.pad_id),
                    np.pad(mask, (0, length - len(mask))),
                    owner,
                )
                for owner, record in enumerate(Rows.of(texts, None, ["text"]))
                for ids, mask in self.embedder.encode(record, self.vocabulary)[0]
            ]
            return [np.array(field, np.int32) for field in zip(*rows, strict=True)]

        ids, mask, owners = tf.numpy_function(encode, [inputs], [tf.int32] * 3, stateful=False)
        ids, mask = (tf.ensure_shape(x, [None, length]) for x in (ids, mask))
        parts = self.embedder.window_parts(self.network, ids, mask, training)
        vectors = self.embedder.vectors(parts, tf.reshape(owners, [-1]), tf.shape(inputs)[0])
        return tf.ensure_shape(vectors, [inputs.shape[0], self.embedder.width])

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_listed = isinstance(inputs, list | np.ndarray)
        return super().__call__(tf.constant(inputs) if is_listed else inputs, *args, **kwargs)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, int]:
        return input_shape[0], self.embedder.width

    def predict(self, x: Any, verbose: Any = "auto") -> np.ndarray:
        """Returns a row for each document, from batches of like length."""
        with quiet_unless(verbose):
            answers = self._predictor.answers(Rows.of(x, None, ["text"]))
            return np.stack([answer["vector"] for _, answer in answers])

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "params": dict(self.embedder.settings.params),
            "modules": dataclasses.asdict(self.embedder.modules),
            "vocabulary": base64.b64encode(self.vocabulary.serialized).decode(),
            "version": FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        vocabulary = stored_vocabulary(config)
        config = keras.saving.deserialize_keras_object(dict(config))
        return cls(
            config["params"], vocabulary, SentenceModules(**config["modules"]), name=config["name"]
        )
