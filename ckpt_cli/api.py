"""The commands as functions that need no torch and print nothing. Keyword arguments are named as the flags.

The commands call these, so this is the one place where options become records. Each operation is imported when it
is first called; for the same reason a result's type is named through the package, which resolves it on demand.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import ckpt_cli
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.hub import input_location
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.layouts.options import ReadOptions, ResizeOptions
from ckpt_cli.core.runs import opening
from ckpt_cli.core.runs.opening import PathLike
from ckpt_cli.core.stream.engine import NoProgress, Progress, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.table.keys import KeyRules

Paths = PathLike | Sequence[PathLike]


def open_checkpoint(
    path: PathLike,
    tag: str | None = None,
    *,
    key: str | None = None,
    also: Paths = (),
    tp_rules: PathLike | None = None,
    without_masters: bool = False,
    accept: Sequence[str] = (),
) -> Checkpoint:
    """The table of any checkpoint that `ckpt` reads. No tensor is read whole, and no code is run."""
    gate, read = Gate.of(accept), read_options(tag, key, also, tp_rules, without_masters)
    checkpoint = opening.open_checkpoint(path, read)
    opening.require_sliced([checkpoint], read)
    return opening.looked_at(checkpoint, gate)


def inspect(
    path: PathLike,
    *,
    tag: str | None = None,
    stats: bool = False,
    verify: bool = False,
    history: bool = False,
    key: str | None = None,
    also: Paths = (),
    tp_rules: PathLike | None = None,
    without_masters: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    strip_prefix: Sequence[str] = (),
    rename: Sequence[str] = (),
    jobs: int | None = None,
    readers: int | None = None,
    progress: Progress | None = None,
) -> ckpt_cli.Inspection:
    """What a checkpoint holds, as `ckpt inspect` finds it. Damage is not raised, but listed in `.problems`."""
    from ckpt_cli.core.operations.inspect import operation

    options = operation.InspectOptions(
        read_options(tag, key, also, tp_rules, without_masters),
        key_rules(include, exclude, strip_prefix, rename),
        stream_options(jobs, readers, progress),
        statistics=stats,
        verify=verify,
        history=history,
    )
    return operation.inspect(path, options)


def convert(
    src: PathLike | Checkpoint,
    out: PathLike,
    *,
    tag: str | None = None,
    all_tags: bool = False,
    dtype: object = None,
    format: str | None = None,
    max_shard_size: str | int | None = None,
    exclude_frozen_parameters: bool = False,
    names: str | None = None,
    tied: str | None = None,
    base: PathLike | None = None,
    new_keys: Sequence[str] = (),
    side_file: Sequence[str] = (),
    merge_lora: bool = False,
    adapter: str | None = None,
    adapter_config: PathLike | None = None,
    allow_missing: bool = False,
    key: str | None = None,
    also: Paths = (),
    tp_rules: PathLike | None = None,
    without_masters: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    strip_prefix: Sequence[str] = (),
    rename: Sequence[str] = (),
    accept: Sequence[str] = (),
    strict: bool = False,
    dry_run: bool = False,
    force: bool = False,
    no_fsync: bool = False,
    no_crc: bool = False,
    jobs: int | None = None,
    readers: int | None = None,
    progress: Progress | None = None,
    workers: ckpt_cli.Workers | None = None,
) -> ckpt_cli.Conversion | ckpt_cli.RunConversion:
    """Consolidate a checkpoint into whole weights, as `ckpt convert-zero` does.

    With `all_tags` the result is a `RunConversion`, which lists each failure and raises none.
    """
    from ckpt_cli.core.dtypes import precision_named
    from ckpt_cli.core.formatting import parse_size
    from ckpt_cli.core.operations import convert as operation
    from ckpt_cli.core.publish.bundle import OneWorker
    from ckpt_cli.core.publish.write import WriteOptions

    tied = None if tied is None else str(tied).lower()
    if tied not in (None, "copy", "drop"):
        raise CkptError("usage", f"--tied {tied} is not known", hint="Choose from: copy, drop.")
    stream = stream_options(jobs, readers, progress, check_crc=not no_crc)
    options = operation.ConvertOptions(
        read=read_options(tag, key, also, tp_rules, without_masters),
        keys=key_rules(include, exclude, strip_prefix, rename),
        write=WriteOptions(force, not no_fsync, dry_run, stream, workers or OneWorker()),
        dtype=None if dtype is None else precision_named(dtype),
        format=format.lower() if format else None,
        max_shard_nbytes=None if max_shard_size is None else parse_size(str(max_shard_size)),
        exclude_frozen=exclude_frozen_parameters,
        drop_tied=tied == "drop",
        copy_tied=tied == "copy",
        names=None if names is None else str(names).lower().replace("_", "-"),
        base=None if base is None else input_location(base),
        new_keys=_several(new_keys),
        side_files=_several(side_file),
        merge_lora=merge_lora,
        adapter=adapter,
        adapter_config=optional_location(adapter_config),
        allow_missing=allow_missing,
        gate=Gate.of(accept, strict),
    )
    if all_tags:
        from ckpt_cli.core.operations.all_tags import convert_all

        if isinstance(src, Checkpoint):
            raise CkptError("usage", "is one open checkpoint, and `all_tags` takes a run's path", src.location)
        return convert_all(location_of(src), location_of(out), options)
    return operation.convert(src, out, options)


def average(
    src: Paths,
    *,
    output: PathLike,
    last: int | None = None,
    weights: str | Sequence[float] | None = None,
    dtype: object = "fp32",
    format: str | None = None,
    max_shard_size: str | int | None = None,
    names: str | None = None,
    tied: str | None = None,
    base: PathLike | None = None,
    new_keys: Sequence[str] = (),
    side_file: Sequence[str] = (),
    allow_missing: bool = False,
    tag: str | None = None,
    key: str | None = None,
    tp_rules: PathLike | None = None,
    without_masters: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    strip_prefix: Sequence[str] = (),
    rename: Sequence[str] = (),
    accept: Sequence[str] = (),
    strict: bool = False,
    dry_run: bool = False,
    force: bool = False,
    no_fsync: bool = False,
    jobs: int | None = None,
    readers: int | None = None,
    progress: Progress | None = None,
) -> ckpt_cli.Averaging:
    """Write the mean of several checkpoints, or of a run's `last` ones, as `ckpt average` does."""
    from ckpt_cli.core.operations.average import Averaging, mean_of

    _require_whole(2, last=last)
    read, keys = (
        read_options(tag, key, (), tp_rules, without_masters),
        key_rules(include, exclude, strip_prefix, rename),
    )
    table, keys, inputs = mean_of(_locations(src, input_location), last, weights, read, keys)
    conversion = convert(
        table,
        output,
        dtype=dtype,
        format=format,
        max_shard_size=max_shard_size,
        names=names,
        tied=tied,
        base=base,
        new_keys=new_keys,
        side_file=side_file,
        allow_missing=allow_missing,
        include=keys.include,
        exclude=keys.exclude,
        strip_prefix=keys.strip_prefix,
        rename=keys.rename,
        accept=accept,
        strict=strict,
        dry_run=dry_run,
        force=force,
        no_fsync=no_fsync,
        jobs=jobs,
        readers=readers,
        progress=progress,
    )
    return Averaging(**vars(conversion), inputs=inputs)


