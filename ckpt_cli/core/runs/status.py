"""The list of a run's saves, at far less than the cost of opening them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.records import json_fields
from ckpt_cli.core.runs.health import Depth, Health, State
from ckpt_cli.core.runs.in_progress import is_being_written, last_change
from ckpt_cli.core.runs.judge import judge, judge_for_list
from ckpt_cli.core.runs.order import oldest_first
from ckpt_cli.core.runs.position import Position, step_in_table
from ckpt_cli.core.runs.save import Files, Save
from ckpt_cli.core.trainers.metrics import Metrics
from ckpt_cli.core.trainers.trainer import FileRole

_SLACK_NBYTES = 256
_SLACK_SHARE = 0.001
_SMALL_FILES_SHARE = 0.05

_Sizes = Mapping[str, int]


@json_fields(
    *("name", "path", "step", "state", "judged_by", "latest", "problems"),
    *("bytes", "modified", "loss", "metric", "best"),
)
@dataclass(frozen=True)
class Status:
    """One row of the list."""

    save: Save = field(repr=False)
    step: int | None
    state: State
    judged_by: str
    """`listing` if it only has the files, and their sizes, of one that was opened; else `headers` or `data`."""
    problems: Sequence[Problem]
    bytes: int
    modified: float | None
    """When its last file was written, in seconds since 1970."""
    loss: float | None
    metric: float | None
    best: bool

    @property
    def name(self) -> str:
        return (self.save.source or self.save.path).name

    @property
    def path(self) -> str:
        return str(self.save.source.location if self.save.source else self.save.path)

    @property
    def latest(self) -> bool:
        return self.save.is_latest


@dataclass(frozen=True)
class _Opened:
    """An intact save that was opened, and that vouches for those which have its listing."""

    health: Health
    sizes: _Sizes
    is_named_by_step: bool


def statuses_of(
    saves: Sequence[Save], own: Health | None, metrics: Metrics, also: Sequence[Location], spare_files: int
) -> list[Status]:
    """Oldest first. A save is opened if its listing is unlike any intact one's, or while `spare_files` last.

    `own` is the verdict on the one that is open already.
    """
    files = {save: save.files() for save in saves}
    healths: dict[Save, Health] = {}
    positions: dict[Save, Position] = {}
    examples: list[_Opened] = []
    owns = [save for save in saves if own and save.source == own.save.source]
    for save in dict.fromkeys([*owns, *reversed(saves)]):
        sizes = _sizes(save, files[save])
        example = next((each for each in examples if _are_alike(sizes, each.sizes)), None)
        listed = judge(save, Depth.LISTING)
        if example is not None:
            spare_files -= len(sizes)
        if example is not None and spare_files < 0 and listed.is_intact and save not in owns:
            healths[save] = replace(listed, level=example.health.level)
            positions[save] = _position(save, trusts_name=example.is_named_by_step)
            continue
        health = own if own and save in owns else judge_for_list(save, also)
        table_step = step_in_table(health.checkpoint) if health.checkpoint else None
        positions[save] = _position(save, trusts_name=table_step == save.named_position.step)
        healths[save] = replace(health, checkpoint=None)  # a long run's tables would fill the memory
        if example is None and health.is_intact and not health.flaws:
            examples.append(_Opened(healths[save], sizes, positions[save].step == save.named_position.step))
    ordered = oldest_first({save: positions[save] for save in saves})
    return [_row(save, healths[save], positions[save].step, files, metrics) for save in ordered]


def _position(save: Save, trusts_name: bool) -> Position:
    """A name that the files have confirmed saves a read, which for some trainers is of the whole run's log."""
    named = save.named_position
    is_plain_step = named.step is not None and named.epoch is None
    return named if trusts_name and is_plain_step else save.position


def _row(save: Save, health: Health, step: int | None, files: Mapping[Save, Files], metrics: Metrics) -> Status:
    return Status(
        save,
        step,
        State.BEING_WRITTEN if is_being_written(save, health.state, files) else health.state,
        health.depth.name.lower(),
        health.limits if health.level is None and not health.flaws else health.flaws,
        bytes=sum(listed.nbytes for listed in files[save].values()),
        modified=last_change(files[save]),
        loss=metrics.loss_at(step),
        metric=metrics.metric_of(save.path, step),
        best=save.path in metrics.best,
    )


def _sizes(save: Save, files: Files) -> _Sizes:
    """Those of its models' and its trainer's files. Empty for a lone file, of which a listing says too little."""
    if save.source is None or "" in files:
        return {}
    sizes: dict[str, int] = {}
    for number, source in enumerate(save.sources):
        place = f"{source.location}/".removeprefix(f"{save.own_path}/")  # a tag has another name in each save
        inside = (path for path in files if f"{path}/".startswith(place))
        sizes |= {f"{number}:{path.removeprefix(place)}": files[path].nbytes for path in inside}
    for path, listed in files.items():
        role = save.usual_roles.get(path.partition("/")[0])
        if role is FileRole.CLOSING:
            sizes[path] = min(listed.nbytes, 1)  # it may hold a log, which grows
        elif role is not None and role.is_of_one_step:
            sizes[path] = listed.nbytes
    return sizes


def _are_alike(sizes: _Sizes, others: _Sizes) -> bool:
    if not sizes or sizes.keys() != others.keys():
        return False
    return sizes == others or all(abs(sizes[name] - nbytes) <= _slack(nbytes) for name, nbytes in others.items())


def _slack(nbytes: int) -> float:
    """From one save to the next, a file's size changes only by the digits of a few counters."""
    return max(min(_SLACK_NBYTES, _SMALL_FILES_SHARE * nbytes), _SLACK_SHARE * nbytes)
