"""One module for each trainer: its saves, their files, its pointers and its metrics. `registry` lists them."""
