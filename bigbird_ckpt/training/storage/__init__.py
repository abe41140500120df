"""What a run keeps in its folder: checkpoints and exports."""
