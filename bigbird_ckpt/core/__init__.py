"""The models, and the other modules that have upstream's names."""
