"""The checkpoints under a path: finding them, choosing one, and moving them."""
