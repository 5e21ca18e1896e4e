"""The one engine that maps names and shapes. transformers' derived rules and the families are its data."""
