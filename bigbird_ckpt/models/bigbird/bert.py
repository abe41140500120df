"""The encoder model."""

import math
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.functional import primitives
from bigbird_ckpt.functional.arguments import TensorLike
from bigbird_ckpt.layers.base import Dense, root_mean_square
from bigbird_ckpt.models.bigbird.base import BigBirdModel
from bigbird_ckpt.models.bigbird.embeddings import EmbeddingLayer
from bigbird_ckpt.models.bigbird.encoder import EncoderStack
from bigbird_ckpt.recompute.runtime.internals import unconverted

_WEAK_GAIN = 0.3  # of a pooler, below which it is scaled up


@keras.saving.register_keras_serializable("bigbird_ckpt")
class BertModel(BigBirdModel):
    """BigBird's encoder, with embeddings and a pooler.

    A call takes int32 ids, (batch, length), and optionally token types of the same shape. It
    returns the output at each position, (batch, length, hidden size), and the pooled output,
    (batch, hidden size). Any length up to `max_encoder_length` works, and `pad_id` is padding.

    Args:
        params: The settings by their flags' names, such as `hidden_size`, `max_encoder_length`,
            `use_gradient_checkpointing` and `lora_rank`. The defaults are those of the base size.
        name: The layer's name. By default it is `params["scope"]`.
        **kwargs: The arguments of a Keras layer, such as `dtype`.

    Raises:
        ValueError: If a setting is out of range, or the settings do not go together. A call raises
            it for an input that is too long.

    Example:
        >>> params = {"vocab_size": 100, "hidden_size": 24, "num_hidden_layers": 1}
        >>> sequence, pooled = BertModel(params)(tf.ones([2, 700], tf.int32))
        >>> tuple(sequence.shape), tuple(pooled.shape)
        ((2, 700, 24), (2, 24))
    """

    def __init__(self, params: Params, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(params, name, **kwargs)
        config, dtype, width = self.config, self.dtype_policy, self.config.hidden_size
        with self.own_scope(config.scope):
            self.embeder = EmbeddingLayer(config, dtype=dtype)
            self.encoder = EncoderStack(self._stack_params()[0], dtype=dtype)
            self.pooler = Dense(
                width,
                width,
                config.initializer_range,
                True,
                primitives.get_activation(config.pooler_act),
                name="pooler/dense",
                dtype=dtype,
            )
        self.add_adapters()

    @unconverted
    def call(
        self,
        input_ids: tf.Tensor,
        token_type_ids: TensorLike | None = None,
        training: bool | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the output at each position and the pooled output. `pad_id` is padding."""
        ids = self._filled(input_ids, self.config.pad_id)
        if token_type_ids is not None:
            if not input_ids.shape.is_compatible_with(token_type_ids.shape):
                raise ValueError(
                    f"token_type_ids has shape {token_type_ids.shape}, but input_ids "
                    f"{input_ids.shape}."
                )
            token_type_ids = self._filled(token_type_ids, 0)
        (policy,) = self._stack_policies(lambda x: self(x, training=True), [ids], training)
        embedded = self.embeder(ids, token_type_ids, training=training)
        real = ids != self.config.pad_id
        sequence = self.encoder(embedded, real, training=training, policy=policy)
        return sequence, self.pooled(sequence, real)

    def scale_pooler(self) -> None:
        """Scales a weak pooler so that it gives values of about size 1.

        Some models' poolers were never trained and shrink their input tenfold. Documents then all
        get nearly the same logits, and a short run ends before the head has grown.
        """
        encoder, kernel = self.encoder, self.pooler.kernel
        is_prenorm = self.config.norm_type == "prenorm"
        norm = encoder.layer_norm if is_prenorm else encoder.encoder_layers[-1].second_layer_norm
        gain = root_mean_square(norm.gamma) * root_mean_square(kernel) * math.sqrt(kernel.shape[0])
        if 0 < gain < _WEAK_GAIN:
            kernel.assign(kernel / gain)

    def compute_output_spec(
        self, input_ids: keras.KerasTensor, *_: object, **__: object
    ) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        pooled = keras.KerasTensor(
            (input_ids.shape[0], self.config.hidden_size), self.compute_dtype
        )
        return self._sequence_spec(input_ids), pooled
