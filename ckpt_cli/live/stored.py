"""What `Restorer` stores beside the weights. Every later release must open it, so keys are only ever added.

Format 1: `ckpt_format`, `global_step`, `args`, `random` (one entry a rank), and the state dicts `optimizer`,
`scheduler` and `scaler`, each None if there was none, with the class names of the first two in `classes`.
Without DeepSpeed, `model`, `parameters` and `buffer_names` are in the same file. `resized_buffers` and `buffer_names`
may be absent. All of it opens with `torch.load(weights_only=True)`.
"""

from __future__ import annotations

import pickle
import random
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.errors import CkptError, UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.trainers.restorer import FORMAT_KEY
from ckpt_cli.live.agreement import rank_and_size
from ckpt_cli.live.buffers import Resized
from ckpt_cli.live.fit import scheduler_misfit
from ckpt_cli.live.tensors import import_torch
from ckpt_cli.live.usage import require_having

FORMAT = 1


def record(global_step: int, arguments: Any, random_states: Sequence[Any], resized: Resized) -> dict[str, Any]:
    return {
        FORMAT_KEY: FORMAT,
        "global_step": global_step,
        "args": arguments,
        "random": list(random_states),
        "resized_buffers": resized,
    }


def outline_of(location: Location) -> dict[Any, Any]:
    """The file as inert nodes, which reads none of its tensors."""
    saved = read_torch(location.open())
    if not isinstance(saved, dict):
        raise UnsupportedError("unknown-format", "was not written by `Restorer`", location)
    if (integer(saved.get(FORMAT_KEY)) or 0) > FORMAT:
        message = f"has format {saved[FORMAT_KEY]}, and this release reads up to {FORMAT}"
        raise UnsupportedError("newer-format", message, location, "Upgrade ckpt.")
    return saved


def load(location: Location, trusted: bool, is_glance: bool = False) -> dict[Any, Any]:
    """With `is_glance`, tensors are mapped and not read, so the result must not be kept."""
    torch, mmap = import_torch("Restorer"), is_glance and zipfile.is_zipfile(location.path)
    try:
        saved: dict[Any, Any] = torch.load(location.path, "cpu", weights_only=not trusted, mmap=mmap)
    except pickle.UnpicklingError as error:
        hint = "If you trust the file, pass trusted=True."
        raise UnsupportedError(
            "holds-objects", "holds objects that only their code can load", location, hint
        ) from error
    return saved


@dataclass(frozen=True)
class Parts:
    """What a run has besides its model. Any of them may be None."""

    optimizer: Any
    scheduler: Any
    scaler: Any
    trusted: bool

    def __post_init__(self) -> None:
        for name in ("optimizer", "scheduler", "scaler"):
            if getattr(self, name) is not None:
                require_having(name, getattr(self, name), "state_dict", "load_state_dict")

    def states(self) -> dict[str, Any]:
        live = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        states = {name: None if part is None else self.storable(part.state_dict(), name) for name, part in live.items()}
        classes = {name: type(live[name]).__name__ for name in ("optimizer", "scheduler") if live[name] is not None}
        return {**states, "classes": classes}

    def other_class(self, name: str, saved: Mapping[Any, Any]) -> str | None:
        was, now = (saved.get("classes") or {}).get(name), type(getattr(self, name)).__name__
        return f"it was saved by the {name} {was}, and this run has {now}" if was not in (None, now) else None

    def scheduler_misfit(self, saved: Mapping[Any, Any]) -> str | None:
        if self.scheduler is None:
            return None
        return self.other_class("scheduler", saved) or scheduler_misfit(self.scheduler, saved.get("scheduler"))

    def storable(self, value: Any, name: str) -> Any:
        """`value` in the types that load without running code. Refused now, rather than when it is needed."""
        torch = import_torch("Restorer")
        simple = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
        if self.trusted or type(value) in simple:
            return value
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            return value.detach() if vars(value) else value  # its Python attributes would be pickled with it
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, dict):
            kind: Any = type(value) if type(value) in (OrderedDict, Counter) else dict
            copied = kind({self.storable(k, name): self.storable(v, f"{name}.{k}") for k, v in value.items()})
            if kind is OrderedDict and hasattr(value, "_metadata"):
                copied._metadata = value._metadata
            return copied
        if type(value) in (list, tuple):
            return type(value)(self.storable(member, name) for member in value)
        message = f"{name} is a {type(value).__name__}, which cannot be loaded again without running its code"
        raise CkptError("holds-objects", message, hint="Store plain values, or pass trusted=True.")


def random_state() -> dict[str, Any]:
    """As plain values, which also pass between ranks unharmed."""
    torch = import_torch("Restorer")
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state().tolist(),
        "cuda": torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None,
    }


def set_random_state(saved: Mapping[Any, Any]) -> None:
    """Left alone at another world size, where no rank draws what it would have drawn."""
    torch = import_torch("Restorer")
    rank, size = rank_and_size()
    states = saved.get("random") or ()
    if len(states) != size:
        return
    own = states[rank]
    random.setstate(own["python"])
    np.random.set_state(own["numpy"])
    torch.set_rng_state(torch.tensor(own["torch"], dtype=torch.uint8, device="cpu"))
    if own["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.tensor(own["cuda"], dtype=torch.uint8, device="cpu"))
