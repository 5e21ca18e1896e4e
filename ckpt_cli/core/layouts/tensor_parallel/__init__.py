"""Joining the slices of tensor-parallel ranks, by rules."""
