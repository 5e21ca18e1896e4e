"""`diff-state`: how two checkpoints, or two argument files, differ."""
