"""`convert-zero`: any checkpoint to one set of whole weights."""
