"""What the tests share. `cli` runs the command, `corpus` holds real checkpoints, `ranks` runs real DeepSpeed."""
