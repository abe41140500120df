"""BigBird's encoder: the two kinds of layer and their stack."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.model import head_size
from bigbird_ckpt.functional import primitives
from bigbird_ckpt.functional.arguments import ActivationLike, TensorLike
from bigbird_ckpt.layers.base import constructor_arguments, without_keras_mask
from bigbird_ckpt.models.bigbird.attention import MultiHeadedAttentionLayer
from bigbird_ckpt.models.bigbird.budgets import definite_policy
from bigbird_ckpt.models.bigbird.norm_shift import Shifted
from bigbird_ckpt.models.bigbird.stack import Stack
from bigbird_ckpt.models.bigbird.transformer import TransformerLayer
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.runtime.internals import unconverted
from bigbird_ckpt.recompute.tiling.tiles import Tensors


class EncoderLayer(TransformerLayer):
    """Self-attention and a feed-forward, each with dropout, a residual and a LayerNorm.

    Beyond Google's arguments:
        activation_dropout_prob: The dropout after the feed-forward's activation.
        tile_size: Compute and recompute this many tokens at a time. Results do not depend on it.
        attention_rules, max_position_embeddings: As in `MultiHeadedAttentionLayer`.
        skip_padding: Give zeros at padded positions. Tiles of padding then cost nothing.
    """

    def __init__(
        self,
        attention_type: str,
        hidden_size: int = 768,
        intermediate_size: int = 3072,
        intermediate_act_fn: ActivationLike = primitives.gelu,
        attention_probs_dropout_prob: float = 0.0,
        hidden_dropout_prob: float = 0.1,
        initializer_range: float = 0.02,
        num_attention_heads: int = 12,
        num_rand_blocks: int = 3,
        seq_length: int = 1024,
        block_size: int = 64,
        use_bias: bool = True,
        seed: int | None = None,
        name: str | None = None,
        *,
        layer_norm_epsilon: float = 1e-12,
        activation_dropout_prob: float = 0.0,
        attention_rules: str = "upstream",
        max_position_embeddings: int = 4096,
        skip_padding: bool = False,
        tile_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(constructor_arguments(locals()), name, **kwargs)
        with self.own_scope():
            attention = MultiHeadedAttentionLayer(
                attention_type,
                num_attention_heads,
                head_size(hidden_size, num_attention_heads),
                num_rand_blocks,
                *(seq_length, seq_length, block_size, block_size),
                attention_probs_dropout_prob,
                initializer_range,
                use_bias,
                seed,
                name="attention/self",
                attention_rules=attention_rules,
                max_position_embeddings=max_position_embeddings,
                dtype=self.dtype_policy,
            )
            self._add_parts(attention)

    @unconverted
    def call(
        self,
        layer_input: tf.Tensor,
        attention_mask: TensorLike | None = None,
        band_mask: TensorLike | None = None,
        from_mask: TensorLike | None = None,
        to_mask: TensorLike | None = None,
        input_blocked_mask: TensorLike | None = None,
        training: bool | None = None,
        recompute: LayerPlan | Shifted | None = None,
        mask: tf.Tensor | None = None,
        layer_input_mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Returns (batch, length, hidden size). `band_mask` adds nothing and is unused.

        Keras gives the input's own mask as `mask`, or beside other tensors as `layer_input_mask`.
        """
        mask = layer_input_mask if mask is None else mask
        self._check_input("The input", layer_input)
        masks = [attention_mask, band_mask, from_mask, to_mask, *[input_blocked_mask] * 2]
        constants = self.attn_layer.constants(
            layer_input, layer_input, masks, training, (mask, mask)
        )
        return self._run({"x": layer_input}, constants | self._seeds(training), recompute)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"seed": self.attn_layer.get_config()["seed"]}


@keras.saving.register_keras_serializable("bigbird_ckpt")
class PrenormEncoderLayer(EncoderLayer):
    """An encoder layer that normalizes the input of each part, as in Pegasus."""

    prenorm = True


@keras.saving.register_keras_serializable("bigbird_ckpt")
class PostnormEncoderLayer(EncoderLayer):
    """An encoder layer that normalizes the sum after each part, as in BERT."""

    prenorm = False
    norm_may_shift = True


@keras.saving.register_keras_serializable("bigbird_ckpt")
class EncoderStack(Stack):
    """`num_hidden_layers` encoder layers and one more LayerNorm, recomputed as `params` says."""

    def __init__(self, params: Mapping[str, Any], name: str = "encoder", **kwargs: Any) -> None:
        super().__init__(params, name, **kwargs)
        config, self.supports_masking = self.config, True
        self.policy = RecomputePolicy.from_params(params, [config.num_hidden_layers])
        layer_class = PrenormEncoderLayer if config.norm_type == "prenorm" else PostnormEncoderLayer
        with self.own_scope():
            self.encoder_layers = [
                layer_class(
                    config.attention_type,
                    config.hidden_size,
                    config.intermediate_size,
                    config.hidden_act,
                    config.attention_probs_dropout_prob,
                    config.hidden_dropout_prob,
                    config.initializer_range,
                    config.num_attention_heads,
                    config.num_rand_blocks,
                    config.max_encoder_length,
                    config.block_size,
                    config.use_bias,
                    seed=index,
                    name=f"layer_{index}",
                    layer_norm_epsilon=config.layer_norm_epsilon,
                    activation_dropout_prob=config.activation_dropout_prob,
                    attention_rules=config.attention_rules,
                    max_position_embeddings=config.max_position_embeddings,
                    skip_padding=config.skip_padding,
                    dtype=self.dtype_policy,
                )
                for index in range(config.num_hidden_layers)
            ]
            self.layer_norm = self._new_norm()

    @unconverted
    def call(
        self,
        encoder_inputs: tf.Tensor,
        encoder_inputs_mask: TensorLike | None = None,
        training: bool | None = None,
        policy: RecomputePolicy | None = None,
        mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Encodes (batch, length, hidden size). The mask is (batch, length), 1 for a real token.

        Without `encoder_inputs_mask`, the `mask` that Keras passes on with the input is used.
        """
        encoder_inputs = without_keras_mask(encoder_inputs, mask)
        encoder_inputs_mask = mask if encoder_inputs_mask is None else encoder_inputs_mask
        masks, real = {}, None
        if encoder_inputs_mask is not None:
            real = self._real_tokens("encoder_inputs_mask", encoder_inputs_mask, encoder_inputs)
            masks = {"from_mask": real[:, None, :, None], "to_mask": real[:, None, None, :]}
        policy = policy or definite_policy(
            self, lambda x: self(x, training=True), [encoder_inputs], training
        )
        layers, trains = self.encoder_layers, is_training({"training": training})

        def call(index: int, plan: LayerPlan | Shifted, x: tf.Tensor, masks: Tensors) -> tf.Tensor:
            return layers[index](x, **masks, training=training, recompute=plan)

        return self._run(layers, call, encoder_inputs, masks, policy, trains, real)
