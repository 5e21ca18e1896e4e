"""The files of a tag, partitioned for another world size or ZeRO stage."""
