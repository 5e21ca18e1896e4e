"""`--merge-lora`: from a table with a LoRA adapter, and its base, to the table of a plain model."""
