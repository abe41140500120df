"""ModernBERT's layers. They know nothing of tiles: the tracer finds those, as in any model."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.model import head_size
from bigbird_ckpt.functional.arguments import Index
from bigbird_ckpt.functional.primitives import get_activation, widened
from bigbird_ckpt.layers.base import ScopedLayer, create_initializer
from bigbird_ckpt.layers.token_ids import look_up
from bigbird_ckpt.models.modernbert.config import ModernBertConfig
from bigbird_ckpt.recompute.graphs.tracing import is_tracing_block
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.recompute.runtime.internals import stored_value, unconverted
from bigbird_ckpt.recompute.runtime.placement import for_device

_HIDDEN_SCORE = -1e9
_HEADS_FIRST = (0, 2, 1, 3)  # so that a tile of one head lies in one piece

# By `rope_theta`, the cosine and the sine of each position's angles: (length, half a head).
Rotations = dict[float, tuple[tf.Tensor, tf.Tensor]]


def rotations(config: ModernBertConfig, length: Index) -> Rotations:
    """Returns the rotary positions (Su et al., 2021), in float32 as the model was trained with."""
    size = head_size(config.hidden_size, config.num_attention_heads)
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    positions, tables = tf.range(length, dtype=tf.float32)[:, None], {}
    for theta in (config.global_rope_theta, config.local_rope_theta):
        angles = positions * (1 / np.float32(np.float64(theta) ** exponents))
        tables[theta] = tf.cos(angles), tf.sin(angles)
    return tables


def _turned(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
    """Turns entry `i` of each head's first half together with entry `i` of its second half."""
    first, second = tf.split(widened(x), 2, -1)
    cos, sin = tf.cast(cos, first.dtype), tf.cast(sin, first.dtype)
    return tf.cast(tf.concat([first * cos - second * sin, second * cos + first * sin], -1), x.dtype)


class ConfiguredLayer(ScopedLayer):
    """Makes built sublayers of its own precision, with the sizes of a config."""

    def _dense(
        self, config: ModernBertConfig, name: str, inputs: int, units: int, use_bias: bool
    ) -> keras.layers.Dense:
        initializer = create_initializer(config.initializer_range)
        layer = keras.layers.Dense(
            units, None, use_bias, initializer, name=name, dtype=self.dtype_policy
        )
        layer.build((None, inputs))
        return layer

    def _norm(self, config: ModernBertConfig) -> keras.layers.LayerNormalization:
        layer = keras.layers.LayerNormalization(
            epsilon=config.layer_norm_epsilon,
            center=config.norm_bias,
            name="LayerNorm",
            dtype=self.dtype_policy,
        )
        layer.build((None, None, config.hidden_size))
        return layer

    def _dropout(self, name: str, rate: float) -> RecomputingDropout:
        return RecomputingDropout(rate, name=name, dtype=self.dtype_policy)


