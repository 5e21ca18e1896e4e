"""The only code that imports torch or deepspeed, and it does so when called."""
