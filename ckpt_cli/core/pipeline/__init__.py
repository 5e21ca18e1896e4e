"""The one road from a table to a published output. `steps.py` gives its order."""
