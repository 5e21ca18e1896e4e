"""Which key here is which key there, and why the rest have no partner."""
