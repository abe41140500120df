"""One update: the devices that it runs on, its passes, and its memory."""
