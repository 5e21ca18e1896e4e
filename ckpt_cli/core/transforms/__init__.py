"""From one table to another. No transform reads weights or writes files."""
