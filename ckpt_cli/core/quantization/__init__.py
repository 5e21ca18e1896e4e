"""Quantized weights: the numbers that they stand for, their configs, and writing FP8."""
