"""Whether a checkpoint is shown to be an earlier step of the same model and run as one that stays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ckpt_cli.core.containers.metadata import AVERAGE_OF, MADE_FROM
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.operations.prune.save_names import name_of
from ckpt_cli.core.runs.health import Depth, Health
from ckpt_cli.core.runs.identity import RunRecord, Span
from ckpt_cli.core.runs.judge import judge
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.order import Point
from ckpt_cli.core.runs.save import Save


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
        self._later = [RunRecord(verified[save]) for save in ordered if name_of(save).series == self._series]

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
        own, doubts = RunRecord(health), []
        for later in self._later:
            doubt = next(self._doubts(own, later), None)
            if doubt is None:
                return later.health
            doubts.append(doubt)
        return doubts[0]

    def _doubts(self, own: RunRecord, later: RunRecord) -> Iterator[str]:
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


def _words(series: Sequence[str]) -> list[str]:
    return ["#" if word[0].isdigit() else word for word in series]
