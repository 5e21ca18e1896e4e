"""Lightning's and Fabric's checkpoints."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.containers.nodes import Ordered
from ckpt_cli.core.containers.plain import version_tuple
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.keys import rekeyed

VERSION_KEY = "pytorch-lightning_version"


def wrapper_prefix(version: tuple[int, ...]) -> str:
    """What that release's DeepSpeed strategy put before every key."""
    if not version or version >= (2, 1):
        return ""
    return "module." if version < (1, 8) else "_forward_module."


def recognise(checkpoint: Checkpoint) -> Checkpoint:
    """Marks a Lightning checkpoint as one, and gives its keys the names that the LightningModule has."""
    if VERSION_KEY not in checkpoint.client_state:
        return checkpoint
    checkpoint = replace(checkpoint, framework="lightning")
    version = checkpoint.client_state[VERSION_KEY]
    prefix = wrapper_prefix(version_tuple(version)) if checkpoint.run.is_deepspeed else ""
    if not prefix or not all(name.startswith(prefix) for name in checkpoint.entries):
        return checkpoint
    versions = checkpoint.module_versions
    if isinstance(versions, dict) and isinstance(versions.get("_metadata"), dict):
        inner = {f"{path}.": each for path, each in versions["_metadata"].items()}
        renamed = ((path[len(prefix) : -1], each) for path, each in inner.items() if path.startswith(prefix))
        versions = {"_metadata": Ordered(renamed)}
    return replace(
        checkpoint,
        entries=rekeyed(checkpoint.entries, lambda name: name.removeprefix(prefix)),
        module_versions=versions,
        notes=[*checkpoint.notes, f"Removed the prefix `{prefix}` that Lightning {version} added to every key."],
    )
