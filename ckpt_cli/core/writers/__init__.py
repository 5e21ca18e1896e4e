"""From a table to the files of an output format."""
