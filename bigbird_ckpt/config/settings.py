"""All the settings of a run, as one frozen value."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.flag_table import DERIVED, GIVEN
from bigbird_ckpt.config.model import BigBirdConfig, DecoderSettings
from bigbird_ckpt.config.presets import PRESET, with_presets
from bigbird_ckpt.config.run import (
    DataSettings,
    DeviceSettings,
    MemorySettings,
    OptimizerSettings,
    RunSettings,
)
from bigbird_ckpt.config.task_table import task_entry
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

TOKENS_IN_A_PASS = 1024  # enough to keep a CPU's matrix products at full speed

_Group = TypeVar("_Group")


def _group(read: Callable[[Params], _Group]) -> functools.cached_property[_Group]:
    return functools.cached_property(lambda settings: read(settings.params))


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything that decides a run, in typed groups, and who decided it.

    A group is made and checked when it is first read. So settings that do not go together yet, such
    as a number of heads before the starting weights have given the width, can still be completed.

    Attributes:
        task: The name of the task.
        params: The read-only form in which checkpoints store the settings and models take them,
            since that is Google's interface. It also keeps any keys of the user's own.
    """

    task: str
    params: Params

    model = _group(model_config)
    policy = _group(RecomputePolicy.from_params)
    data = _group(DataSettings.from_params)
    optimizer = _group(OptimizerSettings.from_params)
    memory = _group(MemorySettings.from_params)
    devices = _group(DeviceSettings.from_params)
    run = _group(RunSettings.from_params)

    @classmethod
    def from_params(cls, params: Params, task: str) -> Self:
        """Settings that `params` lacks get the defaults of `task`."""
        of_task = {"has_decoder": task_entry(task).has_decoder}
        return cls(task, types.MappingProxyType(flag_table.defaults(task) | dict(params) | of_task))

    @classmethod
    def from_flags(cls, flags: Params, task: str) -> Self:
        """Takes a user's flags, notes which of them were chosen, and adds a launcher's presets."""
        return cls.from_params(
            with_presets(task, flag_table.completed(task, as_flags(flags))), task
        )

    @property
    def decoder(self) -> DecoderSettings | None:
        """Only a summarizer has these, and a run that was given the flags of all tasks."""
        return DecoderSettings.from_params(self.params) if "start_id" in self.params else None

    @property
    def given(self) -> frozenset[str]:
        """The names of the settings that the user or a launcher gave."""
        return self._names(GIVEN)

    @property
    def chosen(self) -> frozenset[str]:
        """The names of the settings that the user gave."""
        return self.given - self._names(PRESET)

    @property
    def derived(self) -> frozenset[str]:
        """The names of the settings that were filled in, which a resumed run takes over."""
        return self._names(DERIVED)

    def replace(self, **changes: Any) -> Self:
        """Returns other values for some settings. Raises `TypeError` for a name that is none."""
        changed = self._updated(changes)
        known = RunSettings.declared() | DataSettings.declared() | BigBirdConfig.declared()
        for name in changes.keys() - self.params.keys() - known.keys():
            if name not in flag_table.settings_of(None, changed.params):
                raise TypeError(f"There is no setting {name!r}.")
        return changed

    def with_derived(self, **values: Any) -> Self:
        """Fills settings in, and notes that a resumed run needs them too."""
        return self.replace(**values)._updated({DERIVED: sorted({*self.derived, *values})})

    def with_defaults(self, **values: Any) -> Self:
        """Does `with_derived` for those of the settings that were not given."""
        return self.with_derived(
            **{name: values[name] for name in values if name not in self.given}
        )

    def with_given(self, names: Iterable[str]) -> Self:
        """Has exactly these settings count as given."""
        return self._updated({GIVEN: sorted(set(names))})

    def without_presets(self, names: Iterable[str]) -> Self:
        """Gives those of these settings that a launcher gave their defaults again."""
        dropped, usual = self._names(PRESET) & set(names), flag_table.defaults(self.task)
        lists = {key: sorted(self._names(key) - dropped) for key in (GIVEN, PRESET)}
        return self._updated({name: usual[name] for name in dropped} | lists)

    def _names(self, key: str) -> frozenset[str]:
        return frozenset(self.params.get(key, ()))

    def _updated(self, entries: Params) -> Self:
        return self.from_params({**self.params, **entries}, self.task)

    @property
    def micro_batch_size(self) -> int:
        """The number of examples, or of their windows, in one forward and backward pass.

        Windows seldom fill their last pass. A CPU gains nothing from large passes, so there they
        are small by default, and waste little.
        """
        whole, size = self.optimizer.train_batch_size, self.memory.micro_batch_size
        if not size and self.data.has_long_documents and not has_accelerator():
            size = max(TOKENS_IN_A_PASS // self.data.max_encoder_length, 1)
        return min(size or whole, whole)

    @property
    def takes_one_pass(self) -> bool:
        """Whether every update comes from a single forward and backward pass."""
        batch_size = self.optimizer.train_batch_size * self.optimizer.gradient_accumulation_steps
        return batch_size == self.micro_batch_size and not self.data.has_long_documents

    @property
    def compiles_whole_step(self) -> bool:
        """Tiled layers compile themselves. Budgets, offloading and ranks work only outside XLA."""
        if self.memory.jit_compile is not None:
            return self.memory.jit_compile
        policy, is_split = self.policy, self.devices.tensor_parallel_size > 1
        return not (policy.is_tiled or policy.memory_budget or policy.offload or is_split)

    @property
    def is_tiled_on_cpu(self) -> bool:
        """Whether every layer is a compiled op of its own, whose tensors the process holds."""
        is_tiled = self.policy.granularities == {"tiled"} and not self.compiles_whole_step
        return is_tiled and not has_accelerator()

    @property
    def releases_gradients(self) -> bool:
        """Whether one device may update each weight as soon as its gradient exists.

        Clipping, loss scaling and further passes need all the gradients first. So does repeating a
        step that ran out of memory, which an accelerator reports and a CPU's system does not.
        """
        needs_all = self.optimizer.max_grad_norm or self.memory.precision == "mixed_float16"
        return self.is_tiled_on_cpu and self.takes_one_pass and not needs_all
