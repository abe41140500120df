"""Google's module name for `tasks.pretraining`."""
