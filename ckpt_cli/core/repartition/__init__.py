"""Writes a DeepSpeed checkpoint again for another world size or ZeRO stage."""
