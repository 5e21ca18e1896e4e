"""The one judge of a table: checksums, finite values, and masters against their copies."""
