"""BigBird's decoder: the two kinds of layer and their stack."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.model import head_size
from bigbird_ckpt.functional import decoding, primitives
from bigbird_ckpt.functional.arguments import ActivationLike, Index, TensorLike
from bigbird_ckpt.functional.layer_math import CROSS, LayerSpec, prefixed
from bigbird_ckpt.layers.base import constructor_arguments, without_keras_mask
from bigbird_ckpt.models.bigbird.attention import MultiHeadedAttentionLayer
from bigbird_ckpt.models.bigbird.budgets import definite_policy
from bigbird_ckpt.models.bigbird.caches import TakesCache, callers_cache
from bigbird_ckpt.models.bigbird.encoder import EncoderStack
from bigbird_ckpt.models.bigbird.norm_shift import Shifted
from bigbird_ckpt.models.bigbird.stack import Stack
from bigbird_ckpt.models.bigbird.transformer import TransformerLayer
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.blocks.stacks import accumulating_gradient
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.recompute.runtime.internals import unconverted
from bigbird_ckpt.recompute.runtime.placement import for_device
from bigbird_ckpt.recompute.tiling.tiles import Tensors

# What every layer reads: the encoder's output, the causal mask and the encoder's mask.
_Context = tuple[tf.Tensor, TensorLike | None, TensorLike | None]


def create_self_attention_mask(length: Index) -> tf.Tensor:
    """Returns float32 (1, 1, length, length), with ones on and below the diagonal."""
    places = for_device(tf.range(length))
    return tf.cast(places[:, None] >= places, tf.float32)[None, None]


class DecoderLayer(TakesCache, TransformerLayer):
    """Self-attention, cross-attention and a feed-forward.

    Beyond Google's arguments:
        activation_dropout_prob: The dropout after the feed-forward's activation.
        tile_size: Compute and recompute this many tokens at a time. Results do not depend on it.
        twin: An encoder layer whose self-attention and feed-forward weights this one shares.
    """

    def __init__(
        self,
        hidden_size: int = 768,
        intermediate_size: int = 3072,
        intermediate_act_fn: ActivationLike = primitives.gelu,
        attention_probs_dropout_prob: float = 0.0,
        hidden_dropout_prob: float = 0.1,
        initializer_range: float = 0.02,
        num_attention_heads: int = 12,
        use_bias: bool = True,
        name: str | None = None,
        *,
        layer_norm_epsilon: float = 1e-12,
        activation_dropout_prob: float = 0.0,
        tile_size: int | None = None,
        twin: TransformerLayer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(constructor_arguments(locals()), name, **kwargs)

        def attention(
            path: str, twin: MultiHeadedAttentionLayer | None = None
        ) -> MultiHeadedAttentionLayer:
            return MultiHeadedAttentionLayer(
                "original_full",
                num_attention_heads,
                head_size(hidden_size, num_attention_heads),
                attention_probs_dropout_prob=attention_probs_dropout_prob,
                initializer_range=initializer_range,
                use_bias=use_bias,
                seed=0,
                name=path,
                twin=twin,
                dtype=self.dtype_policy,
            )

        with self.own_scope():
            self._add_parts(attention("attention/self", twin.attn_layer if twin else None), twin)
            self.cross_attn_layer = attention("attention/encdec")
            self.cross_projection_layer = self._dense(
                "attention/encdec_output", hidden_size, hidden_size, use_bias
            )
            self.cross_layer_norm = self._norm("attention/encdec", "attention/encdec_output")
            self.cross_dropout = self._dropout("cross_dropout")

    @property
    def spec(self) -> LayerSpec:
        return dataclasses.replace(super().spec, cross=self.cross_attn_layer.spec)

    def tensors(self) -> Tensors:
        cross = (
            self.cross_attn_layer.tensors()
            | self.cross_projection_layer.tensors("projection")
            | self.cross_layer_norm.tensors("norm")
        )
        return super().tensors() | prefixed(CROSS, cross)

    def _dropouts(self) -> dict[str, RecomputingDropout]:
        return super()._dropouts() | {CROSS: self.cross_dropout}

    @unconverted
    def call(
        self,
        layer_input: tf.Tensor,
        encoder_outputs: tf.Tensor,
        self_attention_mask: TensorLike | None = None,
        attention_mask: TensorLike | None = None,
        cache: Tensors | None = None,
        decode_i: Index | None = None,
        training: bool | None = None,
        recompute: LayerPlan | Shifted | None = None,
        layer_input_mask: tf.Tensor | None = None,
        encoder_outputs_mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Returns (batch, length, hidden size).

        `attention_mask` is the encoder's, (batch, 1, 1, its length). With a `cache`, as
        `DecoderStack` describes it, nothing is recomputed. Keras fills in the last two arguments
        if the inputs carry masks.
        """
        self._check_input("layer_input", layer_input)
        self._check_input("encoder_outputs", encoder_outputs)
        cache = callers_cache(cache, decode_i)
        keys = layer_input if cache is None else tf.transpose(cache["k"], [0, 2, 1, 3])
        cross_masks = [attention_mask]
        if attention_mask is not None and attention_mask.shape[1:3] == [1, 1]:
            cross_masks = [None, None, None, attention_mask]
        key_mask = layer_input_mask if cache is None else None
        constants = (
            self.attn_layer.constants(
                layer_input, keys, [self_attention_mask], training, (None, key_mask)
            )
            | prefixed(
                CROSS,
                self.cross_attn_layer.constants(
                    layer_input,
                    encoder_outputs,
                    cross_masks,
                    training,
                    (None, encoder_outputs_mask),
                ),
            )
            | self._seeds(training)
        )
        if cache is None:
            return self._run({"x": layer_input, "source": encoder_outputs}, constants, recompute)
        weights = self.tensors()
        memory = cache | decoding.cross_cache(self.spec, weights, encoder_outputs)
        output, updated = decoding.cached_layer(
            self.spec, layer_input, weights | constants, memory, decode_i
        )
        cache |= updated
        return output


