"""A policy as a value, its schedule, and running a stack under it."""
