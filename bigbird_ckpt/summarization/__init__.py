"""Google's module name for `tasks.summarization`."""
