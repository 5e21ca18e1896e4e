"""Long checks of `--merge-lora` against real PEFT."""
