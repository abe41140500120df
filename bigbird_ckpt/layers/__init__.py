"""The Keras layers from which the models are made."""
