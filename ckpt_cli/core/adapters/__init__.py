"""All of LoRA and PEFT: an adapter's files, its place in a base, and the merge."""
