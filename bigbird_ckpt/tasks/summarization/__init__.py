"""Abstractive summarization."""