def diff(
    a: PathLike | Checkpoint,
    b: PathLike | Checkpoint,
    *,
    tag: str | None = None,
    tag_a: str | None = None,
    tag_b: str | None = None,
    key: str | None = None,
    key_a: str | None = None,
    key_b: str | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    keys_only: bool = False,
    ignore_dtype: bool = False,
    allow_rounding: bool = False,
    auto_rename: bool = False,
    optimizer: bool = False,
    metadata: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    strip_prefix: Sequence[str] = (),
    rename: Sequence[str] = (),
    also_a: Paths = (),
    also_b: Paths = (),
    tp_rules: PathLike | None = None,
    without_masters: bool = False,
    accept: Sequence[str] = (),
    jobs: int | None = None,
    readers: int | None = None,
    progress: Progress | None = None,
) -> ckpt_cli.StateDiff | ckpt_cli.ArgumentsDiff:
    """Compare two checkpoints, or two argument files, as `ckpt diff-state` does. See `.equal` and `.verdict`."""
    from ckpt_cli.core.operations.diff import operation
    from ckpt_cli.core.operations.diff.numbers import Tolerance
    from ckpt_cli.core.operations.diff.report import Strictness

    for name, shared, *own in (("tag", tag, tag_a, tag_b), ("key", key, key_a, key_b)):
        if shared and all(own):
            raise CkptError("usage", f"--{name} has no side left by --{name}-a and --{name}-b", hint="Leave it out.")
    options = operation.DiffOptions(
        read_options(tag_a or tag, key_a or key, also_a, tp_rules, without_masters),
        read_options(tag_b or tag, key_b or key, also_b, tp_rules, without_masters),
        key_rules(include, exclude, strip_prefix, rename),
        Strictness(Tolerance(atol, rtol), keys_only, ignore_dtype, auto_rename, allow_rounding),
        stream_options(jobs, readers, progress),
        optimizer=optimizer,
        metadata=metadata,
        gate=Gate.of(accept),
    )
    return operation.diff(a, b, options)


