"""The Hugging Face families that BigBird's layers can run, with a file for each."""
