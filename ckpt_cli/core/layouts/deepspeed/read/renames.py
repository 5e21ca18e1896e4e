"""Finds the state dict's key for each name that DeepSpeed recorded.

DeepSpeed names parameters, buffers and ties by walking the module tree. A wrapper's `state_dict()` may drop or
change its own prefix, as TRL's value-head models do, and then whole subtrees lie under other keys.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property

from ckpt_cli.core.names import without_torch_wrappers

Fits = Callable[[Mapping[str, str]], bool]
"""Whether each name could be the entry under its key, by all that the files hold beside names."""


def find_keys(names: Collection[str], keys: Collection[str], fits: Fits) -> dict[str, str]:
    """The key of each name that has exactly one. Two names never get the same key."""
    own = set(names)
    visible = {}
    for name in names:
        # `state_dict()` hides torch's wrappers, although `named_parameters()` shows them.
        short = name if name in keys else without_torch_wrappers(name)
        visible[short if short in keys and short not in own and short not in visible else name] = name
    moves = list(_Subtrees(visible, keys, fits).moves("", list(visible)))
    claims = Counter(key for move in moves for key in move.values())
    found = {name: name for name in visible if name in keys}
    for move in moves:
        if all(claims[key] == 1 for key in move.values()):
            found.update(move)
    return {visible[name]: key for name, key in found.items()}


class _Subtrees:
    def __init__(self, names: Mapping[str, str], keys: Collection[str], fits: Fits) -> None:
        self._names, self._keys, self._fits = names, keys, fits

    @cached_property
    def _prefixes_by_ending(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for key in self._keys:
            for start in (0, *(match.end() for match in re.finditer(r"\.", key))):
                found[key[start:]].append(key[:start])
        return found

    def moves(self, prefix: str, names: list[str]) -> Iterator[dict[str, str]]:
        """The largest subtrees of `prefix` that lie, whole, under one other prefix of the state dict."""
        if all(name in self._keys for name in names):
            return
        endings = [name.removeprefix(prefix) for name in names]
        homes = min((self._prefixes_by_ending.get(ending, []) for ending in endings), key=len)
        related = [home for home in homes if _is_within(home, prefix) or _is_within(prefix, home)]
        if options := [move for home in related if (move := self._move(prefix, endings, home))]:
            if len(options) == 1:
                yield options[0]
            return
        if move := self._to_another_name(prefix, endings, homes):
            yield move
            return
        children = defaultdict(list)
        for name, ending in zip(names, endings, strict=True):
            child, dot, _ = ending.partition(".")
            if dot:
                children[f"{prefix}{child}."].append(name)
        for child, members in children.items():
            yield from self.moves(child, members)

    def _to_another_name(self, prefix: str, endings: list[str], homes: list[str]) -> dict[str, str] | None:
        """Where the prefixes say nothing, only the structure does: it must be found once, and with nothing else."""
        if not any("." in ending for ending in endings):  # nearly every layer has a `weight`
            return None
        alike = [home for home in homes if all(home + ending in self._keys for ending in endings)]
        if len(alike) != 1 or not (move := self._move(prefix, endings, alike[0])):
            return None
        taken = set(move.values())
        is_whole = all(key in taken or key in self._names for key in self._keys if key.startswith(alike[0]))
        return move if is_whole else None

    def _move(self, prefix: str, endings: list[str], home: str) -> dict[str, str] | None:
        move = {prefix + ending: home + ending for ending in endings}
        taken = set(move.values())
        is_free = all(key in self._keys and (key in move or key not in self._names) for key in taken)
        leaves_no_key_behind = all(name in taken for name in move if name in self._keys)
        if is_free and leaves_no_key_behind and self._fits({self._names[name]: key for name, key in move.items()}):
            return move
        return None


def _is_within(short: str, long: str) -> bool:
    """Whether dropping some modules from the path `long` gives `short`."""
    remaining = iter(long.split("."))
    return all(part in remaining for part in short.split("."))
