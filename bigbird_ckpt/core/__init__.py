"""Google's module names for the models, the optimizers and the flags."""
