"""Each task as a `keras.Model` that takes strings."""
