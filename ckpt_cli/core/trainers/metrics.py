"""The losses, metrics and best save that a run's trainer recorded."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

from ckpt_cli.core.io.location import Location

Curve = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Metrics:
    losses: Curve = ()
    """The training loss, by step."""
    name: str | None = None
    """Of the metric that chose the best."""
    by_step: Mapping[int, float] = field(default_factory=dict)
    by_path: Mapping[Location, float] = field(default_factory=dict)
    best: Sequence[Location] = ()
    """One for each thing that was monitored. It may have been deleted since."""
    last_step: int = -1
    """Up to which the log goes."""

    def loss_at(self, step: int | None) -> float | None:
        """The last that was logged by then, unless the log ends earlier."""
        if step is None or step > self.last_step:
            return None
        index = bisect_right(self.losses, step, key=lambda point: point[0])
        return self.losses[index - 1][1] if index else None

    def metric_of(self, path: Location, step: int | None) -> float | None:
        return self.by_path.get(path, None if step is None else self.by_step.get(step))


def recorded_path(save: Location, recorded: Any) -> list[Location]:
    """The save that another names. Only the last name counts, as the run may have moved, or be from Windows."""
    return [save.parent / PureWindowsPath(recorded).name] if isinstance(recorded, str) and recorded else []


def is_number(value: Any) -> bool:
    return type(value) in (int, float)
