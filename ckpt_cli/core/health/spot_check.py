"""A few elements of the masters against the model's own copy: cheap evidence that the files belong together."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core import hints
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table.checkpoint import Checkpoint

_MOST_TENSORS = 128


def disagreements(checkpoint: Checkpoint) -> list[Problem]:
    """Signs that its files are not all of one save."""
    damage, doubts = mixed_saves(checkpoint, spot_check(checkpoint))
    return [*damage, *doubts]


def disagreements_of_counts(checkpoint: Checkpoint) -> list[Problem]:
    """For a look at the structure: values are read only if the files count different steps."""
    return [] if registry.layout_of(checkpoint).counts_agree(checkpoint) else disagreements(checkpoint)


def mixed_saves(checkpoint: Checkpoint, differing: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
    """Damage, and doubts. Training code may change a few weights after a step, but not most of them."""
    sampled = {name for name, _, _ in _pairs(checkpoint)} if differing else set()
    are_most = 2 * sum(name in sampled for problem in differing for name in problem.tensors) > len(sampled)
    damage, doubts = registry.layout_of(checkpoint).mixed_saves(checkpoint, differing)
    return (list(differing), []) if are_most and not damage else (damage, doubts)


def _pairs(checkpoint: Checkpoint) -> list[tuple[str, Data, Data]]:
    pairs = [(name, t.data, t.copy) for name, t in checkpoint.tensors.items() if t.copy and t.numel and not t.tied_to]
    return pairs[:: 1 + len(pairs) // _MOST_TENSORS]


def spot_check(checkpoint: Checkpoint) -> list[Problem]:
    pairs = _pairs(checkpoint)
    if not pairs:
        return []
    from ckpt_cli.core.data.casts import count_differences

    copies = samples([copy for _, _, copy in pairs])
    rounded = samples([cast(master, copy.dtype) for _, master, copy in pairs])
    differing = [
        name
        for (name, _, copy), own, expected in zip(pairs, copies, rounded, strict=True)
        # One odd element is a matter for the CRCs; a misplaced piece changes a whole end. Zeros show nothing.
        if any(own) and 4 * count_differences(own, expected, copy.dtype) * copy.dtype.itemsize > len(own)
    ]
    if not differing:
        return []
    return [
        Problem(
            "masters-differ-from-copy",
            f"the master weights do not round to the model file's copy of {folded_text(differing)}",
            str(checkpoint.location),
            "A shard may be of another run or step, or training code may have changed the weights after the last "
            f"step. {hints.arguments('--without-masters')} takes the model file's weights, and "
            f"{hints.command('inspect', *checkpoint.arguments, '--verify')} compares all.",
            tuple(differing),
        )
    ]
