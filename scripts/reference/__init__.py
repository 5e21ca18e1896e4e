"""Makes docs/reference.md from the commands' flags and the result records. `scripts/write-reference` runs it."""
