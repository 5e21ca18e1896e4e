"""The steps from planned files to a published output, for one process or many."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.io.audience import audience_of
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.io.remote import RemoteLocation, require_writable
from ckpt_cli.core.publish.bundle import Bundle, OneWorker, Workers, by_leader, share_of
from ckpt_cli.core.publish.guards import refuse_inputs, refuse_tag_folder
from ckpt_cli.core.publish.local import BundleTarget, LocalExecutor
from ckpt_cli.core.publish.plan import Executor
from ckpt_cli.core.publish.remote import RemoteExecutor, require_vacant
from ckpt_cli.core.publish.tree import MayReplace, TreeTarget, publish_order
from ckpt_cli.core.stream.engine import Progress, Stream, StreamOptions, ensure_unchanged
from ckpt_cli.core.stream.output import NonFinite, OutputFile
from ckpt_cli.core.trainers.registry import TAGGED


@dataclass(frozen=True)
class WriteOptions:
    force: bool = False
    fsync: bool = True
    dry_run: bool = False
    stream: StreamOptions = field(default_factory=StreamOptions)
    workers: Workers = field(default_factory=OneWorker)


@dataclass(frozen=True)
class Published:
    free_nbytes: int | None = None
    non_finite: Mapping[str, NonFinite] = field(default_factory=dict)
    unchecked: Sequence[str] = ()
    """Files that were read, and whose data has no checksum."""


@dataclass(frozen=True)
class _Share:
    """What one process learnt while writing its files."""

    non_finite: dict[str, NonFinite]
    unchecked: list[str]
    partial_crcs: list[tuple[Blob, list[tuple[int, int, int]]]]


Approve = Callable[[Published], object]
"""Sees the outcome before anything is published, and may raise."""


def publish(
    bundle: Bundle, out: Location, inputs: Sequence[File], options: WriteOptions, approve: Approve = lambda _: None
) -> Published:
    """Write one file, or the weights of a model folder, at `out`."""
    require_writable(out)
    workers = options.workers
    executor: Executor
    if isinstance(out, RemoteLocation):
        executor = RemoteExecutor(out, bundle, options.force)
    else:
        audience = audience_of(file.location for file in inputs)
        executor = LocalExecutor(out, BundleTarget(out, bundle, options.force), audience, options.fsync)
    by_leader(workers, lambda: _protect_inputs(bundle, out, inputs))
    own = share_of(bundle.weights, workers)
    if workers.rank == 0:
        own += bundle.small_files
    stream = _stream(out, inputs, options, bridges_gaps=True)
    return _transact(executor, own, sum(file.nbytes for file in own), stream, inputs, options, approve)


def publish_tree(
    files: Iterable[OutputFile],
    to: Location,
    inputs: Sequence[File],
    options: WriteOptions,
    approve: Approve = lambda _: None,
    may_replace: MayReplace = lambda *_: None,
    made_from: Sequence[File] = (),
) -> Published:
    """Write a checkpoint's folder. `files` is walked twice and never held whole, so may make each file when asked.

    Files that are no copies are as private as `made_from`, by default all inputs, with their tag and its save's folder.
    """
    sizes = [(file.name, file.nbytes) for file in files]
    for name, _ in sizes:
        to.inside(name, to)
    require_writable(to)
    refuse_tag_folder(to)
    refuse_inputs([to], inputs)
    if isinstance(to, RemoteLocation):
        *rest, last = sorted(files, key=lambda file: publish_order(file.name))
        ordered = [last, *rest]  # a bundle's first file is published last
        require_vacant(to, [file.name for file in ordered])
        return publish(
            Bundle(ordered, replaces=re.compile("|".join(TAGGED.tag_pointers))), to, inputs, options, approve
        )
    target = TreeTarget(to, sizes, options.force, may_replace)
    # Every byte goes to some file. One that is read twice would have its whole range checked again.
    stream = _stream(to, inputs, options, bridges_gaps=False)
    audience = audience_of((file.location for file in made_from or inputs), folders=2)
    executor = LocalExecutor(to, target, audience, options.fsync)
    return _transact(executor, files, target.nbytes, stream, inputs, options, approve)


def _stream(out: Location, inputs: Sequence[File], options: WriteOptions, bridges_gaps: bool) -> Stream:
    is_remote = out.is_remote or any(file.location.is_remote for file in inputs)
    progress = _Watchful(options.stream.progress, options.workers)
    return Stream(replace(options.stream, progress=progress), is_remote, bridges_gaps)


def _transact(
    executor: Executor,
    files: Iterable[OutputFile],
    nbytes: int,
    stream: Stream,
    inputs: Sequence[File],
    options: WriteOptions,
    approve: Approve,
) -> Published:
    """Check, write out of sight, make sure of what was read, and only then let it appear."""
    workers = options.workers
    if options.dry_run:
        return Published(by_leader(workers, executor.check))

    def write_own() -> _Share:
        with stream:
            stream.progress.begin("Writing", nbytes)
            non_finite = executor.write(stream, files)
            partial = stream.crc_checker.hand_over() if stream.crc_checker and workers.size > 1 else []
        return _Share(non_finite, [str(file) for file in stream.unchecked], partial)

    with executor.staged(workers):
        shares = workers.together(write_own)
        published = Published(
            non_finite={name: counts for share in shares for name, counts in share.non_finite.items()},
            unchecked=sorted({path for share in shares for path in share.unchecked}),
        )

        def conclude() -> None:
            if workers.size > 1:
                _combine_crcs(stream, shares)
            ensure_unchanged(set(inputs) - stream.files)
            approve(published)

        by_leader(workers, conclude)
        executor.publish(workers)
    return published


def _combine_crcs(stream: Stream, shares: Sequence[_Share]) -> None:
    """A zip entry is read in parts by several workers, and only all parts together can be checked."""
    with stream:
        for blob, ranges in (each for share in shares for each in share.partial_crcs):
            for start, stop, crc in ranges:
                assert stream.crc_checker is not None
                stream.crc_checker.record(blob, start, stop, crc)


def _protect_inputs(bundle: Bundle, out: Location, inputs: Sequence[File]) -> None:
    refuse_tag_folder(out.parent if bundle.replaces is None else out)
    if bundle.replaces is None:
        refuse_inputs([out], inputs)
    elif out.is_folder():
        refuse_inputs([out / name for name in out.listing() if bundle.replaces.fullmatch(name)], inputs)


class _Watchful:
    """Progress that also stops the work once another worker has failed."""

    def __init__(self, progress: Progress, workers: Workers) -> None:
        self._progress, self._workers = progress, workers

    def begin(self, label: str, total_nbytes: int) -> None:
        self._progress.begin(label, total_nbytes)

    def advance(self, nbytes: int) -> None:
        self._workers.check()
        self._progress.advance(nbytes)
