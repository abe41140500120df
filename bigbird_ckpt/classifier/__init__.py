"""Google's module name for `tasks.classification`."""
