"""The policy of a BigBird model or stack that was given a memory budget."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.policies.budgets import PolicyStep, planned_policy, under_policy
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.runtime import internals


def definite_policy(
    owner: Any, call: Callable[..., Any], inputs: Sequence[Any], training: bool | None
) -> RecomputePolicy:
    """Returns the policy of a model or stack for these inputs. A budget is planned once for each.

    Args:
        owner: The model or stack.
        call: Runs it in training on tensors like `inputs`.
        inputs: The encoder's input and, if there is one, the decoder's. An unknown length counts
            as the greatest, and an unknown batch size as `params["train_batch_size"]`.
    """
    policy = owner.policy
    if not policy.memory_budget:
        return policy
    if not (is_training({"training": training}) or internals.is_recording()):
        return RecomputePolicy("tiled")
    batch = inputs[0].shape[0] or owner.params.get("train_batch_size")
    limits = (owner.config.max_encoder_length, owner.config.max_decoder_length)
    sample = [
        tf.TensorSpec([batch, x.shape[1] or limit, *x.shape[2:]], x.dtype)
        for x, limit in zip(inputs, limits, strict=False)
    ]
    forward = under_policy(owner, lambda tensors: call(*tensors))
    step = PolicyStep(forward, owner.trainable_weights, sample, RecomputePolicy)
    return planned_policy(owner, policy, step, "recompute_memory_budget")
