"""A new run's arguments against those that the old run saved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.operations.diff.settings import SettingsDiff, compare_settings, read_arguments
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.runs.health import Health
from ckpt_cli.core.trainers.registry import SETTINGS_KEYS, TRAINERS
from ckpt_cli.core.trainers.restorer import STEP_FILE

_FILES = [name for trainer in TRAINERS for name in (*trainer.argument_files, *trainer.logged_arguments)]


@dataclass(frozen=True)
class NewArgument:
    name: str
    saved: Any
    new: Any


@json_fields("saved_in", "same_keys", "only_in_saved", "only_in_new", "changed")
@dataclass(frozen=True)
class ArgumentCheck:
    saved_in: str
    diff: SettingsDiff
    """A is the saved run, and B the new one."""

    same_keys = Alias[bool]("diff.has_same_keys")
    only_in_saved = Alias[list[str]]("diff.only_in_a")
    only_in_new = Alias[list[str]]("diff.only_in_b")

    @property
    def changed(self) -> list[NewArgument]:
        return [NewArgument(each.name, each.a, each.b) for each in self.diff.changed]


def check_arguments(health: Health, run: Location, new: Any, ignore: Sequence[str]) -> ArgumentCheck:
    """Of several saved sets, the one that shares the most keys with `new` is taken to be its counterpart."""
    checks = [
        ArgumentCheck(where, compare_settings(saved, new, [*ignore, *_derived_in(where)]))
        for where, saved in _saved_arguments(health, run)
    ]
    if not checks:
        message = f"has no saved arguments to compare with: looked for {', '.join(_FILES)} and hyperparameters"
        raise CkptError("no-saved-arguments", message, health.save.path, "Leave out --args.")
    # The log's copy has its secrets masked, so only the save's own can show that one has changed.
    return max(checks, key=lambda check: (len(check.diff.same) + len(check.diff.changed), -len(check.diff.masked)))


def _derived_in(file: str) -> list[str]:
    return [glob for each in TRAINERS if file.endswith(tuple(each.argument_files)) for glob in each.derived_arguments]


def _saved_arguments(health: Health, run: Location) -> Iterator[tuple[str, Any]]:
    save, checkpoint = health.save, health.checkpoint
    damaged = {problem.path for problem in health.problems}
    folders = [save.path] if save.is_wrapped else []
    folders.append(save.path.parent)
    if save.path.parent.name == "checkpoints":  # Lightning's logger writes hparams.yaml above it
        folders.append(save.path.parent.parent)
    for folder in dict.fromkeys([*folders, run]):
        for location in (folder / name for name in _FILES):
            if location.is_file() and str(location) not in damaged:
                yield str(location), read_arguments(location)
    if checkpoint is None:
        return
    states = {str(checkpoint.location): checkpoint.client_state}
    if STEP_FILE in save.names and str(step_file := save.path / STEP_FILE) not in damaged:
        states[str(step_file)] = read_torch(step_file.open())
    for where, state in states.items():
        for key in SETTINGS_KEYS if isinstance(state, dict) else ():
            if isinstance(saved := plain(state.get(key), limits.JSON_VALUES), dict):
                yield f"{where} ({key})", saved
    if isinstance(checkpoint.run.config, dict):
        yield f"{checkpoint.location} (ds_config)", plain(checkpoint.run.config, limits.JSON_VALUES)
