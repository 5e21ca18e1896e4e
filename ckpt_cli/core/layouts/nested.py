"""Finds the weights inside a file that holds other things too."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.checkpoint import is_extra_state
from ckpt_cli.core.containers.nodes import Instance, TorchTensor
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import CkptError, UnsupportedError, some_of
from ckpt_cli.core.layouts.state_dict import unread_tensor

_USUAL_NAMES = ("state_dict", "model", "module", "model_state_dict")
_NOT_THE_MODEL = re.compile(r"optim|^opt$|schedul|scaler|rng|random_state|^callbacks$|^loops$|^hyper_parameters$")
_SECOND_COPY = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])")
_MOST_DICTS = 200_000
Path = tuple[Any, ...]


@dataclass(frozen=True)
class Found:
    key: str | None
    weights: dict[Any, Any]
    rest: dict[Any, Any]
    """Everything else, without the weights."""
    others: list[str]
    """Other keys that hold weights."""


def find_weights(root: Any, key: str | None, file: object) -> Found:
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
    listed = [path for path in holders if _rank(path)[0] < 3]
    if key is not None:
        return _at_key(root, key, holders, file)
    if isinstance(root.get("state"), dict) and isinstance(root.get("param_groups"), list):
        elsewhere = "The model's weights are in another file of the same save."
        raise CkptError("optimizer-file", "holds an optimizer's state, and no weights", file, elsewhere)
    if not listed:
        hint = f"Choose with --key: {some_of(map(_dotted, holders))}" if holders else None
        raise CkptError("no-weights", "holds no model weights", file, hint)
    best = min(map(_rank, listed))
    winners = [path for path in listed if _rank(path) == best]
    if len(winners) > 1:
        raise CkptError(
            "ambiguous-key",
            f"holds several sets of weights: {some_of((_described(path, holders[path]) for path in winners), 12)}",
            file,
            f"Choose one, as with {hints.arguments('--key', _dotted(winners[-1]))}",
        )
    path = winners[0]
    others = [_dotted(other) for other in listed if other != path and other]
    return Found(_dotted(path) if path else None, holders[path], _without(root, path), others)


def other_weights(rest: Mapping[Any, Any]) -> dict[str, dict[str, Shape]]:
    """The shapes under each key of what a file holds beside its weights, less optimizers and averages."""
    return {
        _dotted(path): {str(name): each.shape for name, each in holder.items() if isinstance(each, TorchTensor)}
        for path, holder in _holders(dict(rest))
        if _rank(path)[0] < 2
    }


def _is_tensor(value: Any) -> bool:
    return isinstance(value, TorchTensor) or unread_tensor(value) is not None


def _holders(root: dict[Any, Any]) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Every dict that has tensors of its own, nearest first."""
    pending: list[tuple[Path, Any]] = [((), root)]
    seen = {id(root)}
    for path, holder in pending:
        if isinstance(holder, dict) and any(map(_is_tensor, holder.values())):
            yield path, holder
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            is_inner = isinstance(value, dict | list | tuple) and id(value) not in seen
            if is_inner and not is_extra_state(str(key)) and len(pending) < _MOST_DICTS:
                seen.add(id(value))
                pending.append(((*path, key), value))


def _rank(path: Path) -> tuple[int, int]:
    """Lower is better: a usual name, then any other, then an averaged copy; nearer beats deeper."""
    names = [str(part).lower() for part in path]
    if any(_NOT_THE_MODEL.search(name) for name in names):
        return 3, 0
    if any(_SECOND_COPY.search(name) for name in names):
        return 2, 0
    return (0, len(names)) if names and names[-1] in _USUAL_NAMES else (1, 0)


def _at_key(root: dict[Any, Any], key: str, holders: dict[Path, dict[Any, Any]], file: object) -> Found:
    wanted = key.strip(".")
    for path, holder in holders.items():
        if _dotted(path).strip(".") == wanted:
            return Found(wanted or None, holder, _without(root, path), [])
    for path, holder in holders.items():  # the key may go on into dotted names
        own = f"{_dotted(path)}." if path else ""
        prefix = f"{wanted}.".removeprefix(own)
        if f"{wanted}.".startswith(own):
            inside = {name.removeprefix(prefix): v for name, v in holder.items() if str(name).startswith(prefix)}
            if inside:
                return Found(wanted, inside, _without(root, path), [])
    below = [path for path in holders if _dotted(path).startswith(f"{wanted}.") and _rank(path[-1:])[0] == 0]
    if len(below) == 1:
        return Found(_dotted(below[0]), holders[below[0]], _without(root, below[0]), [])
    choices = some_of((_described(path, holders[path]) for path in sorted(holders, key=_rank)), 8)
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
