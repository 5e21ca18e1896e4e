"""The losses, metrics and best checkpoint that a run's trainer recorded."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any, Protocol

from ckpt_cli.core.containers.plain import integer, plain
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.runs.tables import counters_of
from ckpt_cli.core.trainers.names import TRAINER_STATE

BEST = "best"
Curve = Sequence[tuple[int, float]]


class Found(Protocol):
    """The scanner's `Candidate`, which needs this module for `--tag best`."""

    @property
    def path(self) -> Location: ...

    @property
    def source(self) -> Source | None: ...

    @property
    def names(self) -> frozenset[str]: ...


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


def metrics_of(saves: Sequence[Found]) -> Metrics:
    """Trainer's newest state has the whole log. Lightning keeps a score in each checkpoint."""
    with_state = [each.path for each in saves if TRAINER_STATE in each.names]
    for folder in sorted(with_state, key=lambda path: by_numbers(path.name), reverse=True):
        with if_readable():  # its save may have died
            return _trainers(folder)
    return _lightnings([each for each in saves if each.path.name.endswith(".ckpt")])


def _trainers(folder: Location) -> Metrics:
    state = read_settings(folder / TRAINER_STATE)
    state = state if isinstance(state, dict) else {}
    log = state.get("log_history") if isinstance(state.get("log_history"), list) else []
    curves: dict[str, dict[int, float]] = {}
    for row in log or ():
        step = integer(row.get("step")) if isinstance(row, dict) else None
        for key, value in row.items() if step is not None else ():
            if step is not None and _is_number(value):
                curves.setdefault(key, {})[step] = float(value)
    # The state does not say which metric it ranks by, only its best value.
    ranked = (key for key in curves if key.startswith("eval_") and state.get("best_metric") in curves[key].values())
    name = next(ranked, "eval_loss" if "eval_loss" in curves else None)
    best = _beside(folder, state.get("best_model_checkpoint"))
    losses, last_step = sorted(curves.get("loss", {}).items()), integer(state.get("global_step")) or -1
    return Metrics(losses, name, curves.get(name or "", {}), best=best, last_step=last_step)


def _lightnings(saves: Sequence[Found]) -> Metrics:
    found: dict[Location, tuple[int, list[dict[str, Any]]]] = {}
    for save in saves:
        with if_readable():
            saved = counters_of(save.source) if save.source else None
            if monitors := list(monitors_in(saved).values()):
                found[save.path] = integer((saved or {}).get("global_step")) or 0, monitors
    if not found:
        return Metrics()
    newest = {path.parent: path for path in sorted(found, key=lambda path: found[path][0])}
    best = [
        at for path in newest.values() for each in found[path][1] for at in _beside(path, each.get("best_model_path"))
    ]
    scores: dict[Location, Any] = {path: monitors[0].get("current_score") for path, (_, monitors) in found.items()}
    name = str(next(iter(found.values()))[1][0]["monitor"])
    return Metrics(name=name, by_path={path: each for path, each in scores.items() if _is_number(each)}, best=best)


def monitors_in(saved: Any) -> dict[str, dict[str, Any]]:
    """The states of Lightning's callbacks that rank checkpoints. Without a monitor, the "best" is only the last."""
    callbacks = plain(saved.get("callbacks")) if isinstance(saved, Mapping) else None
    states = callbacks.items() if isinstance(callbacks, dict) else ()
    return {key: each for key, each in states if isinstance(each, dict) and each.get("monitor")}


def _beside(save: Location, recorded: Any) -> list[Location]:
    """The run may have been moved since, or saved on Windows, so only the last name counts."""
    return [save.parent / PureWindowsPath(recorded).name] if isinstance(recorded, str) and recorded else []


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
