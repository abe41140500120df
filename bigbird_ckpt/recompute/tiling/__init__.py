"""Loops over tiles, whose backward pass recomputes one tile at a time."""
