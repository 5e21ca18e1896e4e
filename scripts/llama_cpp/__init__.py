"""Judges GGUF files by running llama.cpp. scripts/check-gguf starts these."""
