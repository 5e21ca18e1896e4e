"""Inspect, convert, compare and restore training checkpoints. Names are imported when first used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ckpt_cli.api import open_checkpoint as open_checkpoint
    from ckpt_cli.core.checkpoint import Checkpoint as Checkpoint
    from ckpt_cli.core.errors import CkptError as CkptError
    from ckpt_cli.core.errors import DamagedError as DamagedError
    from ckpt_cli.core.errors import UnsupportedError as UnsupportedError

_HOMES = {
    "Checkpoint": "core.checkpoint",
    "CkptError": "core.errors",
    "DamagedError": "core.errors",
    "UnsupportedError": "core.errors",
    "open_checkpoint": "api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ckpt_cli' has no attribute '{name}'")
    return getattr(import_module(f"ckpt_cli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
