"""Recomputation for any TensorFlow function or Keras layer. Nothing here knows a model."""
