"""Many files to one table. Each layout is a module that fills a `Checkpoint`."""
