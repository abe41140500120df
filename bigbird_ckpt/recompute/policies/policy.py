"""What to recompute, as an immutable value."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from bigbird_ckpt.recompute.policies import policy_options
from bigbird_ckpt.recompute.policies.policy_options import NAMES


@dataclasses.dataclass(frozen=True)
class RecomputePolicy:
    """How the layers of a stack are recomputed. With no argument, none is.

    Any argument turns recomputation on, tiled unless `granularity` or `modules` says otherwise.
    Each also takes the text of its flag. Contradictions raise `ValueError`.

    Attributes:
        granularity: "tiled", "full" or "selective", or a tuple with one of them or None per layer.
        tile_size: Tokens in a tile. None leaves that to the device.
        modules: What "selective" recomputes: "core_attn" (the default), "mlp", "layernorm".
        method: "uniform" for groups of `num_layers` layers, "block" for only the first ones.
        num_layers: The number that `method` needs.
        nested_groups: Sizes of groups that are recomputed around all that, outermost first.
        offload: Keep the saved inputs in host memory.
        memory_budget: Bytes of step memory, or "auto". The planner then chooses the rest.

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
    _run_layers: ClassVar["StackRunner"]

    def __post_init__(self) -> None:
        options = policy_options.read(vars(self))
        policy_options.check(options)
        if "granularity" not in options and (implied := policy_options.kinds(options)):
            options["granularity"] = implied.pop()
        if "selective" in policy_options.kinds(options):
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

    def to_params(self) -> dict[str, Any]:
        """Returns every recomputation key of `params`, so that it replaces another policy's."""
        options = self._options()
        own = {name: policy_options.text(f, options.get(f)) for f, name in NAMES.items()}
        off = dict.fromkeys(["use_gradient_checkpointing", "recompute_activations"], False)
        return own | off | {NAMES["offload"]: self.offload}

    @property
    def is_on(self) -> bool:
        """Whether anything is recomputed, or may be."""
        return bool(self.kinds - {None} or self.nested_groups or self.memory_budget)

    @property
    def kinds(self) -> set[str | None]:
        """The granularities in use."""
        return policy_options.kinds(self._options())

    @property
    def is_tiled(self) -> bool:
        """Whether any layer is tiled."""
        return "tiled" in self.kinds

    def for_stacks(self, layer_counts: Sequence[int]) -> list["RecomputePolicy"]:
        """Returns each stack's part. A granularity per layer may list the stacks in a row."""
        options = self._options()
        policy_options.check(options, layer_counts)
        parts, start = [], 0
        for count in layer_counts:
            own = dict(options)
            if isinstance(self.granularity, tuple) and len(self.granularity) == sum(layer_counts):
                own["granularity"], start = self.granularity[start : start + count], start + count
                for name, kind in (("modules", "selective"), ("tile_size", "tiled")):
                    own[name] = own.get(name) if kind in own["granularity"] else None
                own["offload"] = self.offload and any(own["granularity"])
            own["num_layers"] = self.num_layers and min(self.num_layers, count)
            own["nested_groups"] = [size for size in self.nested_groups if size < count]
            parts.append(RecomputePolicy(**own))
        return parts

    def apply(self, layers: Sequence[Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs `x = layer(x, *args, **kwargs)` for each Keras layer, recomputed as this says.

        Call it in a model's `call`, or on symbolic tensors to build a functional model.

        Example:
            >>> import keras
            >>> layers = [keras.layers.Dense(8, "relu") for _ in range(6)]
            >>> policy = RecomputePolicy("full", method="uniform", num_layers=4)
            >>> tuple(policy.apply(layers, keras.ops.ones([2, 8]), training=True).shape)
            (2, 8)
        """
        return RecomputePolicy._run_layers(self, list(layers), x, args, kwargs)

    @staticmethod
    def carried_out_by(runner: "StackRunner") -> "StackRunner":
        """Registers the function behind `apply`, which may need the planner for a budget."""
        RecomputePolicy._run_layers = runner
        return runner

    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if policy_options.is_set(value)}

    def __str__(self) -> str:
        options = self._options()
        if self.modules == ("core_attn",):
            del options["modules"]
        return policy_options.command(options) or "no recomputation"


# runner(policy, layers, x, args, kwargs)
StackRunner = Callable[[RecomputePolicy, list[Any], Any, Sequence[Any], dict[str, Any]], Any]
