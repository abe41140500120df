"""Predicting a training run from a model of one layer, so that the real one need not fit."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.model import FULL_ATTENTION_UP_TO, ModelConfig, apply_length_rules
from bigbird_ckpt.layers import costs
from bigbird_ckpt.layers.costs import Size
from bigbird_ckpt.plan.report import MemoryPlan, PlanRow
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.recompute.planning import calibration, planner
from bigbird_ckpt.recompute.planning.calibration import Cost
from bigbird_ckpt.recompute.planning.cost_model import Workload, predict
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.recompute.runtime.ranks import simulated_rank
from bigbird_ckpt.tasks import TASKS
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import pressure, settings
from bigbird_ckpt.training.task import Params, Task

_LONGEST, _LARGEST_BATCH = 2**27, 2**20


class _Specimen:
    """A task's model with one layer in each stack, standing in for the whole."""

    def __init__(self, task: Task, params: Params) -> None:
        self.size, self.counts = pressure.step_size(params), task.layer_counts(params)
        one = {"num_hidden_layers": 1, "num_decoder_layers": 1}

        def build() -> keras.layers.Layer:  # in a thread of its own, where Keras' policy stays
            keras.config.set_dtype_policy(params["precision"])
            with simulated_rank(
                params["tensor_parallel_size"], params["distribute_saved_activations"]
            ):
                return task.build_model({**params, **one, **RecomputePolicy().to_params()})

        model = calibration.run_isolated(build)
        self.backbone = pressure.backbone(task, model)
        self.held = costs.weight_bytes(model.weights)
        self._trained = {id(w) for w in task.trained_weights(model, params)}
        self._weights, seen = list(model.weights), set()
        for stack, count in zip(self.backbone.stacks, self.counts, strict=True):
            own = [w for w in stack.weights if "/layer_0/" in w.path and id(w) not in seen]
            seen |= set(map(id, own))
            self._weights += own * (count - 1)
        self._params = params

    def fixed(self, length: int) -> tuple[int, int, int]:
        """Returns the bytes of weights, gradients and optimizer state; positions grow to fit."""
        positions = self.backbone.embeder.position_embeddings

        def shape(w: keras.Variable) -> tuple[int, ...]:
            return (max(length, w.shape[0]), w.shape[1]) if w is positions else tuple(w.shape)

        trained = [shape(w) for w in self._weights if id(w) in self._trained]
        return (
            4 * sum(math.prod(shape(w)) for w in self._weights),
            4 * sum(map(math.prod, trained)) * costs.gradient_copies(self._params),
            costs.optimizer_bytes(self._params, trained),
        )

    def workload(self, size: Size) -> Workload:
        counts = iter(self.counts)
        parts = self.backbone.workload(size, self.size).parts
        return costs.workload([p if isinstance(p, Cost) else [p[0]] * next(counts) for p in parts])


def _most(fits: Callable[[int], bool], unit: int, limit: int) -> int:
    return unit * bisect.bisect_left(range(unit, limit + 1, unit), True, key=lambda n: not fits(n))


def plan_memory(params: Mapping[str, Any], task: str = "classifier") -> MemoryPlan:
    """Predicts a training step's memory and time under each policy, without building the model.

    One layer is measured on this machine the first time. `params` are flags, over `task`'s
    defaults. What fits is judged against `recompute_memory_budget`, or else against free memory.
    All sizes are those of one device.
    """
    params = flag_table.completed(task, as_flags(params))
    if params["init_checkpoint"]:
        params = settings.from_source(TASKS[task], params, open_source(params["init_checkpoint"]))
    elif params["vocab_model_file"]:
        params["vocab_size"] = len(Vocabulary.from_file(params["vocab_model_file"]))
    config = ModelConfig.from_params(apply_length_rules(params))
    costs.check_distribution(params)
    given = RecomputePolicy.from_params(params, TASKS[task].layer_counts(params))
    own = _Specimen(TASKS[task], params)
    free, size = planner.free_memory() + own.held, own.size

    @functools.cache
    def sparse() -> _Specimen:
        length = max(2 * FULL_ATTENTION_UP_TO, (2 * config.num_rand_blocks + 6) * config.block_size)
        positions = max(length, config.max_position_embeddings)
        longer = {"max_encoder_length": length, "max_position_embeddings": positions}
        return _Specimen(TASKS[task], {**params, **longer})

    def budget(length: int) -> int:
        limit = given.memory_budget
        return limit if isinstance(limit, int) else free - sum(own.fixed(length))

    def fits(policy: RecomputePolicy, size: Size) -> bool:
        turns_sparse = own.size.length <= FULL_ATTENTION_UP_TO < size.length
        specimen = sparse() if turns_sparse and params["attention_type"] == "block_sparse" else own
        return planner.needed(predict(specimen.workload(size), policy)) <= budget(size.length)

    def row(name: str, policy: RecomputePolicy) -> PlanRow:
        found = predict(own.workload(size), policy)
        longest = _most(
            lambda n: fits(policy, dataclasses.replace(size, length=n)), config.block_size, _LONGEST
        )
        batch = _most(lambda n: fits(policy, dataclasses.replace(size, batch=n)), 1, _LARGEST_BATCH)
        return PlanRow(
            name, policy, found.memory, found.seconds, fits(policy, size), longest, batch
        )

    policies = {"off": RecomputePolicy()}
    policies |= {kind: RecomputePolicy(kind) for kind in ("selective", "full", "tiled")}
    if (most := max(own.counts)) > 2:
        groups = [RecomputePolicy(method="uniform", num_layers=n) for n in range(2, most)]
        policies["tiled, in groups"] = min(
            groups, key=lambda p: predict(own.workload(size), p).memory
        )
    if given.is_on and not given.memory_budget:
        policies["as given"] = given
    chosen, refusal = None, None
    try:
        chosen = policies["fastest that fits"] = planner.choose(
            own.workload(size), budget(size.length)
        ).policy
    except planner.BudgetError as error:
        refusal = str(error)
    rows = tuple(row(name, policy) for name, policy in policies.items())
    return MemoryPlan(*own.fixed(size.length), budget(size.length), rows, chosen, refusal)
