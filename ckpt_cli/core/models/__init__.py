"""What a loader expects of a model: its config, its names and its side files."""
