"""The steps from a bundle to a published output, for one process or many."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.io.remote import RemoteLocation
from ckpt_cli.core.publish.bundle import Bundle, Crew, Solo, by_leader, share_of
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
    crew: Crew = field(default_factory=Solo)


@dataclass(frozen=True)
class Delivery:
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


def deliver(
    bundle: Bundle,
    out: Location,
    inputs: Sequence[File],
    options: WriteOptions,
    approve: Callable[[Delivery], object] = lambda _: None,
) -> Delivery:
    """Write `bundle` at `out`. `approve` sees the outcome before anything is published, and may raise."""
    crew = options.crew
    target = (
        RemoteTarget(out, bundle, options.force)
        if isinstance(out, RemoteLocation)
        else LocalTarget(out, bundle, options.force, options.fsync)
    )
    by_leader(crew, lambda: _protect_inputs(bundle, out, inputs))
    if options.dry_run:
        return Delivery(by_leader(crew, target.check))
    is_remote = out.is_remote or any(file.location.is_remote for file in inputs)
    stream = Stream(replace(options.stream, progress=_Watchful(options.stream.progress, crew)), is_remote)

    def write_own() -> _Share:
        own = share_of(bundle.weights, crew) + (bundle.small_files if crew.rank == 0 else [])
        with stream:
            non_finite = target.write(stream, own)
            partial = stream.ledger.hand_over() if stream.ledger and crew.size > 1 else []
        return _Share(non_finite, [str(file) for file in stream.unchecked], partial)

    with target.staged(crew):
        shares = crew.together(write_own)
        delivery = Delivery(
            non_finite={name: counts for share in shares for name, counts in share.non_finite.items()},
            unchecked=sorted({path for share in shares for path in share.unchecked}),
        )

        def conclude() -> None:
            if crew.size > 1:
                _combine_crcs(stream, shares)
            for file in set(inputs) - stream.files:
                file.ensure_unchanged()
            approve(delivery)

        by_leader(crew, conclude)
        target.publish(crew)
    return delivery


def _combine_crcs(stream: Stream, shares: Sequence[_Share]) -> None:
    """A zip entry is read in parts by several workers, and only all parts together can be checked."""
    with stream:
        for blob, ranges in (each for share in shares for each in share.partial_crcs):
            for start, stop, crc in ranges:
                assert stream.ledger is not None
                stream.ledger.record(blob, start, stop, crc)


def _protect_inputs(bundle: Bundle, out: Location, inputs: Sequence[File]) -> None:
    refuse_tag_folder(out.parent if bundle.replaces is None else out)
    if bundle.replaces is None:
        refuse_inputs([out], inputs)
    elif out.is_folder():
        refuse_inputs([out / name for name in out.listing() if bundle.replaces.fullmatch(name)], inputs)


class _Watchful:
    """Progress that also stops the work once another member of the crew has failed."""

    def __init__(self, progress: Progress, crew: Crew) -> None:
        self._progress, self._crew = progress, crew

    def begin(self, label: str, total_nbytes: int) -> None:
        self._progress.begin(label, total_nbytes)

    def advance(self, nbytes: int) -> None:
        self._crew.check()
        self._progress.advance(nbytes)
