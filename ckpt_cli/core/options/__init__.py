"""Every flag, declared once. The commands and the Python functions are both made from these records."""