class Embeddings(ConfiguredLayer):
    """Looks words up and normalizes them. Positions enter only in attention."""

    def __init__(self, config: ModernBertConfig, **kwargs: Any) -> None:
        super().__init__("embeddings", **kwargs)
        with self.own_scope():
            self.word_embeddings = self.add_weight(
                shape=(config.vocab_size, config.hidden_size),
                initializer=create_initializer(config.initializer_range),
                name="word_embeddings",
            )
            self.norm = self._norm(config)
            self.dropout = self._dropout("dropout", config.hidden_dropout_prob)

    @unconverted
    def call(self, input_ids: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        words = look_up(stored_value(self.word_embeddings), input_ids, "vocab_size")
        return self.dropout(self.norm(words), training=training)


class RotaryAttention(ConfiguredLayer):
    """A norm, then self-attention whose queries and keys are turned by their positions.

    Attributes:
        reach: How far a token sees to each side, or None if it sees the whole document.
    """

    def __init__(self, config: ModernBertConfig, index: int, **kwargs: Any) -> None:
        super().__init__("attention", autocast=False, **kwargs)  # which would round the angles
        width, is_local = config.hidden_size, config.is_local(index)
        self.heads, self.head_size = config.num_attention_heads, width // config.num_attention_heads
        self.reach = config.local_attention // 2 if is_local else None
        self.theta = config.local_rope_theta if is_local else config.global_rope_theta
        with self.own_scope():
            self.norm = self._norm(config) if index else None  # the embeddings end in one
            self.qkv = self._dense(config, "qkv", width, 3 * width, config.attention_bias)
            self.projection = self._dense(config, "output", width, width, config.attention_bias)
            rate = config.attention_probs_dropout_prob
            self.weights_dropout = self._dropout("weights_dropout", rate)
            self.output_dropout = self._dropout("output_dropout", rate)

    def _visible(self, real: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        """Returns (batch, 1, queries, keys). Padding sees only itself, so its tiles are skipped."""
        if not is_tracing_block():  # Tiles choose their integers themselves.
            positions = for_device(positions)
        distance = tf.abs(positions[:, None] - positions[None, :])
        visible = real[:, None, :, None] & real[:, None, None, :]
        if self.reach is not None:
            visible &= distance <= self.reach
        return visible | (distance <= 0)

    @unconverted
    def call(
        self, x: tf.Tensor, real: tf.Tensor, turns: Rotations, training: bool | None = None
    ) -> tf.Tensor:
        batch, length, width = keras.ops.shape(x)
        queries, keys, values = (
            tf.transpose(
                tf.reshape(part, [batch, length, self.heads, self.head_size]), _HEADS_FIRST
            )
            for part in tf.split(self.qkv(self.norm(x) if self.norm else x), 3, -1)
        )
        queries = _turned(queries, *turns[self.theta]) * self.head_size**-0.5
        scores = tf.einsum("bhqd,bhkd->bhqk", queries, _turned(keys, *turns[self.theta]))
        scores = tf.where(self._visible(real, tf.range(length)), widened(scores), _HIDDEN_SCORE)
        weights = self.weights_dropout(tf.cast(tf.nn.softmax(scores), x.dtype), training=training)
        attended = tf.transpose(tf.einsum("bhqk,bhkd->bhqd", weights, values), _HEADS_FIRST)
        projected = self.projection(tf.reshape(attended, [batch, length, width]))
        return self.output_dropout(projected, training=training)


class GatedFeedForward(ConfiguredLayer):
    """A norm, then a dense layer of which one half gates the other, then a dense layer back."""

    def __init__(self, config: ModernBertConfig, **kwargs: Any) -> None:
        super().__init__("mlp", **kwargs)
        width, inner = config.hidden_size, config.intermediate_size
        self.activation = get_activation(config.hidden_act)
        with self.own_scope():
            self.norm = self._norm(config)
            self.expand = self._dense(config, "expand", width, 2 * inner, config.mlp_bias)
            self.dropout = self._dropout("dropout", config.activation_dropout_prob)
            self.contract = self._dense(config, "contract", inner, width, config.mlp_bias)

    @unconverted
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        activated, gates = tf.split(self.expand(self.norm(x)), 2, -1)
        return self.contract(self.dropout(self.activation(activated) * gates, training=training))


class EncoderBlock(ScopedLayer):
    """Attention and a feed-forward, each added to its input. `real` is false at padding."""

    def __init__(self, config: ModernBertConfig, index: int, **kwargs: Any) -> None:
        super().__init__(f"layer_{index}", autocast=False, **kwargs)
        with self.own_scope():
            self.attention = RotaryAttention(config, index, dtype=self.dtype_policy)
            self.mlp = GatedFeedForward(config, dtype=self.dtype_policy)

    @unconverted
    def call(
        self, x: tf.Tensor, real: tf.Tensor, turns: Rotations, training: bool | None = None
    ) -> tf.Tensor:
        x += self.attention(x, real, turns, training=training)
        return x + self.mlp(x, training=training)


class FinalNorm(ConfiguredLayer):
    """The norm after the last block."""

    def __init__(self, config: ModernBertConfig, **kwargs: Any) -> None:
        super().__init__("final", **kwargs)
        with self.own_scope():
            self.norm = self._norm(config)

    @unconverted
    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.norm(x)


class Pooler(ConfiguredLayer):
    """A dense layer and a norm. Every head starts with it, on a document's vector or a token's."""

    def __init__(self, config: ModernBertConfig, **kwargs: Any) -> None:
        super().__init__("pooler", **kwargs)
        width = config.hidden_size
        self.activation = get_activation(config.pooler_act)
        with self.own_scope():
            self.dense = self._dense(config, "dense", width, width, config.pooler_bias)
            self.norm = self._norm(config)

    @unconverted
    def call(self, x: tf.Tensor) -> tf.Tensor:
        activated = self.activation(self.dense(x))
        return self.norm(activated) if x.shape.rank == 3 else self.norm(activated[:, None])[:, 0]
