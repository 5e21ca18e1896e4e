"""Whether each checkpoint of a run is complete, at far less than the cost of opening them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnreachableError, if_readable
from ckpt_cli.core.frameworks.names import step_in_name
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.options import FOR_RESUME, ReadOptions
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.runs.steps import saved_step
from ckpt_cli.core.runs.tables import open_source

# From one save to the next, a file's size changes only by the digits of a few counters.
_SLACK_NBYTES = 256
_SLACK_SHARE = 0.001


@json_fields("name", "path", "complete", "opened", "latest", "global_steps", "problems")
@dataclass(frozen=True)
class Status:
    """What its structure shows. Its data was not read, so its CRCs are unchecked."""

    source: Source
    global_steps: int | None
    problems: Sequence[Problem]
    is_unread: bool = False
    """Its layout is one that we refuse, so it may be healthy."""
    is_opened: bool = True
    """False if it was judged by having the files, and their sizes, of one that was opened."""

    name = Alias[str]("source.name")
    complete = Alias[bool]("is_complete")
    opened = Alias[bool]("is_opened")
    latest = Alias[bool]("source.is_latest")

    @property
    def path(self) -> str:
        return str(self.source.location)

    @property
    def is_complete(self) -> bool:
        return not self.problems


def status_of(source: Source, options: ReadOptions) -> Status:
    try:
        checkpoint = open_source(source, replace(FOR_RESUME, also=options.also if source.is_tag else ()))
    except UnreachableError:
        raise
    except CkptError as error:
        return Status(source, None, error.problems, is_unread=not isinstance(error, DamagedError))
    return Status(source, checkpoint.step, checkpoint.problems)


def statuses_of(sources: Sequence[Source], own: Status | None, options: ReadOptions, spare_files: int) -> list[Status]:
    """A checkpoint is opened if its listing is unlike any complete one's, or while `spare_files` last, newest first."""
    complete = [(own, _sizes(own.source))] if own and own.is_complete and len(sources) > 1 else []
    found: dict[Source, Status] = {}
    for source in reversed(sources):
        if own and source.location == own.source.location:
            found[source] = replace(own, source=source)
            continue
        sizes = _sizes(source)
        spare_files -= len(sizes)
        like = next((status for status, others in complete if _are_alike(sizes, others)), None)
        if like is None or spare_files >= 0:
            found[source] = status_of(source, options)
            complete += [(found[source], sizes)] if found[source].is_complete and like is None else []
        else:
            found[source] = Status(source, _step(source, like), (), is_opened=False)
    return [found[source] for source in sources]


def _sizes(source: Source) -> dict[str, int]:
    """Empty where a listing says too little: for a file, and for a checkpoint with folders of its own."""
    with if_readable():
        listing = source.location.listing() if source.location.is_folder() else {}
        if not any(map(source.layout.is_inner, listing)):
            return {name: listed.nbytes for name, listed in listing.items() if not listed.is_folder}
    return {}


def _are_alike(sizes: Mapping[str, int], others: Mapping[str, int]) -> bool:
    return (
        bool(sizes)
        and sizes.keys() == others.keys()
        and all(
            abs(sizes[name] - nbytes) <= max(_SLACK_NBYTES, _SLACK_SHARE * nbytes) for name, nbytes in others.items()
        )
    )


def _step(source: Source, like: Status) -> int | None:
    if like.global_steps is None:
        return None
    named = step_in_name(source.name)
    if named is not None and step_in_name(like.source.name) == like.global_steps:
        return named
    return saved_step(source)
