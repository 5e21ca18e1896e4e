"""`load-mismatch`: what of a checkpoint loads into a model, and why the rest does not."""
