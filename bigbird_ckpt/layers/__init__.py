"""The Keras layers that architectures and heads share."""
