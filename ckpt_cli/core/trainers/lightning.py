"""Lightning and Fabric: `.ckpt` files or folders, a `version_N` for each start, and counts of batches that can lag."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PureWindowsPath
from typing import Any, ClassVar

from ckpt_cli.core import hints
from ckpt_cli.core.containers.nodes import Ordered
from ckpt_cli.core.containers.plain import integer, plain, version_tuple
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.errors import Problem, if_readable
from ckpt_cli.core.formatting import by_numbers, counted
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts.dcp.stored import METADATA
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.sources import counters_of
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.keys import rekeyed
from ckpt_cli.core.trainers.deepspeed import LATEST
from ckpt_cli.core.trainers.metrics import Metrics, is_number, recorded_path
from ckpt_cli.core.trainers.trainer import Correction, FileRole, Trainer

VERSION_KEY = "pytorch-lightning_version"
_SUFFIX = ".ckpt"
_TAG = "checkpoint"
_START = "version_"
_SHARDED_STATE = "meta.pt"
_HYPERPARAMETERS = "hyper_parameters"
_LOGGED_SETTINGS = "hparams.yaml"

_COUNTERS = ("ready", "started", "processed", "completed")
_BATCHES = "epoch_loop.batch_progress"
_LOOP_STATE = "epoch_loop.state_dict"
_STEPPED = "_batches_that_stepped"
# From 2.0, and before it.
_OPTIMIZER_LOOPS = ("epoch_loop.automatic_optimization", "epoch_loop.batch_loop.optimizer_loop")


class Lightning(Trainer):
    name = "lightning"
    title = "Lightning"
    tag_names = (_TAG,)
    files: ClassVar = {r"meta\.pt": FileRole.CLOSING}
    counters_file = _SHARDED_STATE
    newest_alias = "last.ckpt"
    trips_over_damaged_files = True
    settings_keys = (_HYPERPARAMETERS, "datamodule_hyper_parameters")
    export_suffix = _SUFFIX
    logged_arguments = (_LOGGED_SETTINGS,)

    def owns_name(self, name: str, is_folder: bool) -> bool:
        return name.endswith(_SUFFIX)

    def is_one_save(self, folder: Location, listing: Mapping[str, Listed]) -> bool:
        return _TAG in listing and listing[_TAG].is_folder and LATEST in listing

    def is_passage(self, name: str) -> bool:
        return name == "lightning_logs" or number_after(name, _START) is not None

    def claims(self, name: str, is_folder: bool, names: Collection[str], role: str | None) -> bool:
        return _SHARDED_STATE in names or super().claims(name, is_folder, names, role)

    def missing_from(self, folder: Location, names: Collection[str], usual: set[str]) -> set[str]:
        return usual | {_SHARDED_STATE} if METADATA in names else usual

    def read_counters(self, file: Location) -> Any:
        return read_torch(file.open())

    def resume_call(self, path: str, lacks_frozen: bool, before: Sequence[str]) -> list[str]:
        lines = list(before)
        if lacks_frozen:
            lines.append("model.strict_loading = False")
        return [*lines, f"trainer.fit(model, ckpt_path={path!r})"]

    def metrics(self, saves: Mapping[Location, Source | None]) -> Metrics | None:
        """Each save has its own score, and the newest of each folder says which was the best."""
        steps: dict[Location, int] = {}
        monitors: dict[Location, list[dict[str, Any]]] = {}
        for path, source in saves.items():
            if source is None or not path.name.endswith(_SUFFIX):
                continue
            with if_readable():
                state = path / _SHARDED_STATE
                saved = (
                    self.read_counters(state) if source.location == path and state.is_file() else counters_of(source)
                )
                if states := list(_monitors_in(saved).values()):
                    steps[path], monitors[path] = integer(saved.get("global_step")) or 0, states
        if not monitors:
            return None
        best = []
        for path in {path.parent: path for path in sorted(steps, key=steps.__getitem__)}.values():
            for monitor in monitors[path]:
                best += recorded_path(path, monitor.get("best_model_path"))
        scores: dict[Location, Any] = {path: states[0].get("current_score") for path, states in monitors.items()}
        name = str(next(iter(monitors.values()))[0]["monitor"])
        return Metrics(name=name, by_path={path: each for path, each in scores.items() if is_number(each)}, best=best)

    def hyperparameters(self, table: Checkpoint) -> Mapping[str, Any]:
        return {_HYPERPARAMETERS: table.client_state.get(_HYPERPARAMETERS)}

    def rankings(self, table: Checkpoint) -> dict[str, set[str]]:
        """Each callback lists all the files that it has saved and not removed."""
        ranked = {key: each.get("best_k_models") for key, each in _monitors_in(table.client_state).items()}
        return {
            key: {PureWindowsPath(path).name for path in each} for key, each in ranked.items() if isinstance(each, dict)
        }

    def same_settings(self, home: Location, other_home: Location) -> bool | None:
        """The logger writes the hyperparameters as a start begins, so they are there even if its only save died."""
        with if_readable():
            return (home.parent / _LOGGED_SETTINGS).read_whole() == (other_home.parent / _LOGGED_SETTINGS).read_whole()
        return None

    def last_start(self, home: Location, run: Location) -> Location | None:
        logs = home.parent.parent
        if not home.parent.name.startswith(_START) or run not in (logs, logs.parent, logs.parent.parent):
            return None
        return logs / max((name for name in logs.listing() if name.startswith(_START)), key=by_numbers)

    def recognise(self, table: Checkpoint) -> Checkpoint:
        """Marks a Lightning checkpoint as one, and gives its keys the names that the LightningModule has."""
        if table.layout == "dcp":
            table = _with_sharded_state(table)
        if VERSION_KEY not in table.client_state:
            return table
        table = replace(table, framework=self.name)
        version = table.client_state[VERSION_KEY]
        prefix = _wrapper_prefix(version_tuple(version)) if table.run.is_deepspeed else ""
        if not prefix or not all(name.startswith(prefix) for name in table.entries):
            return table
        versions = table.module_versions
        if isinstance(versions, dict) and isinstance(versions.get("_metadata"), dict):
            inner = {f"{path}.": each for path, each in versions["_metadata"].items()}
            renamed = ((path[len(prefix) : -1], each) for path, each in inner.items() if path.startswith(prefix))
            versions = {"_metadata": Ordered(renamed)}
        return replace(
            table,
            entries=rekeyed(table.entries, lambda name: name.removeprefix(prefix)),
            module_versions=versions,
            notes=[*table.notes, f"Removed the prefix `{prefix}` that Lightning {version} added to every key."],
        )

    def progress_warnings(self, table: Checkpoint) -> list[Problem]:
        lag = _lag_of(table)
        if lag is None or _is_made_up_for(table, lag):
            return []
        message = f"its batch progress lags the optimizer's steps, which shifts the data position on resume: {lag}"
        path = table.save_folder if table.run.is_deepspeed else table.location
        hint = f"{hints.command('restore', path, '--to', 'DIR', '--fix-progress')} writes a corrected copy."
        return [Problem("progress-lag", message, str(table.location), hint)]

    def progress_correction(self, table: Checkpoint, accumulation: int | None) -> Correction | None:
        if "loops" not in table.client_state:
            return None
        lag = _lag_of(table, accumulation)
        if lag is None:
            return Correction("The batch progress was right already.")
        note = f"Corrected the batch progress: {lag}."
        return Correction(note, partial(_correct, lag), is_for=lambda name: "optim_states" not in name)


def _with_sharded_state(table: Checkpoint) -> Checkpoint:
    """A sharded save has only the weights and the optimizers in its distributed checkpoint, and all else beside it."""
    state = table.location / _SHARDED_STATE
    with if_readable():
        if isinstance(saved := read_torch(state.open()), dict):
            return replace(table, client_state={**saved, **table.client_state})
    is_lightnings = table.location.name.endswith(_SUFFIX) or state.is_file()
    return replace(table, run=replace(table.run, lost_settings=str(state))) if is_lightnings else table


def _wrapper_prefix(version: tuple[int, ...]) -> str:
    """What that release's DeepSpeed strategy put before every key."""
    if not version or version >= (2, 1):
        return ""
    return "module." if version < (1, 8) else "_forward_module."


