"""Inspect, convert, compare and restore training checkpoints. Names are imported when first used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ckpt_cli.api import diff as diff
    from ckpt_cli.api import open_checkpoint as open_checkpoint
    from ckpt_cli.core.checkpoint import Checkpoint as Checkpoint
    from ckpt_cli.core.errors import CkptError as CkptError
    from ckpt_cli.core.errors import DamagedError as DamagedError
    from ckpt_cli.core.errors import UnsupportedError as UnsupportedError
    from ckpt_cli.live.load_into import load_into as load_into
    from ckpt_cli.live.loading import load_checkpoint as load_checkpoint
    from ckpt_cli.live.loading import load_state_dict as load_state_dict
    from ckpt_cli.live.objects import object_to_tensor as object_to_tensor
    from ckpt_cli.live.objects import tensor_to_object as tensor_to_object
    from ckpt_cli.live.restorer import Restorer as Restorer
    from ckpt_cli.live.resume import resume as resume
    from ckpt_cli.live.save import save as save

_HOMES = {
    "Checkpoint": "core.checkpoint",
    "CkptError": "core.errors",
    "DamagedError": "core.errors",
    "UnsupportedError": "core.errors",
    "open_checkpoint": "api",
    "diff": "api",
    "load_state_dict": "live.loading",
    "load_checkpoint": "live.loading",
    "load_into": "live.load_into",
    "object_to_tensor": "live.objects",
    "tensor_to_object": "live.objects",
    "resume": "live.resume",
    "save": "live.save",
    "Restorer": "live.restorer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ckpt_cli' has no attribute '{name}'")
    return getattr(import_module(f"ckpt_cli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
