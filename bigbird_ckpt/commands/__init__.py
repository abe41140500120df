"""The commands of `bigbird-ckpt` that are no task's."""
