"""What to recompute, as an immutable value."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan, Node, steps
from bigbird_ckpt.recompute.blocks.stacks import run_stack
from bigbird_ckpt.recompute.policies import policy_options
from bigbird_ckpt.recompute.policies.budgets import PolicyStep, planned_policy
from bigbird_ckpt.recompute.policies.formats import FORMAT_VERSION, check_version
from bigbird_ckpt.recompute.policies.layout import lay_out
from bigbird_ckpt.recompute.policies.policy_options import NAMES
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.backends import require_tensorflow
from bigbird_ckpt.recompute.tiling.tiles import check_tile_size

_GIVEN_MASK = "mask_for_layers"


@dataclasses.dataclass(frozen=True)
class RecomputePolicy:
    """How the layers of a stack are recomputed. With no argument, none is.

    Any argument turns recomputation on, tiled unless `granularity` or `modules` says otherwise.
    Each also takes the text of its flag. A policy cannot be changed, and its attributes are its
    arguments. Give it to `enable_recomputation` or to one of our models, or call its `apply`.

    Args:
        granularity: How much of a layer is recomputed. "full" runs the whole layer again in the
            backward pass, "tiled" also runs it a few positions at a time, and "selective" runs only
            its `modules` again. A tuple gives one of them, or None, for each layer.
        tile_size: The tokens in a tile. None leaves that to the device.
        modules: What "selective" recomputes: any of "core_attn" (the default), "mlp", "layernorm".
        method: "uniform" recomputes groups of `num_layers` layers, and keeps only each group's
            input. "block" recomputes only the first `num_layers` layers.
        num_layers: The number that `method` needs.
        nested_groups: The sizes of groups that are recomputed around all that, outermost first.
        offload: Whether the saved inputs wait in host memory, and not on the accelerator.
        memory_budget: The most step memory, as bytes or a size such as "500MiB", or "auto" for what
            is free. The planner then chooses the rest.

    Raises:
        ValueError: An argument is invalid, or two of them contradict each other.

    Example:
        >>> print(RecomputePolicy("full", method="uniform", num_layers=2))
        --recompute_granularity=full --recompute_method=uniform --recompute_num_layers=2
    """

    granularity: Any = None
    tile_size: int | None = None
    modules: Sequence[str] = ()
    method: str | None = None
    num_layers: int | None = None
    nested_groups: Sequence[int] = ()
    offload: bool = False
    memory_budget: int | str | None = None

    def __post_init__(self) -> None:
        options = policy_options.read(vars(self))
        policy_options.check(options)
        if "granularity" not in options and (implied := policy_options.granularities(options)):
            options["granularity"] = implied.pop()
        if "selective" in policy_options.granularities(options):
            named = options.get("modules", ["core_attn"])
            options["modules"] = tuple(m for m in policy_options.MODULES if m in named)
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, options.get(field.name, field.default))

    @classmethod
    def from_params(
        cls, params: Mapping[str, Any], layer_counts: Sequence[int] = ()
    ) -> "RecomputePolicy":
        """Reads the options in `params`, and checks them for stacks of these many layers."""
        params = policy_options.as_flags(params)
        options = policy_options.read({field: params.get(name) for field, name in NAMES.items()})
        cause = None
        selective = params.get("recompute_activations")
        if selective and options.setdefault("granularity", "selective") != "selective":
            cause = "recompute_activations means selective, but recompute_granularity differs"
        if not options and params.get("use_gradient_checkpointing"):
            options["granularity"] = "tiled"
        policy_options.check(options, layer_counts, cause)
        return cls(**options)

    @classmethod
    def for_each_layer(cls, granularity: str, tile_size: int | None) -> "RecomputePolicy":
        """Returns the policy for the two arguments that our wrappers take."""
        if granularity not in policy_options.GRANULARITIES:
            raise ValueError(
                f"granularity must be 'full', 'tiled' or 'selective', not {granularity!r}."
            )
        check_tile_size("tile_size", tile_size)
        if granularity != "tiled" and tile_size is not None:
            raise ValueError("tile_size has no effect unless granularity is 'tiled'.")
        return cls(granularity, tile_size)

    def to_params(self) -> dict[str, Any]:
        """Returns every recomputation key of `params`, so that it replaces another policy's."""
        options = self._options()
        flags = {name: policy_options.text(f, options.get(f)) for f, name in NAMES.items()}
        off = dict.fromkeys(["use_gradient_checkpointing", "recompute_activations"], False)
        return flags | off | {NAMES["offload"]: self.offload}

    @property
    def is_on(self) -> bool:
        """Whether anything is recomputed, or may be."""
        return bool(self.granularities - {None} or self.nested_groups or self.memory_budget)

    @property
    def granularities(self) -> set[str | None]:
        """The granularities in use."""
        return policy_options.granularities(self._options())

    @property
    def is_tiled(self) -> bool:
        """Whether any layer is tiled."""
        return "tiled" in self.granularities

    @property
    def layer_plan(self) -> LayerPlan | None:
        """How every layer runs, or None if that depends on its place or on a budget."""
        if self.method or self.nested_groups or self.memory_budget:
            return None
        return None if isinstance(self.granularity, tuple) else steps(self.schedule(1)[0])[0].plan

    def for_stacks(self, layer_counts: Sequence[int]) -> list["RecomputePolicy"]:
        """Returns each stack's part. A granularity per layer may list the stacks in a row."""
        policy_options.check(self._options(), layer_counts)
        policies, start = [], 0
        for count in layer_counts:
            each = self.granularity
            if isinstance(each, tuple) and len(each) == sum(layer_counts):
                each, start = each[start : start + count], start + count
            used = set(each) if isinstance(each, tuple) else {each}
            part = dataclasses.replace(
                self,
                granularity=each,
                tile_size=self.tile_size if "tiled" in used else None,
                modules=self.modules if "selective" in used else (),
                num_layers=self.num_layers and min(self.num_layers, count),
                nested_groups=[size for size in self.nested_groups if size < count],
                offload=self.offload and bool(any(used) or self.memory_budget),
            )
            policies.append(part)
        return policies

    def schedule(self, count: int, scatters: bool = False) -> tuple[Node, ...]:
        """Lays the policy out over `count` layers. With `scatters`, ranks share what is saved."""
        plans = [self._plan_of(index) for index in range(count)]
        uniform = self.num_layers if self.method == "uniform" and self.num_layers != 1 else None
        sizes = [*self.nested_groups, *filter(None, [uniform])]
        # Megatron's groups of full layers hold plain ones. Tiled layers stay tiled inside theirs.
        plain_inside = uniform is not None and self.granularity == "full"
        return lay_out(plans, sizes, plain_inside, self.offload, scatters)

    def _plan_of(self, index: int) -> LayerPlan:
        each = self.granularity
        granularity = each[index] if isinstance(each, tuple) else each
        if self.method == "block" and index >= (self.num_layers or 0):
            return LayerPlan()
        tile_size = self.tile_size if granularity == "tiled" else None
        modules = tuple(self.modules) if granularity == "selective" else ()
        return LayerPlan(granularity, tile_size, modules)

    def schedules(self, layer_counts: Sequence[int], scatters: bool) -> list[tuple[Node, ...]]:
        """Returns the schedule of each of several stacks."""
        pairs = zip(self.for_stacks(layer_counts), layer_counts, strict=True)
        return [policy.schedule(count, scatters) for policy, count in pairs]

    def with_offload(self, offload: bool) -> "RecomputePolicy":
        """Returns the policy with offloading, if that is asked for and it saves any input."""
        return dataclasses.replace(self, offload=offload and self.is_on)

    @internals.unconverted
    def apply(self, layers: Sequence[Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs `x = layer(x, *args, **kwargs)` for each Keras layer, recomputed as this says.

        Call it in a model's `call`, or on symbolic tensors to build a functional model.

        Args:
            layers: The stack, from its first layer to its last.
            x: The first layer's input.
            *args: Further arguments, which every layer gets.
            **kwargs: Keyword arguments, which every layer gets.

        Returns:
            The last layer's result.

        Raises:
            TypeError: `layers` is empty, or holds something else than Keras layers.
            ValueError: The policy does not suit this number of layers.
            BudgetError: No policy fits in `memory_budget`.

        Example:
            >>> layers = [keras.layers.Dense(8, "relu") for _ in range(6)]
            >>> policy = RecomputePolicy("full", method="uniform", num_layers=4)
            >>> tuple(policy.apply(layers, keras.ops.ones([2, 8]), training=True).shape)
            (2, 8)
        """
        layers = list(layers)
        require_tensorflow("RecomputePolicy.apply", *layers)
        if not layers or not all(isinstance(layer, keras.Layer) for layer in layers):
            raise TypeError(f"A policy needs a list of one or more Keras layers, not {layers!r}.")
        (policy,) = self.for_stacks([len(layers)])
        if any(isinstance(value, keras.KerasTensor) for value in tf.nest.flatten(x)):
            named = {_GIVEN_MASK if name == "mask" else name: a for name, a in kwargs.items()}
            return RecomputedLayers(layers, self)(x, *args, **named)
        training = is_training(kwargs)
        if self.memory_budget and (training or internals.is_recording()):
            policy = self._planned_for(layers, (x, args, kwargs))
        blocks = [Block.of(layer) for layer in layers]
        return run_stack(policy.schedule(len(layers)), blocks, x, args, kwargs, training)

    def _planned_for(self, layers: list[keras.Layer], arguments: Any) -> "RecomputePolicy":
        """Turns a budget into a definite policy for a call of `apply`."""
        arguments = tf.nest.map_structure(
            lambda a: tf.convert_to_tensor(a) if isinstance(a, np.ndarray) else a, arguments
        )

        def replaced(values: Iterable[Any]) -> Any:
            each = iter(values)
            return tf.nest.map_structure(lambda a: next(each) if tf.is_tensor(a) else a, arguments)

        def forward(policy: RecomputePolicy, tensors: list[tf.Tensor]) -> Any:
            x, args, kwargs = replaced(tensors)
            return policy.apply(layers, x, *args, **kwargs | {"training": True})

        tensors = filter(tf.is_tensor, tf.nest.flatten(arguments))
        sample = [tf.TensorSpec(x.shape, x.dtype) for x in tensors]
        if not all(layer.built for layer in layers):
            with tf.init_scope():
                x, args, kwargs = replaced(keras.KerasTensor(s.shape, s.dtype.name) for s in sample)
                for layer in layers:
                    x = internals.unrecorded_symbolic_call(layer, [x, *args], kwargs)
        weights = [weight for layer in layers for weight in layer.trainable_weights]
        step = PolicyStep(forward, weights, sample, RecomputePolicy)
        return planned_policy(layers[0], self, step, "memory_budget", tuple(map(id, layers)))

    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if policy_options.is_set(value)}

    def __str__(self) -> str:
        options = self._options()
        if self.modules == ("core_attn",):
            del options["modules"]
        return policy_options.command(options) or "no recomputation"


@keras.saving.register_keras_serializable("bigbird_ckpt")
class RecomputedLayers(internals.LayerWithoutScope):
    """Layers that run in a row under a policy: what `RecomputePolicy.apply` adds to a model.

    Args:
        layers: The stack. Its weights keep the paths that they would have without this layer.
        policy: How the stack is recomputed.
        **kwargs: The arguments of every Keras layer, such as `name`.

    Raises:
        ValueError: When it is called: the policy does not suit the number of layers.
        BudgetError: When it first trains: nothing fits the policy's `memory_budget`.

    Example:
        >>> stack = RecomputedLayers([keras.layers.Dense(8)], RecomputePolicy("full"))
        >>> tuple(stack(keras.ops.ones([2, 4])).shape)
        (2, 8)
    """

    def __init__(
        self, layers: Sequence[keras.Layer], policy: RecomputePolicy, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.layers = list(layers)
        self.policy = policy
        self.supports_masking = True
        self.built = True

    @internals.unconverted
    def call(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self.policy.apply(self.layers, x, *args, **_given(kwargs))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # the last layer has set it

    def compute_output_spec(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        for layer in self.layers:
            x = internals.unrecorded_symbolic_call(layer, [x, *args], _given(kwargs))
        return x

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "layers": [keras.saving.serialize_keras_object(layer) for layer in self.layers],
            "policy": self.policy.to_params(),
            "version": FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "RecomputedLayers":
        check_version(config.get("version"))
        layers = [keras.saving.deserialize_keras_object(layer) for layer in config["layers"]]
        return cls(layers, RecomputePolicy.from_params(config["policy"]), name=config["name"])


def _given(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Restores the user's `mask`. One that Keras adds is dropped: the input carries it too."""
    return {"mask" if n == _GIVEN_MASK else n: value for n, value in kwargs.items() if n != "mask"}
