"""The typed and frozen settings that flags resolve to. Each field has its flag's name."""

import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any, Self

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

Params = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class FlagGroup:
    """A base for a frozen dataclass whose fields are flags."""

    @classmethod
    def from_params(cls, params: Params) -> Self:
        """Picks the fields out of `params`, and ignores its other keys."""
        return cls(**{field.name: params[field.name] for field in dataclasses.fields(cls)})


@dataclasses.dataclass(frozen=True)
class RunSettings(FlagGroup):
    """What a run does, and what it keeps."""

    do_train: bool
    do_eval: bool
    do_export: bool
    export_format: str
    init_checkpoint: str | None
    seed: int
    max_eval_steps: int | None
    eval_batch_size: int
    save_checkpoints_steps: int
    keep_checkpoint_max: int


@dataclasses.dataclass(frozen=True)
class DataSettings(FlagGroup):
    """How text becomes ids."""

    max_encoder_length: int
    substitute_newline: str | None


@dataclasses.dataclass(frozen=True)
class OptimizerSettings(FlagGroup):
    """How large, how many and of what kind the updates are."""

    optimizer: str
    learning_rate: float
    lr_schedule: str
    num_train_steps: int
    num_warmup_steps: int
    num_train_epochs: float | None
    early_stopping_patience: int | None
    train_batch_size: int
    gradient_accumulation_steps: int
    max_grad_norm: float
    num_frozen_layers: int | None
    lora_rank: int | None
    weight_decay_rate: float
    optimizer_beta1: float
    optimizer_beta2: float
    optimizer_epsilon: float


@dataclasses.dataclass(frozen=True)
class MemorySettings(FlagGroup):
    """How a step runs, besides its recompute policy."""

    memory_limit: str | int | None
    micro_batch_size: int | None
    precision: str
    jit_compile: bool | None


@dataclasses.dataclass(frozen=True)
class DeviceSettings(FlagGroup):
    """Which devices run the steps."""

    num_cpu_devices: int | None
    tensor_parallel_size: int
    distribute_saved_activations: bool
    worker_timeout: int
    use_tpu: bool
    tpu_name: str | None
    tpu_zone: str | None
    gcp_project: str | None
    tpu_job_name: str | None
    master: str | None
    num_tpu_cores: int
    iterations_per_loop: str
    given_flags: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything that decides a run.

    Attributes:
        params: All the flags, read-only. Checkpoints store them, and the models take them, since
            that is upstream's interface.
    """

    model: ModelConfig
    policy: RecomputePolicy
    data: DataSettings
    optimizer: OptimizerSettings
    memory: MemorySettings
    devices: DeviceSettings
    run: RunSettings
    params: Params

    @classmethod
    def from_params(cls, params: Params, task: str | None = None) -> "Settings":
        """Flags that `params` lacks get the defaults of `task`."""
        params = types.MappingProxyType(flag_table.defaults(task) | dict(params))
        return cls(
            ModelConfig.from_params(params),
            RecomputePolicy.from_params(params),
            DataSettings.from_params(params),
            OptimizerSettings.from_params(params),
            MemorySettings.from_params(params),
            DeviceSettings.from_params(params),
            RunSettings.from_params(params),
            params,
        )

    @property
    def micro_batch_size(self) -> int:
        """The number of examples in one forward and backward pass."""
        whole = self.optimizer.train_batch_size
        return min(self.memory.micro_batch_size or whole, whole)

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
        is_tiled = self.policy.kinds == {"tiled"} and not self.compiles_whole_step
        return is_tiled and not has_accelerator()

    @property
    def releases_gradients(self) -> bool:
        """Whether one device may update each weight as soon as its gradient exists.

        Clipping, loss scaling and further passes need all the gradients first. So does repeating a
        step that ran out of memory, which an accelerator reports and a CPU's system does not.
        """
        own = self.optimizer
        is_one_pass = (
            own.train_batch_size * own.gradient_accumulation_steps == self.micro_batch_size
        )
        needs_all = own.max_grad_norm or self.memory.precision == "mixed_float16"
        return self.is_tiled_on_cpu and is_one_pass and not needs_all
