"""What Lightning, Trainer, accelerate and PEFT put around a tag, and expect of an output."""
