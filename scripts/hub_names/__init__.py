"""Derives the table of transformers' names, and checks exports against `save_pretrained`."""
