"""`ckpt prune`."""
