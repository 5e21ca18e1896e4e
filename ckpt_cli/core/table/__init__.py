"""The table that every command works on, and the gate that its findings pass."""
