"""Lightning's count of batches, which can lag the optimizer's count of steps.

`ModelCheckpoint` saves inside `on_train_batch_end`, before the batch is counted as completed. A resume
then starts one batch early, and the lag in the totals grows with every resume.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.containers.plain import integer, plain, version_tuple
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.table.checkpoint import Checkpoint

_COUNTERS = ("ready", "started", "processed", "completed")
_BATCHES = "epoch_loop.batch_progress"
_LOOP_STATE = "epoch_loop.state_dict"
_STEPPED = "_batches_that_stepped"
# From 2.0, and before it.
_OPTIMIZER_LOOPS = ("epoch_loop.automatic_optimization", "epoch_loop.batch_loop.optimizer_loop")


@dataclass(frozen=True)
class Lag:
    steps: int
    completed: Mapping[str, int]
    """Batches on record, for the scopes "total" and "current" (this epoch)."""
    trained: Mapping[str, int]
    """Batches that the optimizer's steps took in, for the same scopes."""

    def __str__(self) -> str:
        scope = "total" if self.trained["total"] > self.completed["total"] else "current"
        return (
            f"{counted(self.completed[scope], 'batch', 'batches')} {'in all' if scope == 'total' else 'of this epoch'} "
            f"on record, but {self.trained[scope]:,} trained on by step {self.steps:,}"
        )


def progress_warnings(checkpoint: Checkpoint) -> list[Problem]:
    lag = lag_of(checkpoint)
    if lag is None or _is_made_up_for(checkpoint, lag):
        return []
    message = f"its batch progress lags the optimizer's steps, which shifts the data position on resume: {lag}"
    path = checkpoint.save_folder if checkpoint.run.is_deepspeed else checkpoint.location
    hint = f"{hints.command('restore', path, '--to', 'DIR', '--fix-progress')} writes a corrected copy."
    return [Problem("progress-lag", message, str(checkpoint.location), hint)]


def _is_made_up_for(checkpoint: Checkpoint, lag: Lag) -> bool:
    """From 2.5, a resume counts the one batch that was processed and not yet completed."""
    state = checkpoint.client_state
    processed = integer(_at(state, "loops", "fit_loop", _BATCHES, "total", "processed"))
    is_one_behind = all(lag.trained[scope] - count == 1 for scope, count in lag.completed.items())
    is_recent = version_tuple(state.get("pytorch-lightning_version")) >= (2, 5)
    return is_recent and is_one_behind and processed == lag.trained["total"]


def lag_of(checkpoint: Checkpoint, accumulation: int | None = None) -> Lag | None:
    """`accumulation` is the batches in a step, for a checkpoint that does not record it."""
    loop = _at(checkpoint.client_state, "loops", "fit_loop")
    batches = _at(loop, _BATCHES)
    counts = {
        (scope, name): integer(_at(batches, scope, name)) for scope in ("total", "current") for name in _COUNTERS[2:]
    }
    known = {key: count for key, count in counts.items() if count is not None}
    steps, epoch_steps = _steps(loop, "total"), _steps(loop, "current")
    if len(known) < len(counts) or not steps:
        return None
    accumulation = accumulation or _recorded_accumulation(checkpoint)
    completed = {scope: known[scope, "completed"] for scope in ("total", "current")}
    processed, is_last_batch = known["current", "processed"], _at(batches, "is_last_batch") is True
    # Steps times accumulation is too many wherever an epoch ended on a short step, so `processed` comes first.
    if processed > completed["current"]:
        if accumulation:
            has_stepped = is_last_batch or completed["current"] < epoch_steps * accumulation
        else:
            has_stepped = integer(_at(loop, _LOOP_STATE, _STEPPED)) != steps or processed - completed["current"] > 1
        current = processed if has_stepped else completed["current"]
    else:
        current = max(completed["current"], epoch_steps * (1 if is_last_batch else accumulation or 1))
    total = max(known["total", "processed"] + current - processed, completed["total"], current, steps)
    trained = {"total": total, "current": current}
    return None if trained == completed else Lag(steps, completed, trained)


def correct(saved: Mapping[Any, Any], lag: Lag) -> None:
    """Change the counters in what a Lightning file, or a DeepSpeed model file, holds."""
    loop = _at(saved, "loops", "fit_loop")
    if not isinstance(_at(loop, _BATCHES), dict):
        return
    for scope, count in lag.trained.items():
        counters = loop[_BATCHES][scope]
        counters.update({name: max(count, integer(counters.get(name)) or 0) for name in _COUNTERS})
    # After an epoch's last batch, only a checkpoint that says the epoch was processed starts the next one.
    for scope in lag.trained if loop[_BATCHES].get("is_last_batch") is True else ():
        if isinstance(epochs := _at(loop, "epoch_progress", scope), dict) and "started" in epochs:
            epochs["processed"] = epochs["started"]
    # The loggers' step. Lightning adds the missing one on resume only while it sees the lag.
    stepped = integer(_at(loop, _LOOP_STATE, _STEPPED))
    if stepped is not None and stepped < lag.steps:
        loop[_LOOP_STATE][_STEPPED] = stepped + 1


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _steps(loop: Any, scope: str) -> int:
    """0 under manual optimization, where steps say nothing of batches."""
    progress = [_at(loop, f"{name}.optim_progress") for name in _OPTIMIZER_LOOPS]
    if _at(progress[1], "optimizer_position") not in (None, 0, 1):  # before 2.0, each optimizer's step was counted
        return 0
    return max(integer(_at(each, "optimizer", "step", scope, "completed")) or 0 for each in progress)


def _recorded_accumulation(checkpoint: Checkpoint) -> int | None:
    settings = plain(checkpoint.client_state.get("hyper_parameters"))
    recorded = (
        _at(checkpoint.run.config, "gradient_accumulation_steps"),
        _at(settings, "accumulate_grad_batches"),
        _at(settings, "trainer", "accumulate_grad_batches"),
    )
    return next((count for count in map(integer, recorded) if count and count > 0), None)
