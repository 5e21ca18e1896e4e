"""The one engine that moves bytes: reads pieces, checks CRCs, and writes, on several threads."""
