"""Folds names that differ only in their numbers: `layers.{0..31}.mlp.weight`."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from ckpt_cli.core.errors import some_of
from ckpt_cli.core.formatting import ranges_text

_INDEX = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_MOST_INDEXES = 8


@dataclass(frozen=True)
class Fold:
    label: str
    names: list[str]


def fold(names: Iterable[str], alike: Callable[[str], Hashable] = lambda _: None) -> list[Fold]:
    """Only names with equal `alike` are folded together, and a label stands for exactly its names."""
    families: dict[Hashable, dict[tuple[int, ...], str]] = {}
    for name in names:
        parts = _INDEX.split(name, _MOST_INDEXES)
        families.setdefault((tuple(parts[::2]), alike(name)), {})[tuple(map(int, parts[1::2]))] = name
    folds = []
    for members in families.values():
        texts = _INDEX.split(next(iter(members.values())), _MOST_INDEXES)[::2]
        for axes, covered in _products(sorted(members)):
            labels = [str(axis[0]) if len(axis) == 1 else f"{{{ranges_text(axis, '..', ',')}}}" for axis in axes]
            label = "".join(text + index for text, index in zip(texts, [*labels, ""], strict=True))
            folds.append(Fold(label, [members[indexes] for indexes in covered]))
    return folds


def _products(points: list[tuple[int, ...]]) -> list[tuple[list[list[int]], list[tuple[int, ...]]]]:
    """Split `points` into sets that are each a full product of their axes."""
    if not points[0]:
        return [([], points)]
    tails: dict[int, list[tuple[int, ...]]] = {}
    for point in points:
        tails.setdefault(point[0], []).append(point[1:])
    heads: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for head, tail in tails.items():
        heads.setdefault(tuple(tail), []).append(head)
    return [
        ([firsts, *axes], [(first, *rest) for first in firsts for rest in covered])
        for tail, firsts in heads.items()
        for axes, covered in _products(list(tail))
    ]


def folded_text(names: Iterable[str], limit: int = 8) -> str:
    """For messages: a few names in full, or the first few folds of many."""
    names = list(names)
    return some_of(names if len(names) <= limit else [each.label for each in fold(names)], limit)
