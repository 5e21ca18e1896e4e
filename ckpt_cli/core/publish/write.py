"""The steps from a bundle to a published output, for one process or many."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.io.remote import RemoteLocation
from ckpt_cli.core.publish.bundle import Bundle, OneWorker, Workers, by_leader, share_of
from ckpt_cli.core.publish.guards import refuse_inputs, refuse_tag_folder
from ckpt_cli.core.publish.local import LocalTarget
from ckpt_cli.core.publish.remote import RemoteTarget
from ckpt_cli.core.stream.engine import Progress, Stream, StreamOptions
from ckpt_cli.core.stream.output import NonFinite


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


def publish(
    bundle: Bundle,
    out: Location,
    inputs: Sequence[File],
    options: WriteOptions,
    approve: Callable[[Published], object] = lambda _: None,
) -> Published:
    """Write `bundle` at `out`. `approve` sees the outcome before anything is published, and may raise."""
    workers = options.workers
    target = (
        RemoteTarget(out, bundle, options.force)
        if isinstance(out, RemoteLocation)
        else LocalTarget(out, bundle, options.force, options.fsync)
    )
    by_leader(workers, lambda: _protect_inputs(bundle, out, inputs))
    if options.dry_run:
        return Published(by_leader(workers, target.check))
    is_remote = out.is_remote or any(file.location.is_remote for file in inputs)
    stream = Stream(replace(options.stream, progress=_Watchful(options.stream.progress, workers)), is_remote)

    def write_own() -> _Share:
        own = share_of(bundle.weights, workers) + (bundle.small_files if workers.rank == 0 else [])
        with stream:
            non_finite = target.write(stream, own)
            partial = stream.crc_checker.hand_over() if stream.crc_checker and workers.size > 1 else []
        return _Share(non_finite, [str(file) for file in stream.unchecked], partial)

    with target.staged(workers):
        shares = workers.together(write_own)
        published = Published(
            non_finite={name: counts for share in shares for name, counts in share.non_finite.items()},
            unchecked=sorted({path for share in shares for path in share.unchecked}),
        )

        def conclude() -> None:
            if workers.size > 1:
                _combine_crcs(stream, shares)
            for file in set(inputs) - stream.files:
                file.ensure_unchanged()
            approve(published)

        by_leader(workers, conclude)
        target.publish(workers)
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
