"""One vector for each document."""
