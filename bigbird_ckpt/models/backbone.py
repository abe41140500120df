"""The interface between an architecture and everything that trains, stores or exports a model."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.flag_table import warn_of_near_misses
from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.layers.base import ScopedLayer, saved_params
from bigbird_ckpt.layers.lora import LoraConfig, add_adapter
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.recompute.runtime.internals import current_path, sublayers
from bigbird_ckpt.recompute.runtime.ranks import current_ranks


class Backbone(ScopedLayer, abc.ABC):
    """A model without a task's head: embeddings, and blocks that run under a recompute policy.

    A subclass makes all its weights in its constructor, within `self.own_scope(config.scope)`, and
    then calls `add_adapters`. An encoder's `call(input_ids, token_type_ids=None, training=None)`
    returns the output at each position and the pooled output. It treats `config.pad_id` as padding,
    and runs its blocks with `self.policy.apply`. Its dropout layers are `RecomputingDropout`s, so
    that micro-batches draw the masks of the whole batch.

    Layers are given by methods and never by properties, because Keras names the weights in a
    `.keras` file after the first attribute that leads to them.

    Args:
        params: The settings by name. Those that it lacks get their defaults.
        name: The layer's name. By default it is the setting `scope`.
        **kwargs: The arguments of a Keras layer, such as `dtype`.

    Attributes:
        config_class: The architecture's settings.
        has_decoder: Whether the class is an encoder and a decoder.
        splits_over_ranks: Whether tensor-parallel ranks can each hold a slice of its blocks.
        skips_padding: Whether tiled blocks leave out the tiles of padding by themselves. If not,
            the training step cuts the padding off a batch.
        pooler_starts_every_head: Whether heads that read each token pass it through `pooler` too.
        config: The settings that the model was built with.
        requested_length: The `max_encoder_length` that was given, before any rounding.
        params: The settings by name, with all other keys that it was given.
        lora: The settings of its adapters, or None if it has none.
        weight_scope: What the path of each of its weights starts with, such as `bert/`.
        pooler: The layer that makes the pooled output, if that has weights.

    Raises:
        ValueError: If a setting is out of range, or the settings do not go together.
    """

    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    has_decoder: ClassVar[bool] = False
    splits_over_ranks: ClassVar[bool] = False
    skips_padding: ClassVar[bool] = False
    pooler_starts_every_head: ClassVar[bool] = False
    pooler: Any = None

    def __init__(self, params: Params, name: str | None = None, **kwargs: Any) -> None:
        params = as_flags(params) | {"has_decoder": self.has_decoder}
        warn_of_near_misses(params)
        requested = self.config_class.from_params(params)
        config = requested.with_length_rules()
        super().__init__(name=name or config.scope, **kwargs)
        self._given_params = params | vars(requested)
        self.params = params | vars(config)
        self.config, self.requested_length = config, requested.max_encoder_length
        self.lora = LoraConfig.from_params(params)
        enclosing = f"{current_path()}/" if current_path() else ""
        self.weight_scope = f"{enclosing}{config.scope or self.scope_name}/"
        self._policy = RecomputePolicy.from_params(params, config.layer_counts)

    @abc.abstractmethod
    def embedding_layer(self) -> keras.layers.Layer:
        """Returns the layer with the weights before the first block.

        Its attribute `word_embeddings` is the table of words, (vocabulary size, hidden size).
        """

    @abc.abstractmethod
    def blocks(self) -> list[list[keras.layers.Layer]]:
        """Returns a list of the encoder's blocks, and one of any decoder's. Blocks may differ."""

    @abc.abstractmethod
    def lora_targets(self, block: keras.layers.Layer) -> Mapping[str, Sequence[keras.layers.Layer]]:
        """Returns a block's dense layers under those of `layers.lora.TARGETS` that it has.

        Each is a built `keras.layers.Dense`, or a `layers.base.Dense`.
        """

    @property
    def layer_counts(self) -> list[int]:
        """The number of blocks in each list of `blocks`."""
        return self.config.layer_counts

    @property
    def policy(self) -> RecomputePolicy:
        """It may be replaced at any time; a `tf.function` follows when it is traced again."""
        return self._policy

    @policy.setter
    def policy(self, policy: RecomputePolicy) -> None:
        self._follow(policy.for_stacks(self.layer_counts))
        self._policy = policy
        self._given_params = dict(self._given_params) | policy.to_params()

    def _follow(self, stack_policies: Sequence[RecomputePolicy]) -> None:
        """Hands each stack's part of a new policy to the sublayers that keep a copy of it."""

    def pooled(self, sequence: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """Applies `pooler` to the first token or to the mean of the `real` ones, as set."""
        if self.config.pooling == "first":
            return self.pooler(sequence[:, 0])
        shares = tf.cast(real, tf.float32)[:, None]
        shares /= tf.maximum(tf.reduce_sum(shares, 2, keepdims=True), 1)
        return self.pooler(tf.matmul(tf.cast(shares, sequence.dtype), sequence)[:, 0])

    def pooler_weights(self) -> list[keras.Variable]:
        """Returns the weights that the output at each position does not depend on."""
        return [] if self.pooler is None else self.pooler.weights

    def frozen_weights(self, num_frozen_layers: int | None) -> list[keras.Variable]:
        """Returns the weights that training leaves alone, under the setting of that name."""
        if num_frozen_layers is None:
            return []
        layers = [self.embedding_layer(), *self.blocks()[0][:num_frozen_layers]]
        return [weight for layer in layers for weight in layer.weights]

    def scale_pooler(self) -> None:
        """Prepares a pretrained pooler for a new classifier. By default it stays as it is."""

    def exported_config(self) -> ModelConfig:
        """Returns the config for `transformers`. Raises `ValueError` if that would disagree."""
        return self.config

    def add_adapters(self) -> None:
        """If the settings ask for LoRA, freezes all but the pooler and adds the adapters."""
        if (lora := self.lora) is None:
            return
        if current_ranks().size > 1:
            raise ValueError(
                "LoRA's adapters are not split over tensor-parallel ranks; use data parallelism "
                "alone, or leave --lora_rank out."
            )
        pooler_ids = set(map(id, self.pooler_weights()))
        for weight in self.weights:
            weight.trainable = weight.trainable and id(weight) in pooler_ids
        by_role = [self.lora_targets(block) for stack in self.blocks() for block in stack]
        chosen = {id(x) for roles in by_role for role in lora.targets for x in roles.get(role, ())}
        if not chosen:
            raise ValueError(f"The model has no {' or '.join(lora.targets)}; change lora_targets.")
        for layer in sublayers(self):
            if id(layer) in chosen:
                add_adapter(layer, lora)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"params": saved_params(self._given_params)}


def backbone_of(model: keras.layers.Layer) -> Backbone:
    """Returns the backbone that a model is or holds, or raises `ValueError`."""
    for layer in (model, *sublayers(model)):
        if isinstance(layer, Backbone):
            return layer
    raise ValueError(f"{model.name} holds no BertModel, TransformerModel or other backbone.")


def scope_of(model: keras.layers.Layer) -> str:
    """Returns the `weight_scope` of a model's only backbone, or raises `ValueError`."""
    backbones = [layer for layer in (model, *sublayers(model)) if isinstance(layer, Backbone)]
    if len(backbones) != 1:
        raise ValueError(
            f"The model holds {len(backbones)} BertModels, TransformerModels or other backbones; "
            "give exactly one."
        )
    return backbones[0].weight_scope
