"""The verdict on one save: what is wrong with it, and the level that it can still resume at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum

from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.kinds import UNSOUND
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.table.checkpoint import Checkpoint


class Depth(IntEnum):
    """How much of a save is looked at. Short of `DATA`, its level is an upper bound."""

    LISTING = 0
    HEADERS = 1
    """Values are read only if the files count different steps."""
    SAMPLES = 2
    """Also a few values of each weight, which show a file of another save."""
    DATA = 3


class State(str, Enum):
    RESUMABLE = "resumable"
    WEIGHTS_ONLY = "weights-only"
    DAMAGED = "damaged"
    BEING_WRITTEN = "being-written"
    UNREAD = "not-read"
    """Its layout is one that we refuse, so it may be healthy."""


@dataclass(frozen=True)
class Health:
    save: Save
    depth: Depth
    level: Level | None = None
    """None if nothing can be had from it."""
    checkpoint: Checkpoint | None = None
    problems: Sequence[Problem] = ()
    """Its damage; or, if `is_unread`, why it could not be checked."""
    beside_weights: Sequence[Problem] = ()
    """Those of `problems` that a reader of the main model never meets."""
    absences: Sequence[Problem] = ()
    """Those of `problems` that say only that a whole part is gone, as when someone has freed the disk."""
    limits: Sequence[Problem] = ()
    """What keeps it below `full` and is not damage, such as an optimizer that was never saved."""
    warnings: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    is_unread: bool = False
    """It may be healthy."""
    error: CkptError | None = None
    """What stopped the look at it."""
    without_masters: bool = False
    """Only its model file is sound."""
    trainer_can_load: bool = True
    """False if only our own reader can still put its weights together."""
    unchecked: Sequence[str] = ()
    """Files whose data has no checksum."""

    @property
    def is_intact(self) -> bool:
        return self.level is not None and not self.problems

    @property
    def is_slimmed(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.is_slimmed

    @property
    def is_damaged(self) -> bool:
        return bool(self.problems) and not self.is_unread

    @property
    def flaws(self) -> list[Problem]:
        """Its problems, and the signs of damage that a user may accept at their own risk."""
        return [*self.problems, *(each for each in self.warnings if each.kind in UNSOUND)]

    @property
    def has_whole_model(self) -> bool:
        """A doubt that a reader would raise by itself, and that the user can accept, does not count against it."""
        if self.checkpoint is None:
            return False
        return all(each in self.beside_weights or each in self.checkpoint.warnings for each in self.flaws)

    @property
    def has_optimizer(self) -> bool:
        return self.level is not None and self.level.reaches(Level.NO_SCHEDULER)

    @property
    def state(self) -> State:
        """Only the run's other saves can show that it is being written."""
        if self.is_unread or (self.level is None and not self.problems):
            return State.UNREAD
        if self.level is None or any(each not in self.absences for each in self.flaws):
            return State.DAMAGED
        return State.RESUMABLE if self.has_optimizer else State.WEIGHTS_ONLY

    def lowered(self, ceiling: Level, problems: Sequence[Problem] = (), limits: Sequence[Problem] = ()) -> Health:
        level = self.level and self.level.at_most(ceiling)
        return replace(self, level=level, problems=[*self.problems, *problems], limits=[*self.limits, *limits])

    def lowered_beside(self, ceiling: Level, problems: Sequence[Problem], are_absences: bool = False) -> Health:
        """For damage outside the files of the main model."""
        absences = [*self.absences, *problems] if are_absences else self.absences
        return replace(
            self.lowered(ceiling, problems), beside_weights=[*self.beside_weights, *problems], absences=absences
        )
