"""The ways into a Keras model, and `check_recomputation`."""
