"""The flag table, and the typed settings that flags resolve to."""
