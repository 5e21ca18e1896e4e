"""Finds the weights inside a file that holds other things too."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from math import prod
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.containers.nodes import Instance, TorchTensor
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.errors import CkptError, UnsupportedError, some_of
from ckpt_cli.core.layouts.state_dict import unread_tensor
from ckpt_cli.core.table.checkpoint import is_extra_state
from ckpt_cli.core.table.optimizer_state import (
    are_moments,
    is_named_as_optimizer,
    is_named_as_training_state,
    is_optimizer,
)

EVERY_MODEL = "*"
"""As a key, it takes all of a file's models, each under its own key."""

_USUAL_NAMES = ("state_dict", "model", "module", "model_state_dict")
_LIGHTNINGS_STATE = ("callbacks", "loops", "hyper_parameters")
_SECOND_COPY = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])")
_MOST_DICTS = 200_000
Path = tuple[Any, ...]


class _Preference(IntEnum):
    """What a dict of tensors is taken for. The first wins."""

    USUAL = 0
    OTHER = 1
    AVERAGE = 2
    COUNTERS = 3
    TRAINING_STATE = 4


@dataclass(frozen=True)
class FoundWeights:
    key: str | None
    weights: dict[Any, Any]
    rest: dict[Any, Any]
    """Everything else, without the weights."""
    others: list[str]
    """Other keys that hold weights."""


def find_weights(root: Any, key: str | None, file: object) -> FoundWeights:
    if isinstance(root, TorchTensor):
        root = {"tensor": root}
    if isinstance(root, list | tuple):
        root = dict(enumerate(root))
    if not isinstance(root, dict):
        held = f"a whole pickled {root.class_name}" if isinstance(root, Instance) else "one plain value"
        raise UnsupportedError(
            "no-weights",
            f"holds {held}, not a state dict",
            file,
            "Only the model's own code knows its keys. Save `model.state_dict()` instead.",
        )
    holders = dict(_holders(root))
    ranks = _ranks(root, holders)
    if key == EVERY_MODEL:
        return _every_model(root, {path: each for path, each in holders.items() if ranks[path] <= _Preference.AVERAGE})
    if key is not None:
        return _at_key(root, key, holders, ranks, file)
    if is_optimizer(root) and isinstance(root.get("state"), dict):
        elsewhere = "The model's weights are in another file of the same save."
        raise CkptError("optimizer-file", "holds an optimizer's state, and no weights", file, elsewhere)
    winners = _winners(holders, ranks)
    if not winners or not any(
        _is_module(holders[path]) or not any(map(is_named_as_training_state, path)) for path in winners
    ):
        hint = f"Choose with --key: {some_of(map(_dotted, holders))}" if holders else None
        raise CkptError("no-weights", "holds no model weights", file, hint)
    if len(winners) > 1:
        raise CkptError(
            "ambiguous-key",
            f"holds several sets of weights: {some_of((_described(path, holders[path]) for path in winners), 12)}",
            file,
            f"Choose one, as with {hints.arguments('--key', _dotted(winners[-1]))}",
        )
    path = winners[0]
    others = [_dotted(other) for other in holders if other != path and other and ranks[other] <= _Preference.AVERAGE]
    return FoundWeights(_dotted(path) if path else None, holders[path], _without(root, path), others)


def other_weights(rest: Mapping[Any, Any]) -> dict[str, dict[str, Shape]]:
    """The shapes under each key of what a file holds beside its weights, less optimizers and averages."""
    holders = dict(_holders(root := dict(rest)))
    return {
        _dotted(path): {str(name): each.shape for name, each in holders[path].items() if isinstance(each, TorchTensor)}
        for path, rank in _ranks(root, holders).items()
        if rank <= _Preference.OTHER
    }


def _winners(holders: Mapping[Path, dict[Any, Any]], ranks: Mapping[Path, _Preference]) -> list[Path]:
    best = min((rank for rank in ranks.values() if rank is not _Preference.TRAINING_STATE), default=None)
    winners = [path for path, rank in ranks.items() if rank is best]
    if best is not _Preference.USUAL:
        return winners
    # A usual name speaks only for its own dict: `teacher.state_dict` is no better than `student`.
    winners = [path for path in winners if len(path) == len(winners[0])]
    home = winners[0][:-1]
    outside = (path for path, rank in ranks.items() if rank <= _Preference.OTHER and path[: len(home)] != home)
    return list(dict.fromkeys([*winners, *(path for path in outside if _is_module(holders[path]))]))


def _every_model(root: dict[Any, Any], models: Mapping[Path, dict[Any, Any]]) -> FoundWeights:
    weights = {
        ".".join(map(str, (*path, name))): each
        for path, model in models.items()
        for name, each in model.items()
        if _is_tensor(each)
    }
    tops = {path[0] for path in models if path}
    return FoundWeights(None, weights, {key: each for key, each in root.items() if key not in tops}, [])


