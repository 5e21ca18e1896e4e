"""Models and adapters as llama.cpp loads them: names, settings, tokenizers and types.

Its facts about llama.cpp hold for b9222. scripts/check-gguf runs a build against them.
"""
