"""From one table to another. A transform reads no weights and writes no file; it says what it did in the table."""
