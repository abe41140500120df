"""One trainer for every task: steps, checkpoints, resuming and progress."""