def restore(
    run: PathLike,
    *,
    tag: str | None = None,
    model: str | os.PathLike[str] | None = None,
    args: PathLike | None = None,
    ignore_arg: Sequence[str] = (),
    at_least: str | None = None,
    apply: bool = False,
    to: PathLike | None = None,
    world_size: int | None = None,
    stage: int | None = None,
    sub_group_size: int | None = None,
    round_robin: bool | None = None,
    fix_progress: bool = False,
    accumulate_grad_batches: int | None = None,
    also: Paths = (),
    accept: Sequence[str] = (),
    force: bool = False,
    no_fsync: bool = False,
    jobs: int | None = None,
    readers: int | None = None,
    progress: Progress | None = None,
) -> ckpt_cli.Restoration:
    """Find what a run can resume from, as `ckpt restore` does. Only `apply` changes the run."""
    from ckpt_cli.core.operations import restore as operation
    from ckpt_cli.core.publish.write import WriteOptions
    from ckpt_cli.core.runs.copy import CopyOptions
    from ckpt_cli.core.runs.levels import Level

    _require_whole(1, world_size=world_size, sub_group_size=sub_group_size)
    _require_whole(1, accumulate_grad_batches=accumulate_grad_batches)
    _require_whole(0, stage=stage)
    wanted = None
    if model is not None:
        from ckpt_cli.live.models import open_model

        wanted = open_model(os.fspath(model))
    resize = ResizeOptions(world_size, stage, sub_group_size, round_robin)
    options = operation.RestoreOptions(
        tag=tag,
        also=_locations(also),
        model=wanted,
        arguments=optional_location(args),
        ignored_arguments=_several(ignore_arg),
        at_least=None if at_least is None else Level.named(at_least),
        gate=Gate.of(accept),
        apply=apply,
        copy=CopyOptions.of(to, resize, fix_progress, accumulate_grad_batches),
        write=WriteOptions(force, not no_fsync, stream=stream_options(jobs, readers, progress)),
    )
    return operation.restore(location_of(run), options)


def prune(
    run: PathLike,
    *,
    keep_last: int,
    keep_every: int | None = None,
    keep: Sequence[str] = (),
    dtype: object = None,
    delete: bool = False,
    apply: bool = False,
    jobs: int | None = None,
    readers: int | None = None,
    progress: Progress | None = None,
) -> ckpt_cli.Pruning:
    """Slim or delete a run's older checkpoints, as `ckpt prune` does. Without `apply`, it only plans."""
    from ckpt_cli.core.dtypes import precision_named
    from ckpt_cli.core.operations.prune import operation
    from ckpt_cli.core.operations.prune.keeping import Policy

    _require_whole(1, keep_last=keep_last or 0, keep_every=keep_every)
    policy, stream = Policy(keep_last, keep_every, _several(keep)), stream_options(jobs, readers, progress)
    options = operation.PruneOptions(policy, None if dtype is None else precision_named(dtype), delete, apply, stream)
    return operation.prune(location_of(run), options)


def read_options(
    tag: str | None, key: str | None, also: Paths | None, tp_rules: PathLike | None, without_masters: bool
) -> ReadOptions:
    return ReadOptions(tag, key, tuple(_locations(also)), optional_location(tp_rules), without_masters)


def key_rules(*rules: Sequence[str] | None) -> KeyRules:
    """From `include`, `exclude`, `strip_prefix` and `rename`."""
    return KeyRules(*map(_several, rules))


def stream_options(
    jobs: int | None, readers: int | None, progress: Progress | None, check_crc: bool = True
) -> StreamOptions:
    _require_whole(1, jobs=jobs, readers=readers)
    return StreamOptions(jobs, check_crc, progress or NoProgress(), readers, spares_cache=True)


def optional_location(path: PathLike | None) -> Location | None:
    return None if path is None else location_of(path)


def _locations(paths: Paths | None, resolve: Callable[[PathLike], Location] = location_of) -> list[Location]:
    several = [paths] if isinstance(paths, str | os.PathLike | Location) else paths or ()
    return [resolve(path) for path in several]


def _several(texts: Sequence[str] | None) -> list[str]:
    """A flag that may be repeated takes one value or a list."""
    return [texts] if isinstance(texts, str) else list(texts or ())


def _require_whole(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < least):
            raise CkptError("usage", f"{name}={count!r} is not a whole number of {least} or more")
