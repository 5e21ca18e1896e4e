"""The state of each checkpoint of a run, at far less than the cost of opening them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnreachableError, if_readable
from ckpt_cli.core.health.spot_check import disagreements_of_counts
from ckpt_cli.core.io.location import Listed
from ckpt_cli.core.kinds import UNSOUND
from ckpt_cli.core.layouts.options import FOR_RESUME, ReadOptions
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.runs.in_progress import last_change, looks_unfinished
from ckpt_cli.core.runs.metrics import Metrics
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.state_files import has_optimizer, lacks_closing_file
from ckpt_cli.core.runs.steps import position_of, saved_step
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.names import TRAINER_STATE, step_in_name

# From one save to the next, a file's size changes only by the digits of a few counters.
_SLACK_NBYTES = 256
_SLACK_SHARE = 0.001

Files = Mapping[str, Listed]


class State(str, Enum):
    RESUMABLE = "resumable"
    WEIGHTS_ONLY = "weights-only"
    DAMAGED = "damaged"
    BEING_WRITTEN = "being-written"
    UNREAD = "not-read"
    """Its layout is one that we refuse, so it may be healthy."""


@json_fields(
    *("name", "path", "complete", "opened", "latest", "global_steps", "problems"),
    *("step", "state", "bytes", "modified", "loss", "metric", "best"),
)
@dataclass(frozen=True)
class Status:
    """What its structure shows. Its data was not read, so its CRCs are unchecked."""

    candidate: Candidate = field(repr=False)
    state: State
    problems: Sequence[Problem] = ()
    global_steps: int | None = None
    is_opened: bool = True
    """False if it was judged by having the files, and their sizes, of one that was opened."""
    step: int | None = None
    """Unlike `global_steps`, which is the engine's count, it is there for any layout."""
    bytes: int = 0
    modified: float | None = None
    """When its last file was written, in seconds since 1970."""
    loss: float | None = None
    metric: float | None = None
    best: bool = False

    complete = Alias[bool]("is_complete")
    opened = Alias[bool]("is_opened")
    latest = Alias[bool]("candidate.is_latest")

    @property
    def name(self) -> str:
        return (self.candidate.source or self.candidate.path).name

    @property
    def path(self) -> str:
        source = self.candidate.source
        return str(source.location if source else self.candidate.path)

    @classmethod
    def of(cls, candidate: Candidate, checkpoint: Checkpoint, problems: Sequence[Problem]) -> Status:
        has_lost_shards = any(each.kind == "weights-only" for each in checkpoint.warnings)
        resumes = has_optimizer(candidate, checkpoint) and not (has_lost_shards or lacks_closing_file(candidate))
        state = State.DAMAGED if problems else State.RESUMABLE if resumes else State.WEIGHTS_ONLY
        return cls(candidate, state, problems, checkpoint.step)

    @property
    def is_complete(self) -> bool:
        return not self.problems


def status_of(candidate: Candidate, options: ReadOptions) -> Status:
    source = candidate.source
    if source is None:
        troubles = [candidate.trouble] if candidate.trouble else []
        return Status(candidate, State.UNREAD if candidate.is_unread else State.DAMAGED, troubles)
    read = replace(FOR_RESUME, also=options.also if source.is_tag else ())
    try:
        checkpoint = open_source(source, read)
        torn = [each for each in disagreements_of_counts(checkpoint) if each.kind in UNSOUND]
        return Status.of(candidate, checkpoint, [*checkpoint.problems, *torn])
    except DamagedError as error:
        if error.kind == "missing-rank":
            with if_readable():  # if all its shards were deleted, its weights may still be whole
                lesser = Status.of(candidate, open_source(source, replace(read, for_resume=False)), ())
                return replace(lesser, problems=error.problems)
        return Status(candidate, State.DAMAGED, error.problems)
    except UnreachableError:
        raise
    except CkptError as error:
        return Status(candidate, State.UNREAD, error.problems)


def statuses_of(
    candidates: Sequence[Candidate], own: Status | None, metrics: Metrics, options: ReadOptions, spare_files: int
) -> list[Status]:
    """A checkpoint is opened if its listing is unlike any complete one's, or while `spare_files` last, newest first."""
    files = {each: files_of(each) for each in candidates}
    own_files = next((files[each] for each in candidates if own and each.source == own.candidate.source), {})
    complete = [(own, _sizes(own.candidate, own_files))] if own and own.is_complete else []
    found: dict[Candidate, Status] = {}
    for candidate in reversed(candidates):
        sizes = _sizes(candidate, files[candidate])
        like = next((status for status, others in complete if _are_alike(sizes, others)), None)
        if own and candidate.source == own.candidate.source:
            found[candidate] = own
        elif like is None or (spare_files := spare_files - len(sizes)) >= 0 or _differ_around(candidate, like):
            found[candidate] = status_of(candidate, options)
            complete += [(found[candidate], sizes)] if found[candidate].is_complete and like is None else []
        else:
            found[candidate] = Status(candidate, like.state, (), _step(candidate, like), is_opened=False)
    for candidate, status in found.items():
        step = _step_of(status)
        found[candidate] = replace(
            status,
            candidate=candidate,
            state=State.BEING_WRITTEN
            if looks_unfinished(candidate, status.state is State.DAMAGED, files)
            else status.state,
            step=step,
            bytes=sum(listed.nbytes for listed in files[candidate].values()),
            modified=last_change(files[candidate]),
            loss=metrics.loss_at(step),
            metric=metrics.metric_of(candidate.path, step),
            best=candidate.path in metrics.best,
        )
    return [found[candidate] for candidate in candidates]


def files_of(candidate: Candidate) -> Files:
    with if_readable():
        return candidate.own_path.files()
    return {}


def _sizes(candidate: Candidate, files: Files) -> dict[str, int]:
    """Those of its weights' folder. Empty for a file, of which a listing says too little."""
    source = candidate.source
    if source is None or "" in files:
        return {}
    inner = (
        "" if source.location == candidate.own_path else f"{source.location}/".removeprefix(f"{candidate.own_path}/")
    )
    return {name.removeprefix(inner): listed.nbytes for name, listed in files.items() if name.startswith(inner)}


def _are_alike(sizes: Mapping[str, int], others: Mapping[str, int]) -> bool:
    return (
        bool(sizes)
        and sizes.keys() == others.keys()
        and all(
            abs(sizes[name] - nbytes) <= max(_SLACK_NBYTES, _SLACK_SHARE * nbytes) for name, nbytes in others.items()
        )
    )


def _differ_around(candidate: Candidate, like: Status) -> bool:
    """Whether their frameworks' files differ in number, which may change what they resume."""
    return len(candidate.names) != len(like.candidate.names)


def _step_of(status: Status) -> int | None:
    """As `position_of` has it, without reading a log of the whole run for each of Trainer's folders."""
    candidate = status.candidate
    if TRAINER_STATE in candidate.names and candidate.number is not None:
        return candidate.number
    return position_of(candidate).step if status.global_steps is None else status.global_steps


def _step(candidate: Candidate, like: Status) -> int | None:
    if like.global_steps is None or candidate.source is None or like.candidate.source is None:
        return None
    named = step_in_name(candidate.source.name)
    if named is not None and step_in_name(like.candidate.source.name) == like.global_steps:
        return named
    return saved_step(candidate.source)
