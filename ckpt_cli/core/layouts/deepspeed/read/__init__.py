"""From the files of a tag to a table."""
