"""Pre-training by masked language modelling."""
