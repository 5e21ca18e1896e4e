"""Reading, checking and writing checkpoints. Nothing here prints, or imports torch."""
