"""Rules as a family writes them: once, from its own names to transformers'. The way back follows from that."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpt_cli.core.models.mapping.operations import Operation
from ckpt_cli.core.models.mapping.rules import Rule

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_NOT_NUMBERS = {"kind": "weight|bias", "path": ".+"}


class Reversible(NamedTuple):
    load: Operation
    save: Operation

    def inverse(self) -> Reversible:
        return Reversible(self.save, self.load)


def chunk(dim: int) -> Reversible:
    """Equal parts, one for each name."""
    return Reversible({"name": "Chunk", "dim": dim}, {"name": "Concatenate", "dim": dim})


def split(dim: int, *sizes: str, groups: str = "1") -> Reversible:
    """Parts whose sizes are formulas of settings. Each of the `groups` holds its share of every part in turn."""
    arguments = {"dim": dim, "sizes": sizes, "groups": groups}
    return Reversible({"name": "SplitGroups", **arguments}, {"name": "JoinGroups", **arguments})


def regroup(sizes: Sequence[str], groups: str, *into: tuple[int, str]) -> Reversible:
    """As `split` along the rows. Then each name takes so many of the parts, and joins them in so many groups."""
    arguments = {"sizes": sizes, "groups": groups, "into": into}
    return Reversible({"name": "Regroup", **arguments}, {"name": "Ungroup", **arguments})


def interleave(dim: int) -> Reversible:
    """The first half takes the even places, and the second half the odd ones."""
    operation = {"name": "Interleave", "dim": dim}
    return Reversible({**operation, "inverse": True}, {**operation, "inverse": False})


def unbind(dim: int) -> Reversible:
    """One slice for each name, without that dimension."""
    return Reversible({"name": "Unbind", "dim": dim}, {"name": "Bind", "dim": dim})


def stack(dim: int) -> Reversible:
    """The tensors that a `*` stands for, in the order of their numbers."""
    return Reversible({"name": "MergeModulelist", "dim": dim}, {"name": "SplitModulelist", "dim": dim})


def transpose(one: int, other: int) -> Reversible:
    operation = {"name": "Transpose", "dim0": one, "dim1": other}
    return Reversible(operation, operation)


def rope(*heads: str | None) -> Reversible:
    """From rotating neighbouring rows to rotating halves. Each tensor has its number of heads, or None to stay."""
    operation = {"name": "PermuteForRope", "heads": heads}
    return Reversible({**operation, "inverse": False}, {**operation, "inverse": True})


def add(amount: float) -> Reversible:
    """To every value, in fp32."""
    return Reversible({"name": "Add", "amount": amount}, {"name": "Add", "amount": -amount})


def rule(
    own: str | Sequence[str], theirs: str | Sequence[str], *steps: Reversible, below: tuple[str, str] = ("", "")
) -> Rule:
    """`steps` make the tensors named `theirs` from those named `own`. Without steps, one tensor is renamed.

    A name is a whole key, less its side's prefix in `below`. `{kind}` in it stands for `weight` or `bias`, `{path}`
    for any text, and another word in braces for a number; each is the same on both sides. `*` stands for all numbers
    at once, as of a layer's experts.
    """
    sources, targets = _prefixed(below[0], own), _prefixed(below[1], theirs)
    if not steps and (len(sources), len(targets)) != (1, 1):
        raise ValueError(f"the rule for {sources[0]} has several names on one side, and no step")
    return Rule(
        {
            "kind": "WeightConverter" if steps else "WeightRenaming",
            "load": _way(sources, targets, [step.load for step in steps]),
            "save": _way(targets, sources, [step.save for step in reversed(steps)]),
        }
    )


def _prefixed(prefix: str, names: str | Sequence[str]) -> list[str]:
    return [prefix + name for name in ([names] if isinstance(names, str) else names)]


def _way(sources: Sequence[str], targets: Sequence[str], operations: Sequence[Operation]) -> dict[str, Any]:
    """One direction of a rule, in the form in which transformers' rules are stored."""
    words = _PLACEHOLDER.findall(sources[0])
    differ = any(_PLACEHOLDER.findall(name) != words for name in sources)
    if differ or any(sorted(_PLACEHOLDER.findall(name)) != sorted(words) for name in targets):
        raise ValueError(f"the names in the rule for {sources[0]} differ in their placeholders")
    return {
        "regex": "|".join(rf"(?P<g{index}>^{_expression(name)}\Z)" for index, name in enumerate(sources)),
        "sources": sources,
        "targets": [_PLACEHOLDER.sub(lambda word: rf"\{words.index(word[1]) + 1}", name) for name in targets],
        "operations": operations,
    }


def _expression(name: str) -> str:
    parts = _PLACEHOLDER.split(name)
    parts[::2] = [re.escape(text).replace(r"\*", "[0-9]+") for text in parts[::2]]
    parts[1::2] = [f"({_NOT_NUMBERS.get(word, '[0-9]+')})" for word in parts[1::2]]
    return "".join(parts)
