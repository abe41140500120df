"""How much memory a run will take, and choosing settings that keep it within a limit."""
