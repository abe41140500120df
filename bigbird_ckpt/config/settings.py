"""All the settings of a run, as one frozen value."""

import dataclasses
import types

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.config.run import (
    DataSettings,
    DeviceSettings,
    MemorySettings,
    OptimizerSettings,
    RunSettings,
)
from bigbird_ckpt.config.task_table import task_entry
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

TOKENS_IN_A_PASS = 1024  # enough to keep a CPU's matrix products at full speed


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything that decides a run, but for what only its task has.

    Attributes:
        model: The config of its architecture.
        given: The names of the settings that the user chose.
        params: All settings by name, read-only. Checkpoints store them, and the models take them,
            since that is Google's interface.
    """

    model: ModelConfig
    policy: RecomputePolicy
    data: DataSettings
    optimizer: OptimizerSettings
    memory: MemorySettings
    devices: DeviceSettings
    run: RunSettings
    given: frozenset[str]
    params: Params

    @classmethod
    def from_params(cls, params: Params, task: str) -> "Settings":
        """Settings that `params` lacks get the defaults of `task`."""
        of_task = {"has_decoder": task_entry(task).has_decoder}
        params = types.MappingProxyType(flag_table.defaults(task) | dict(params) | of_task)
        return cls(
            model_config(params),
            RecomputePolicy.from_params(params),
            DataSettings.from_params(params),
            OptimizerSettings.from_params(params),
            MemorySettings.from_params(params),
            DeviceSettings.from_params(params),
            RunSettings.from_params(params),
            frozenset(params[flag_table.GIVEN]),
            params,
        )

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
