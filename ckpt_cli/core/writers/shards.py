"""A model's folder as transformers and diffusers look for it: one weights file, or numbered shards with an index."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt_cli.core.layouts.files import MODEL_FILES
from ckpt_cli.core.publish.bundle import Bundle
from ckpt_cli.core.table.checkpoint import Tensor, Value, count_parameters
from ckpt_cli.core.writers.writer import Content, Writer


def sharded(writer: Writer, content: Content, stem: str, suffix: str) -> Bundle:
    if content.config is not None and content.config.is_diffusers:
        stem = "diffusion_pytorch_model"
    entries = content.entries
    shards = _split(entries, content.max_shard_nbytes, shares_ties=writer.holds_objects)
    if len(shards) == 1:
        return Bundle([writer.file(f"{stem}.{suffix}", content)], MODEL_FILES, side_files=content.side_files)
    named = {f"{stem}-{number:05d}-of-{len(shards):05d}.{suffix}": shard for number, shard in enumerate(shards, 1)}
    homes = {key: name for name, shard in named.items() for key in shard}
    total = sum(_nbytes(entry, writer.holds_objects) for entry in entries.values())
    index = {
        "metadata": {"total_parameters": count_parameters(entries), "total_size": total},
        "weight_map": {key: homes[key] for key in entries},
    }
    files = [writer.file(name, Content(shard, content.metadata)) for name, shard in named.items()]
    return Bundle(files, MODEL_FILES, f"{stem}.{suffix}.index.json", index, content.side_files)


def _nbytes(entry: Tensor | Value, shares_ties: bool) -> int:
    return 0 if isinstance(entry, Value) or (shares_ties and entry.tied_to) else entry.data.nbytes


def _split(entries: Mapping[str, Tensor | Value], limit: int, shares_ties: bool) -> list[dict[str, Tensor | Value]]:
    """In order, a new shard whenever the next tensor would pass `limit`. Shared storage stays together."""
    shards: list[dict[str, Tensor | Value]] = [{}]
    homes: dict[str, int] = {}
    used = 0
    for name, entry in entries.items():
        if shares_ties and isinstance(entry, Tensor) and entry.tied_to in homes:
            shards[homes[entry.tied_to or name]][name] = entry
            continue
        nbytes = _nbytes(entry, shares_ties)
        if used and nbytes and used + nbytes > limit:
            shards.append({})
            used = 0
        shards[-1][name], homes[name], used = entry, len(shards) - 1, used + nbytes
    return shards
