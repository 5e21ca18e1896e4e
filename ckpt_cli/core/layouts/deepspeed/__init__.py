"""DeepSpeed tag folders. `layout.py` is the way in."""
