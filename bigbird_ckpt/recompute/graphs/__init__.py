"""A layer's traced computation, and which parts of it can run a tile at a time."""