def _is_tensor(value: Any) -> bool:
    return isinstance(value, TorchTensor) or unread_tensor(value) is not None


def _dicts(root: dict[Any, Any]) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Nearest first."""
    pending: list[tuple[Path, Any]] = [((), root)]
    seen = {id(root)}
    for path, holder in pending:
        if isinstance(holder, dict):
            yield path, holder
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            is_inner = isinstance(value, dict | list | tuple) and id(value) not in seen
            if is_inner and not is_extra_state(str(key)) and len(pending) < _MOST_DICTS:
                seen.add(id(value))
                pending.append(((*path, key), value))


def _holders(root: dict[Any, Any]) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Every dict that has tensors of its own."""
    return ((path, holder) for path, holder in _dicts(root) if any(map(_is_tensor, holder.values())))


def _ranks(root: dict[Any, Any], holders: Mapping[Path, dict[Any, Any]]) -> dict[Path, _Preference]:
    """Only its structure shows that a dict is no model. A name alone could be that of an upscaler."""
    optimizers = set(_optimizers(root))

    def rank(path: Path, holder: dict[Any, Any]) -> _Preference:
        names = [str(part).lower() for part in path]
        tensors = {str(name): each for name, each in holder.items() if _is_tensor(each)}
        is_inside = any(path[:depth] in optimizers for depth in range(1, len(path) + 1))
        has_moments = are_moments(tensors) and not _is_module(holder)
        if is_inside or has_moments or (names and names[0] in _LIGHTNINGS_STATE):
            return _Preference.TRAINING_STATE
        if any(_SECOND_COPY.search(name) for name in names):
            return _Preference.AVERAGE
        if names and names[-1] in _USUAL_NAMES:
            return _Preference.USUAL
        return (
            _Preference.COUNTERS
            if all(map(_is_counter, tensors.values())) and not _is_module(holder)
            else _Preference.OTHER
        )

    return {path: rank(path, holder) for path, holder in holders.items()}


def _optimizers(root: dict[Any, Any]) -> Iterator[Path]:
    """Where the state of torch's optimizers lies; and that of a wrapper around one, if its name says so too."""
    for path, holder in _dicts(root):
        if is_optimizer(holder):
            is_shared = not path or not holder.keys().isdisjoint(_USUAL_NAMES)
            yield from [(*path, "state"), (*path, "param_groups")] if is_shared else [path]
            yield from (path[:depth] for depth in range(1, len(path)) if is_named_as_optimizer(path[depth - 1]))


def _is_module(holder: Mapping[Any, Any]) -> bool:
    return any(str(name).rpartition(".")[2] in ("weight", "bias") for name in holder)


def _is_counter(tensor: Any) -> bool:
    """One number, such as a loss or its scale, or the bytes of a random generator's state."""
    return isinstance(tensor, TorchTensor) and (
        prod(tensor.shape) <= 1 or (tensor.dtype is UINT8 and len(tensor.shape) == 1)
    )


def _at_key(
    root: dict[Any, Any], key: str, holders: dict[Path, dict[Any, Any]], ranks: Mapping[Path, _Preference], file: object
) -> FoundWeights:
    wanted = key.strip(".")
    for path, holder in holders.items():
        if _dotted(path).strip(".") == wanted:
            return FoundWeights(wanted or None, holder, _without(root, path), [])
    for path, holder in holders.items():  # the key may go on into dotted names
        own = f"{_dotted(path)}." if path else ""
        prefix = f"{wanted}.".removeprefix(own)
        if f"{wanted}.".startswith(own):
            inside = {name.removeprefix(prefix): v for name, v in holder.items() if str(name).startswith(prefix)}
            if inside:
                return FoundWeights(wanted, inside, _without(root, path), [])
    below = [
        path for path in holders if _dotted(path).startswith(f"{wanted}.") and str(path[-1]).lower() in _USUAL_NAMES
    ]
    if len(below) == 1:
        return FoundWeights(_dotted(below[0]), holders[below[0]], _without(root, below[0]), [])
    choices = some_of((_described(path, holders[path]) for path in sorted(holders, key=ranks.__getitem__)), 8)
    raise CkptError(
        "no-such-key", f"has no weights under the key '{key}'", file, f"Tensors are under: {choices or 'no key'}"
    )


def _dotted(path: Path) -> str:
    return ".".join(map(str, path)) or "."


def _described(path: Path, holder: dict[Any, Any]) -> str:
    return f"{_dotted(path)} ({sum(map(_is_tensor, holder.values())):,} tensors)"


def _without(holder: Any, path: Path) -> dict[Any, Any]:
    if not path:
        return {}
    rest = dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))
    if inner := _without(rest[path[0]], path[1:]):
        rest[path[0]] = inner
    else:
        del rest[path[0]]
    return rest
