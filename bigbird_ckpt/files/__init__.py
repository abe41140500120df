"""Local paths, atomic writes and downloads from the Hugging Face hub."""
