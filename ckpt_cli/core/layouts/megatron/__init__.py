"""Megatron's two formats: `torch_dist`, and one torch file for each model-parallel rank."""
