"""The policy: one value that says what to recompute, whichever way it is given."""
