"""The commands as functions that need no torch and print nothing. Keyword arguments are named as the flags.

Each operation is imported when it is first called. For the same reason a result's type is named through the package,
which resolves it on demand.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import ckpt_cli
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.hub import input_location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.options.exporting import AverageOptions, ConvertOptions, MismatchOptions, ShippingOptions
from ckpt_cli.core.options.flag import SeveralPaths, several_paths
from ckpt_cli.core.options.keywords import keywords_of
from ckpt_cli.core.options.reading import DiffOptions, InspectOptions
from ckpt_cli.core.options.runs import PruneOptions, RestoreOptions
from ckpt_cli.core.runs import opening
from ckpt_cli.core.runs.opening import PathLike
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.gate import Gate


def open_checkpoint(
    path: PathLike,
    tag: str | None = None,
    *,
    key: str | None = None,
    also: SeveralPaths = (),
    tp_rules: PathLike | None = None,
    without_masters: bool = False,
    accept: Sequence[str] = (),
) -> Checkpoint:
    """The table of any checkpoint that `ckpt` reads. No tensor is read whole, and no code is run."""
    gate = Gate.of(accept)
    read = InspectOptions(tag=tag, key=key, also=also, tp_rules=tp_rules, without_masters=without_masters).read
    checkpoint = opening.open_checkpoint(path, read)
    opening.require_flags_used([checkpoint], read)
    return opening.looked_at(checkpoint, gate)


@keywords_of(InspectOptions)
def inspect(path: PathLike, options: InspectOptions) -> ckpt_cli.Inspection:
    """What a checkpoint holds, as `ckpt inspect` finds it. Damage is not raised, but listed in `.problems`."""
    from ckpt_cli.core.operations.inspect import operation

    return operation.inspect(path, options)


@keywords_of(ConvertOptions)
def convert(
    src: PathLike | Checkpoint, out: PathLike, options: ConvertOptions
) -> ckpt_cli.Conversion | ckpt_cli.RunConversion:
    """Consolidate a checkpoint into whole weights, as `ckpt convert-zero` does.

    With `all_tags` the result is a `RunConversion`, which lists each failure and raises none.
    """
    return _convert(src, out, options)


@keywords_of(ShippingOptions)
def export(
    src: PathLike | Checkpoint, out: PathLike, options: ShippingOptions
) -> ckpt_cli.Conversion | ckpt_cli.RunConversion:
    """As `convert`, with the defaults of `ckpt export`: the dtype that the model was trained in, and LoRA merged."""
    return _convert(src, out, options)


def _convert(
    src: PathLike | Checkpoint, out: PathLike, options: ConvertOptions
) -> ckpt_cli.Conversion | ckpt_cli.RunConversion:
    from ckpt_cli.core.operations import convert as operation

    if not options.all_tags:
        return operation.convert(src, out, options)
    from ckpt_cli.core.operations.all_tags import convert_all

    if isinstance(src, Checkpoint):
        raise CkptError("usage", "is one open checkpoint, and `all_tags` takes a run's path", src.location)
    return convert_all(location_of(src), location_of(out), options)


@keywords_of(AverageOptions)
def average(src: SeveralPaths, options: AverageOptions) -> ckpt_cli.Averaging:
    """Write the mean of several checkpoints, or of a run's `last` ones, as `ckpt average` does."""
    from ckpt_cli.core.operations import average as operation

    return operation.average([input_location(each) for each in several_paths(src)], options)


@keywords_of(DiffOptions)
def diff(
    a: PathLike | Checkpoint, b: PathLike | Checkpoint, options: DiffOptions
) -> ckpt_cli.StateDiff | ckpt_cli.ArgumentsDiff:
    """Compare two checkpoints, or two argument files, as `ckpt diff-state` does. See `.equal` and `.verdict`."""
    from ckpt_cli.core.operations.diff import operation

    return operation.diff(a, b, options)


@keywords_of(MismatchOptions)
def load_mismatch(
    checkpoint: PathLike | Checkpoint, model: str | os.PathLike[str], options: MismatchOptions
) -> ckpt_cli.Mismatch:
    """What of a checkpoint loads into a model, as `ckpt load-mismatch` finds it. See `.passed` and `.verdict`."""
    from ckpt_cli.live import load_mismatch as operation

    return operation.load_mismatch(checkpoint, os.fspath(model), options)


@keywords_of(RestoreOptions)
def restore(run: PathLike, options: RestoreOptions) -> ckpt_cli.Restoration:
    """Find what a run can resume from, as `ckpt restore` does. Only `apply` changes the run."""
    from ckpt_cli.core.operations import restore as operation

    if options.model is None:
        return operation.restore(location_of(run), options)
    from ckpt_cli.live.models import open_model

    return operation.restore(location_of(run), options, open_model(options.model))


@keywords_of(PruneOptions)
def prune(run: PathLike, options: PruneOptions) -> ckpt_cli.Pruning:
    """Slim or delete a run's older checkpoints, as `ckpt prune` does. Without `apply`, it only plans."""
    from ckpt_cli.core.operations.prune import operation

    return operation.prune(location_of(run), options)