def _monitors_in(saved: Any) -> dict[str, dict[str, Any]]:
    """The states of the callbacks that rank checkpoints. Without a monitor, the "best" is only the last."""
    callbacks = plain(saved.get("callbacks")) if isinstance(saved, Mapping) else None
    states = callbacks.items() if isinstance(callbacks, dict) else ()
    return {key: each for key, each in states if isinstance(each, dict) and each.get("monitor")}


@dataclass(frozen=True)
class Lag:
    """`ModelCheckpoint` saves inside `on_train_batch_end`, before the batch is counted as completed.

    A resume then starts one batch early, and the lag in the totals grows with every resume.
    """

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


def _is_made_up_for(checkpoint: Checkpoint, lag: Lag) -> bool:
    """From 2.5, a resume counts the one batch that was processed and not yet completed."""
    state = checkpoint.client_state
    processed = integer(_at(state, "loops", "fit_loop", _BATCHES, "total", "processed"))
    is_one_behind = all(lag.trained[scope] - count == 1 for scope, count in lag.completed.items())
    is_recent = version_tuple(state.get(VERSION_KEY)) >= (2, 5)
    return is_recent and is_one_behind and processed == lag.trained["total"]


def _lag_of(checkpoint: Checkpoint, accumulation: int | None = None) -> Lag | None:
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


def _correct(lag: Lag, saved: Mapping[Any, Any]) -> None:
    """Change the counters in what a Lightning file, or a DeepSpeed model file, holds."""
    loop = _at(saved, "loops", "fit_loop")
    if not isinstance(_at(loop, _BATCHES), dict):
        return
    for scope, count in lag.trained.items():
        counters = loop[_BATCHES][scope]
        counters.update({name: max(count, integer(counters.get(name)) or 0) for name in _COUNTERS})
    # After an epoch's last batch, only a checkpoint that says the epoch was processed starts the next one.
    if loop[_BATCHES].get("is_last_batch") is True:
        for scope in lag.trained:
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
