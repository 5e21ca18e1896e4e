"""Whether a checkpoint is shown to be an earlier step of the same model and run as one that stays."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckpt_cli.core.containers.metadata import AVERAGE_OF, MADE_FROM
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.operations.prune.save_names import name_of
from ckpt_cli.core.operations.prune.settings import lasting_settings
from ckpt_cli.core.runs.health import Depth, Health
from ckpt_cli.core.runs.judge import judge
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.metrics import metrics_of
from ckpt_cli.core.runs.order import COPYING_S, Point
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.state_files import has_optimizer
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor
from ckpt_cli.core.trainers.registry import TRAINERS
from ckpt_cli.core.trainers.trainer import FileRole

_SLICE = re.compile(r"@tp\d+$")


@dataclass(frozen=True)
class Span:
    """When the first and the last of a save's own files were written. An evaluation's results are none of them."""

    first: float
    last: float

    @classmethod
    def of(cls, save: Save) -> Span:
        top = save.own_path

        def is_own(path: str) -> bool:
            whole, role = str(top / path), save.file_role(path)
            return (role is not None and role.is_of_one_step) or any(
                whole == str(each.location) or each.layout.owns_below(whole.removeprefix(f"{each.location}/"))
                for each in save.sources
            )

        times = [each.modified or 0 for path, each in save.files().items() if not path or is_own(path)]
        return cls(min(times, default=math.inf), max(times, default=0))

    def may_follow(self, other: Span) -> bool:
        return self.last > other.first + COPYING_S


class Lineage:
    def __init__(
        self, verified: Mapping[Save, Health], spans: Mapping[Save, Span], points: Mapping[Save, Point | None]
    ) -> None:
        """`verified` stay whole. Only the series that has got furthest is the run, and any other is someone else's."""
        self._spans, self._points = spans, points
        counted = (save for save in verified if points[save])
        ordered = sorted(counted, key=lambda save: (points[save], save.is_wrapped), reverse=True)
        heads = sorted(ordered, key=lambda save: (verified[save].level is not Level.FULL, not name_of(save).is_counted))
        self._series = name_of(heads[0]).series if heads else None
        # Of `fold0` and `fold1`, neither is more the run than the other.
        series = {name_of(save).series for save in spans}
        self._is_one_of_several = sum(_words(each) == _words(self._series or ()) for each in series) > 1
        self._head = heads[0].name if heads else "a checkpoint that verifies"
        self._later = [_Record(verified[save]) for save in ordered if name_of(save).series == self._series]

    def successor_of(self, save: Save) -> Health | str:
        """The later step of its run, or why none is shown. Raises if it cannot be read."""
        name = name_of(save)
        if not name.is_counted:
            return "its name is not a step's"
        if name.series != self._series:
            return f"its name is not of the series of {self._head}"
        if self._is_one_of_several:
            return "its name is that of one of several folds or trials"
        health = judge(save, Depth.SAMPLES)
        if health.checkpoint is None:
            raise CkptError.of([*health.problems, *health.limits])
        own, doubts = _Record(health), []
        for later in self._later:
            doubt = next(self._doubts(own, later), None)
            if doubt is None:
                return later.health
            doubts.append(doubt)
        return doubts[0]

    def _doubts(self, own: _Record, later: _Record) -> Iterator[str]:
        save, other = own.save, later.save
        has_later_epoch = save.epoch is not None and other.epoch is not None and save.epoch > other.epoch
        if (self._points[save] or ()) >= (self._points[other] or ()) or has_later_epoch:
            yield f"it is not earlier than {other.name}"
        yield from own.differences_from(later)
        if own.checkpoint.metadata.keys() & {AVERAGE_OF, MADE_FROM} or (own.is_only_weights and later.can_resume):
            yield "it is an export or an average, and no save of the trainer's"
        if any(save.name in ranked - later.rankings.get(key, ranked) for key, ranked in own.rankings.items()):
            yield f"it is of another run than {other.name}, whose ranking lacks it"
        if self._spans[save].may_follow(self._spans[other]):
            yield f"it was written after {other.name}"


def runs_among(saves: Sequence[Save]) -> list[list[Save]]:
    """Those that are whole and can be read, in groups whose records do not contradict each other. All oldest first."""
    runs: list[tuple[_Record, list[Save]]] = []
    for save in reversed(saves):
        health = judge(save, Depth.SAMPLES)
        if health.checkpoint is None or health.is_slimmed:
            continue
        own = _Record(health)
        members = next((members for newest, members in runs if not any(own.differences_from(newest))), None)
        if members is None:
            runs.append((own, [save]))
        else:
            members.insert(0, save)
    return [members for _, members in runs]


@dataclass(frozen=True)
class _Record:
    """What a save records of the run that it is of."""

    health: Health

    @property
    def save(self) -> Save:
        return self.health.save

    @property
    def checkpoint(self) -> Checkpoint:
        assert self.health.checkpoint is not None
        return self.health.checkpoint

    @property
    def can_resume(self) -> bool:
        return self.health.level is Level.FULL

    @property
    def is_only_weights(self) -> bool:
        """It never had an optimizer's state, nor anything else that marks a trainer's save."""
        save = self.save
        is_marked = self.health.is_slimmed or save.tag or save.holding(FileRole.CLOSING)
        return not is_marked and not has_optimizer(save, self.checkpoint)

    def differences_from(self, later: _Record) -> Iterator[str]:
        """What shows that the two are not of one model and run."""
        name = later.save.name
        has_more_models = len(self.save.other_models) > len(later.save.other_models)
        has_more_models |= not self.save.adapters.keys() <= later.save.adapters.keys()
        if has_more_models or not _is_same_model(self.checkpoint, later.checkpoint):
            yield f"it holds other weights than {name}"
        if shared := self.losses.keys() & later.losses.keys():
            # A log is carried through every resume, so it outweighs a name or a seed that a restart has changed.
            differing = [f"loss at step {at:,}" for at in sorted(shared) if self.losses[at] != later.losses[at]]
        else:
            differing = [key for key, value in self.facts.items() if later.facts.get(key, value) != value]
        if differing:
            yield f"it is of another run than {name}, by its {some_of(differing, 2)}"

    @cached_property
    def losses(self) -> dict[int, str]:
        """As text, so that NaN equals NaN."""
        return {step: repr(loss) for step, loss in metrics_of([self.save]).losses}

    @cached_property
    def facts(self) -> dict[str, str]:
        """What stays the same all through a run, also if it is resumed. As text, so that NaN equals NaN."""
        return lasting_settings(self.save, self.checkpoint)

    @cached_property
    def rankings(self) -> dict[str, set[str]]:
        return {key: names for trainer in TRAINERS for key, names in trainer.rankings(self.checkpoint).items()}


def _words(series: Sequence[str]) -> list[str]:
    return ["#" if word[0].isdigit() else word for word in series]


def _is_same_model(one: Checkpoint, other: Checkpoint) -> bool:
    """By names and shapes. A tensor-parallel rank's slice does not have the shape of the whole."""
    if {_SLICE.sub("", name) for name in one.entries} != {_SLICE.sub("", name) for name in other.entries}:
        return False
    if not one.tensors.keys().isdisjoint(other.absent):  # this may be the only save with the frozen weights
        return False
    pairs = ((tensor, other.entries.get(name)) for name, tensor in one.tensors.items())
    return all(tensor.shape == each.shape for tensor, each in pairs if isinstance(each, Tensor))
