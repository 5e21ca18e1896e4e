"""How much of a run's state a resume gets back."""

from __future__ import annotations

from enum import Enum

from ckpt_cli.core.errors import CkptError


class Level(str, Enum):
    """Best first. Each level gives up what the one above it gave up, and one thing more."""

    FULL = "full"
    NO_SCHEDULER = "no-scheduler"
    NO_OPTIMIZER = "no-optimizer"
    WEIGHTS = "weights"
    PARTIAL = "partial"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def named(cls, name: str) -> Level:
        try:
            return cls(str(name).strip().lower().replace("_", "-"))
        except ValueError:
            raise CkptError("usage", f"'{name}' is not a level", hint=f"Choose from: {', '.join(cls)}.") from None

    @property
    def depth(self) -> int:
        return list(Level).index(self)

    def reaches(self, wanted: Level) -> bool:
        return self.depth <= wanted.depth

    def at_most(self, ceiling: Level) -> Level:
        return ceiling if self.reaches(ceiling) else self

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]

    @property
    def load_arguments(self) -> dict[str, bool]:
        """For DeepSpeed's `load_checkpoint`."""
        return {
            "load_module_strict": self is not Level.PARTIAL,
            "load_optimizer_states": self.reaches(Level.NO_SCHEDULER),
            "load_lr_scheduler_states": self is Level.FULL,
            "load_module_only": not self.reaches(Level.NO_OPTIMIZER),
        }


_MEANINGS = {
    Level.FULL: "everything that the run saved",
    Level.NO_SCHEDULER: "weights, optimizer and step; the scheduler starts anew",
    Level.NO_OPTIMIZER: "weights and step; the optimizer and the scheduler start anew",
    Level.WEIGHTS: "the weights only",
    Level.PARTIAL: "only the weights whose names and shapes fit",
}
