"""A GGUF file, under llama.cpp's names. Its metadata is the table's client state."""

from __future__ import annotations

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.io.location import File
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Tensor

GGUF = "gguf"
OURS = "ckpt."
"""GGUF's keys are dotted, so what other files note as `ckpt_made_from` is `ckpt.made_from` here."""


def gguf_table(file: File) -> Checkpoint:
    from ckpt_cli.core.containers.gguf_reader import read_gguf  # the gguf package imports numpy

    content = read_gguf(file)
    entries: dict[str, Entry] = {}
    for name, tensor in content.tensors.items():
        if tensor.data is None:
            entries[name] = Absent(f"its type, {tensor.type_name}, cannot be decoded")
        else:
            entries[name] = Tensor(tensor.shape, tensor.data)
    ours = {key: str(value) for key, value in content.metadata.items() if key.startswith(OURS)}
    theirs = {key: value for key, value in content.metadata.items() if key not in ours}
    warnings = []
    if theirs.get("split.count", 1) not in (0, 1):
        hint = "`llama-gguf-split --merge` joins them."
        warnings.append(Problem("one-shard", "is one of the files of a split model", str(file), hint))
    noted = {key.replace(OURS, "ckpt_", 1): value for key, value in ours.items()}
    return Checkpoint(file.location, GGUF, entries, [file], client_state=theirs, metadata=noted, warnings=warnings)
