"""A few elements of the masters against the model's own copy: cheap evidence that the files belong together."""

from __future__ import annotations

from ckpt_cli.core import hints
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.stream.samples import samples

_MOST_TENSORS = 128


def spot_check(checkpoint: Checkpoint) -> list[Problem]:
    pairs = [(name, t.data, t.copy) for name, t in checkpoint.tensors.items() if t.copy and t.numel and not t.tied_to]
    pairs = pairs[:: 1 + len(pairs) // _MOST_TENSORS]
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
            "The model file may be of another step, two shards may have swapped names, or training code may have "
            "changed the weights after the last step. The masters were used; "
            f"{hints.command('inspect', *checkpoint.arguments, '--verify')} compares all.",
            tuple(differing),
        )
    ]
