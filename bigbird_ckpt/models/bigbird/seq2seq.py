"""The encoder-decoder model."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.functional import decoding
from bigbird_ckpt.functional.arguments import TensorLike
from bigbird_ckpt.functional.search_rules import SearchRules
from bigbird_ckpt.layers.base import within_length
from bigbird_ckpt.layers.token_ids import checked_ids
from bigbird_ckpt.models.bigbird.base import BigBirdModel
from bigbird_ckpt.models.bigbird.decoder import DecoderStack, create_self_attention_mask
from bigbird_ckpt.models.bigbird.embeddings import EmbeddingLayer, TiedTable
from bigbird_ckpt.models.bigbird.encoder import EncoderStack
from bigbird_ckpt.models.bigbird.stack import Stack
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.tiling.vocabulary_loss import vocabulary_loss


@keras.saving.register_keras_serializable("bigbird_ckpt")
class TransformerModel(BigBirdModel):
    """An encoder and a decoder that share their embeddings, which also score the output.

    Targets have up to `max_decoder_length` ids. To train with little memory use `token_losses`,
    and to write summaries `generate`. A call gives all the logits, as Google's model does.

    Args:
        params: The settings by their flags' names: those of `BertModel`, of the decoder, such as
            `max_decoder_length`, and of the search, such as `beam_size`.
        name: The layer's name. By default it is `params["scope"]`.
        **kwargs: The arguments of a Keras layer, such as `dtype`.

    Raises:
        ValueError: If a setting is out of range, or the settings do not go together. A call raises
            it for an input that is too long, and in training without targets.

    Example:
        >>> params = {"vocab_size": 50, "hidden_size": 24, "num_hidden_layers": 1}
        >>> model = TransformerModel(params | {"max_encoder_length": 32})
        >>> ids = tf.ones([2, 32], tf.int32)
        >>> (log_probs, logits, pred_ids), encoded = model(ids, ids[:, :7], training=True)
        >>> tuple(logits.shape)
        (2, 7, 50)
    """

    has_decoder = True

    def __init__(self, params: Params, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(params, name, **kwargs)
        config, dtype = self.config, self.dtype_policy
        if config.max_decoder_length > config.max_position_embeddings:
            raise ValueError(
                f"max_decoder_length ({config.max_decoder_length}) is more than "
                f"max_position_embeddings ({config.max_position_embeddings}). Raise the latter."
            )
        SearchRules.from_params(self.params)
        for_encoder, for_decoder = self._stack_params()
        with self.own_scope(config.scope):
            self.embeder = EmbeddingLayer(config, has_decoder=True, dtype=dtype)
            self.encoder = EncoderStack(for_encoder, dtype=dtype)
            self.decoder = DecoderStack(for_decoder, encoder=self.encoder, dtype=dtype)
            self.logits_bias = None
            if config.use_logits_bias:
                self.logits_bias = self.add_weight(
                    name="logits_bias",
                    shape=(config.vocab_size,),
                    initializer="zeros",
                    trainable=False,
                    autocast=False,
                )
        self.add_adapters()

    def blocks(self) -> list[list[keras.layers.Layer]]:
        return [*super().blocks(), list(self.decoder.decoder_layers)]

    def frozen_weights(self, num_frozen_layers: int | None) -> list[keras.Variable]:
        """A coupled decoder's layers are frozen with the encoder's.

        Pegasus, which Google's BigBird knows by its scope and its lack of biases, has fixed
        positions.
        """
        config, weights = self.config, super().frozen_weights(num_frozen_layers)
        if config.couple_encoder_decoder:
            coupled = self.blocks()[1][: num_frozen_layers or 0]
            weights += [weight for layer in coupled for weight in layer.weights]
        if config.scope == "pegasus" and not (config.use_bias or config.separate_decoder_positions):
            weights.append(self.embeder.position_embeddings)
        return weights

    @property
    def stacks(self) -> list[Stack]:
        return [self.encoder, self.decoder]

    def get_inputs_from_targets(
        self, targets: TensorLike, start_token_ids: TensorLike | int | None = None
    ) -> tf.Tensor:
        """Shifts each row right behind its start id, and keeps as many ids as the row had."""
        targets = checked_ids("target_ids", targets)
        if start_token_ids is None:
            start_token_ids = self.config.start_id
        starts = tf.zeros_like(targets[:, :1]) + tf.reshape(
            tf.cast(start_token_ids, tf.int32), [-1, 1]
        )
        counts = tf.reduce_sum(tf.cast(targets != self.config.pad_id, tf.int32), 1, keepdims=True)
        kept = tf.range(keras.ops.shape(targets)[1]) < counts
        return tf.where(kept, tf.concat([starts, targets[:, :-1]], 1), self.config.pad_id)

    @internals.unconverted
    def call(
        self,
        input_ids: tf.Tensor,
        target_ids: TensorLike | None = None,
        training: bool | None = None,
    ) -> tuple[tuple[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]:
        """Returns `((log_probs, logits, pred_ids), encoder output)`.

        The first two are teacher-forced, on `target_ids` or else on `pred_ids`. Those are the
        likeliest ids in training, and otherwise what `generate` gives.
        """
        if training and target_ids is None:
            raise ValueError("Training needs target_ids. To predict, call with training=False.")
        words = TiedTable(self.embeder.word_embeddings)
        encoded, real, policy = self._encode(input_ids, target_ids, words, training)
        predicted = None if training else self._search(encoded, real)
        targets = checked_ids("target_ids", predicted if target_ids is None else target_ids)
        hidden = self._decode(targets, encoded, real, words, training, policy)
        logits = decoding.logits(words.for_scores, hidden, self._bias())
        chosen = tf.gather(logits, targets, batch_dims=2) - tf.reduce_logsumexp(logits, -1)
        log_probs = tf.where(targets == self.config.pad_id, tf.zeros([], chosen.dtype), chosen)
        if predicted is None:
            predicted = tf.argmax(logits, -1, tf.int32)
        return (log_probs, logits, predicted), encoded

    @internals.unconverted
    def hidden_states(
        self,
        input_ids: TensorLike,
        target_ids: TensorLike,
        training: bool | None = None,
        words: TiedTable | None = None,
    ) -> tf.Tensor:
        """Returns the decoder's teacher-forced output, (batch, target length, hidden size)."""
        encoded, real, policy = self._encode(input_ids, target_ids, words, training)
        return self._decode(target_ids, encoded, real, words, training, policy)

    @internals.unconverted
    def token_losses(
        self,
        input_ids: TensorLike,
        target_ids: TensorLike,
        label_smoothing: float = 0.0,
        training: bool | None = None,
    ) -> tf.Tensor:
        """Returns each target's cross-entropy, 0 at padding. It never holds all the logits."""
        words, targets = (
            TiedTable(self.embeder.word_embeddings),
            checked_ids("target_ids", target_ids),
        )
        hidden = self.hidden_states(input_ids, targets, training, words)
        losses = vocabulary_loss(hidden, words.for_scores, targets, self._bias(), label_smoothing)
        return tf.where(targets == self.config.pad_id, tf.zeros([], losses.dtype), losses)

    @internals.unconverted
    def generate(self, input_ids: TensorLike) -> tf.Tensor:
        """Returns int32 (batch, `max_decoder_length`), with only padding after the end id.

        The search is greedy if `params["beam_size"]` is 1, and otherwise a beam search. It reads
        the keys that `SearchRules` lists anew at each call.
        """
        with internals.stop_recording():
            return self._search(*self._encode(input_ids, None, None, False)[:2])

    def _bias(self) -> tf.Tensor | None:
        return None if self.logits_bias is None else internals.stored_value(self.logits_bias)

    def _encode(
        self,
        input_ids: TensorLike,
        targets: TensorLike | None,
        words: TiedTable | None,
        training: bool | None,
    ) -> tuple[tf.Tensor, tf.Tensor, RecomputePolicy | None]:
        """Returns the encoder's output, the mask of its real tokens, and the decoder's policy."""
        ids = self._filled(input_ids, self.config.pad_id)
        unknown = tf.TensorSpec([None, None], tf.int32)
        policies = self._stack_policies(
            lambda x, y: self.token_losses(x, y, training=True),
            [ids, unknown if targets is None else checked_ids("target_ids", targets)],
            training,
        )
        embedded, real = (
            self.embeder(ids, training=training, words=words),
            ids != self.config.pad_id,
        )
        return (
            self.encoder(embedded, real, training=training, policy=policies[0]),
            real,
            policies[1],
        )

    def _decode(
        self,
        targets: TensorLike,
        encoded: tf.Tensor,
        real: tf.Tensor,
        words: TiedTable | None,
        training: bool | None,
        policy: RecomputePolicy | None,
    ) -> tf.Tensor:
        ids = self.get_inputs_from_targets(targets)
        if not ids.shape[:1].is_compatible_with(encoded.shape[:1]):
            raise ValueError(
                f"target_ids has {ids.shape[0]} rows, but input_ids {encoded.shape[0]}."
            )
        ids = within_length(ids, self.config.max_decoder_length, "max_decoder_length")
        causal = create_self_attention_mask(keras.ops.shape(ids)[1]) > 0
        embedded = self.embeder(ids, training=training, words=words, for_decoder=True)
        return self.decoder(embedded, causal, encoded, real, training=training, policy=policy)

    def _search(self, encoded: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        layers, embeder = self.decoder.decoder_layers, self.embeder
        rules = SearchRules.from_params(self.params)
        spec = decoding.SearchSpec(
            layers[0].spec,
            embeder.scale,
            self.config.max_decoder_length,
            dataclasses.replace(rules, alpha=0.0),
            *(self.config.start_id, self.config.end_id, self.config.pad_id),
        )
        with internals.stop_recording():
            outer = {"words": internals.stored_value(embeder.word_embeddings)}
            outer |= {"positions": embeder.positions(for_decoder=True)}
            outer |= {} if self.logits_bias is None else {"bias": self._bias()}
            outer |= self.decoder.layer_norm.tensors("norm") | {
                "alpha": tf.constant(float(rules.alpha))
            }
            weights = [
                {
                    name: w if "norm/" in name else tf.cast(w, encoded.dtype)
                    for name, w in tensors.items()
                }
                for tensors in (layer.tensors() for layer in layers)
            ]
            arguments = tf.nest.map_structure(tf.stop_gradient, (outer, weights, encoded, real))
            return decoding.compiled_search(spec)(*arguments)

    def compute_output_spec(
        self,
        input_ids: keras.KerasTensor,
        target_ids: keras.KerasTensor | None = None,
        *_: object,
        **__: object,
    ) -> tuple[tuple[keras.KerasTensor, ...], keras.KerasTensor]:
        batch, most = input_ids.shape[0], self.config.max_decoder_length
        length = most if target_ids is None else target_ids.shape[1]
        dtype = "float64" if self.compute_dtype == "float64" else "float32"
        log_probs = keras.KerasTensor((batch, length), dtype)
        logits = keras.KerasTensor((batch, length, self.config.vocab_size), dtype)
        predicted = keras.KerasTensor((batch, most if length == most else None), "int32")
        return (log_probs, logits, predicted), self._sequence_spec(input_ids)
