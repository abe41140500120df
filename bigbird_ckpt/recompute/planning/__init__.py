"""The planner: it finds the blocks of a step, measures them, and chooses how each is to run."""
