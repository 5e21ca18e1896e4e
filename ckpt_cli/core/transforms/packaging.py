"""What a format that holds its own config is given, and what it makes of that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.side_files import SideFiles
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.gate import Gate


@dataclass(frozen=True)
class PackageRequest:
    table: Checkpoint
    """Under either of transformers' namings, or those of an adapter's file, and not yet cast."""
    side: SideFiles
    config: ModelConfig | None
    adapter_config: AdapterConfig | None
    is_remote_code: bool
    dtype: DType | None
    """None is the one that the model was trained in."""
    quantize: str | None
    gate: Gate
    source: Checkpoint
    """The table as it was read."""
    base: Location | None
    out: Location
    input_flags: Sequence[object]
    """For hints: the flags that another command needs to read the same model."""


@dataclass(frozen=True)
class Package:
    table: Checkpoint
    """Under the format's own names, and in its final types."""
    header: Mapping[str, Any]
