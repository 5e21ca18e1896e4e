"""One view a command: each turns a result into a document."""
