"""`--format peft`: from a running PeftModel's table to that of its adapter's file."""

from __future__ import annotations

from ckpt_cli.core.checkpoint import Checkpoint, amended
from ckpt_cli.core.frameworks import peft
from ckpt_cli.core.io.location import Location


def adapter_only(checkpoint: Checkpoint, adapter: str | None, config: Location) -> Checkpoint:
    entries, warnings = peft.adapter_entries(checkpoint.entries, adapter, config)
    return amended(checkpoint, entries, warnings=warnings)
