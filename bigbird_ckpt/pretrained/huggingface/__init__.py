"""Hugging Face's format: its configs, tensors, tokenizers and generation settings."""