@keras.saving.register_keras_serializable("bigbird_ckpt")
class PrenormDecoderLayer(DecoderLayer):
    """A decoder layer that normalizes the input of each part, as in Pegasus."""

    prenorm = True


@keras.saving.register_keras_serializable("bigbird_ckpt")
class PostnormDecoderLayer(DecoderLayer):
    """A decoder layer that normalizes the sum after each part, as in BERT."""

    prenorm = False
    norm_may_shift = True


@keras.saving.register_keras_serializable("bigbird_ckpt")
class DecoderStack(TakesCache, Stack):
    """`num_decoder_layers` decoder layers, by default `num_hidden_layers`, and a LayerNorm.

    With `couple_encoder_decoder` its weights are named as the encoder's, and those of the given
    `encoder` are shared.
    """

    def __init__(
        self,
        params: Mapping[str, Any],
        name: str = "decoder",
        *,
        encoder: EncoderStack | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, name, **kwargs)
        config, self.supports_masking = self.config, True
        coupled = config.couple_encoder_decoder
        twins = list(encoder.encoder_layers) if coupled and encoder is not None else []
        layer_class = PrenormDecoderLayer if config.norm_type == "prenorm" else PostnormDecoderLayer
        self.policy = RecomputePolicy.from_params(params, [config.decoder_layers])
        with self.own_scope("encoder" if coupled and name == "decoder" else name):
            self.decoder_layers = [
                layer_class(
                    config.hidden_size,
                    config.intermediate_size,
                    config.hidden_act,
                    config.attention_probs_dropout_prob,
                    config.hidden_dropout_prob,
                    config.initializer_range,
                    config.num_attention_heads,
                    config.use_bias,
                    name=f"layer_{index}",
                    layer_norm_epsilon=config.layer_norm_epsilon,
                    activation_dropout_prob=config.activation_dropout_prob,
                    twin=twins[index] if index < len(twins) else None,
                    dtype=self.dtype_policy,
                )
                for index in range(config.decoder_layers)
            ]
            self.layer_norm = encoder.layer_norm if encoder and twins else self._new_norm()

    def _trial_call(self, encoded: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        causal = tf.linalg.band_part(tf.ones([1, 1, x.shape[1], x.shape[1]]), -1, 0) > 0
        return self(x, causal, encoded, training=True)

    @unconverted
    def call(
        self,
        decoder_inputs: tf.Tensor,
        self_attention_mask: TensorLike | None,
        encoder_outputs: tf.Tensor,
        encoder_mask: TensorLike | None = None,
        cache: dict[str, Tensors] | None = None,
        decode_i: Index | None = None,
        training: bool | None = None,
        policy: RecomputePolicy | None = None,
        decoder_inputs_mask: tf.Tensor | None = None,
        encoder_outputs_mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Decodes (batch, length, hidden size). `encoder_mask` is (batch, encoder's length).

        `cache` maps `layer_<i>` to a dictionary whose `k` and `v` are (batch, heads, length, head
        size), zero at first. The input is then the position `decode_i`, the mask is that row of
        the causal mask, and the dictionaries are changed in place. As in Google's BigBird it holds
        no cross-attention; `TransformerModel.generate` caches that too.

        Keras fills in the last two arguments if the inputs carry masks.
        """
        decoder_inputs = without_keras_mask(decoder_inputs, decoder_inputs_mask)
        encoder_outputs = without_keras_mask(encoder_outputs, encoder_outputs_mask)
        encoder_mask = encoder_outputs_mask if encoder_mask is None else encoder_mask
        if decoder_inputs_mask is not None and cache is None:
            allowed = True if self_attention_mask is None else tf.cast(self_attention_mask, tf.bool)
            self_attention_mask = tf.cast(decoder_inputs_mask, tf.bool)[:, None, None] & allowed
        if encoder_mask is not None:
            real = self._real_tokens("encoder_mask", encoder_mask, encoder_outputs)
            encoder_mask = real[:, None, None, :]
        caches = callers_cache(cache, decode_i)
        if caches is not None:
            policy = RecomputePolicy()
        policy = policy or definite_policy(
            self, self._trial_call, [encoder_outputs, decoder_inputs], training
        )
        layers, trains = self.decoder_layers, is_training({"training": training})

        def call(
            index: int, plan: LayerPlan | Shifted, x: tf.Tensor, context: _Context
        ) -> tf.Tensor:
            layer_cache = None if caches is None else caches[f"layer_{index}"]
            return layers[index](
                x, *context, cache=layer_cache, decode_i=decode_i, training=training, recompute=plan
            )

        def relay(context: _Context) -> _Context:
            return accumulating_gradient(context[0]), *context[1:]

        context = (encoder_outputs, self_attention_mask, encoder_mask)
        return self._run(layers, call, decoder_inputs, context, policy, trains, relay=relay)
