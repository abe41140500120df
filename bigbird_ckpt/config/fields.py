"""How a setting is declared: as a field of a frozen dataclass, made by `setting`."""

import dataclasses
import enum
import functools
import math
import numbers
import types
import typing
from collections.abc import Mapping
from typing import Any, Self

Params = Mapping[str, Any]  # values by their settings' names, as Google's BigBird passes them


class Resume(enum.Enum):
    """What happens to a setting when a stored run is opened again.

    A value that the user gives always stands. The members say when the stored value is taken
    otherwise, and what a value does that differs from the stored one.

    Attributes:
        FIXED: It decides what the weights are. It is always taken, and a change is refused.
        KEPT: It decides what the model computes. It is always taken, and a change warns.
        OPTIMIZER: It decides the optimizer's state. It is taken, and training refuses a change.
        SCHEDULE: As `TRAINING`, and all workers of a run must agree on it.
        TRAINING: It is taken. Training warns of a change, and a run that has ended refuses one.
        FREE: It is taken, and a change needs no warning.
        MEMORY: As `FREE`, but it is not taken if any `MEMORY` or `BUDGET` setting is given.
        BUDGET: It describes the machine, and is never taken.
        UNSTORED: It describes one command, and is never taken.
    """

    FIXED = enum.auto()
    KEPT = enum.auto()
    OPTIMIZER = enum.auto()
    SCHEDULE = enum.auto()
    TRAINING = enum.auto()
    FREE = enum.auto()
    MEMORY = enum.auto()
    BUDGET = enum.auto()
    UNSTORED = enum.auto()


class Inherit(enum.Enum):
    """Whether a new model takes a setting from the weights that it starts from.

    Attributes:
        NEVER: It does not.
        SAME_TASK: It does if those were trained for the same task, and the user gives no value.
        ALWAYS: It does if the user gives no value.
        REQUIRED: It does, and another value is refused, because the weights would not fit.
    """

    NEVER = enum.auto()
    SAME_TASK = enum.auto()
    ALWAYS = enum.auto()
    REQUIRED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Setting:
    """One setting as data.

    Attributes:
        value_type: The type of its flag's values.
        choices, low, high: The values that it takes, or their bounds.
        is_flag: Whether the command line has it. Others come from a model's files or from the data.
        model_default: Its value in a model whose `params` lack it, if that is not `default`.
        fine_tuning_default: Its default in a run with `num_train_epochs`, if that is not `default`.
        is_fitted: Whether a new run fits it to the other settings, unless the user gives it.
    """

    name: str
    default: Any
    help: str
    value_type: type = str
    choices: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None
    resume: Resume = Resume.UNSTORED
    inherit: Inherit = Inherit.NEVER
    is_flag: bool = True
    model_default: Any = None
    fine_tuning_default: Any = None
    is_fitted: bool = False

    def check(self, value: Any) -> None:
        """Raises `ValueError` for a number, truth value or choice that its flag would refuse."""
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        is_in_range = isinstance(value, numbers.Real) and low <= float(value) <= high
        bounds = "" if self.low is None else f" from {self.low}"
        bounds += "" if self.high is None else f" to {self.high}"
        if value is None and self.default is None:
            return
        if self.choices:
            # `early_stopping` has the choices "false" and "true".
            is_valid = (str(value).lower() if isinstance(value, bool) else value) in self.choices
            wanted = f"one of {', '.join(self.choices)}"
        elif self.value_type is bool:
            is_valid, wanted = value in (False, True), "True or False"
        elif self.value_type is int:
            is_valid = is_in_range and isinstance(value, numbers.Integral)
            wanted = f"a whole number{bounds}"
        elif self.value_type is float:
            is_valid, wanted = is_in_range and math.isfinite(value), f"a finite number{bounds}"
        else:
            return
        if not is_valid:
            raise ValueError(f"{self.name} must be {wanted}, not {value!r}.")


def setting(
    default: Any,
    help: str,
    resume: Resume = Resume.UNSTORED,
    inherit: Inherit = Inherit.NEVER,
    **options: Any,
) -> Any:
    """Declares a field of a `SettingGroup`. The field gives the setting its name and its type.

    Args:
        default: The value where none is given.
        help: What it does, for `--help`.
        resume: What happens to it when a run is resumed.
        inherit: Whether it is taken from the starting weights.
        **options: Further attributes of `Setting`.

    Example:
        >>> class Rotary(SettingGroup):
        ...     base: float = setting(1e4, "Base of the wavelengths.", Resume.FIXED, low=1)
        >>> Rotary.from_params({"base": 500.0, "seed": 1})
        Rotary(base=500.0)
    """
    declared = Setting("", default, help, resume=resume, inherit=inherit, **options)
    return dataclasses.field(default=default, metadata={"setting": declared})


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class SettingGroup:
    """The base of a group of settings. Each subclass becomes a frozen dataclass."""

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Setting]:
        """Returns the group's settings by name."""
        return {
            field.name: dataclasses.replace(
                field.metadata["setting"], name=field.name, value_type=_flag_type(field.type)
            )
            for field in dataclasses.fields(cls)
        }

    @classmethod
    def from_params(cls, params: Params) -> Self:
        """Picks the group's settings out of `params`. Those that it lacks get their defaults."""
        return cls(**{name: params[name] for name in cls.declared() if name in params})

    def check_values(self) -> None:
        """Raises `ValueError` for a value that its setting does not take."""
        for name, declared in self.declared().items():
            declared.check(getattr(self, name))


def _flag_type(annotation: Any) -> type:
    """A union's first member is the one that a command line can give."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation
