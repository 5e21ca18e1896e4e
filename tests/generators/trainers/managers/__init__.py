"""One module for each trainer, which trains a tiny model with that trainer's own checkpoint manager.

Each has `RANKS`, and `train(job)`, which resumes as the trainer does by itself and saves after every step.
"""
