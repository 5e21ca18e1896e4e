"""DeepSpeed tag folders. `tag.read_tag` is the way in."""
