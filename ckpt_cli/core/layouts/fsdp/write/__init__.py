"""Rank files for another world size."""
