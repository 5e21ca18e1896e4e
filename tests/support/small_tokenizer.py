"""A byte-level tokenizer that fits the few rows of the stored checkpoints."""

import json
from pathlib import Path

PIECES = ["<pad>", "<s>", "</s>", *"abcdĠ", "ab", "Ġab"]


def save_small_tokenizer(folder, **options):
    """`options` are those of its special tokens, such as `lstrip`."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": index, "content": PIECES[index], "special": True} | plain | options for index in range(3)]
    model = {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(PIECES)}, "merges": ["a b", "Ġ ab"]}
    split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.json").write_text(
        json.dumps({"added_tokens": added, "pre_tokenizer": split, "model": model})
    )
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
