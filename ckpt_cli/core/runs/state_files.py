"""The files that a trainer keeps beside the weights, and what losing each one costs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckpt_cli.core.adapters.config import ADAPTER_CONFIG, DEFAULT_ADAPTER
from ckpt_cli.core.containers.plain import integer, plain
from ckpt_cli.core.containers.safetensors_file import parse_json, read_safetensors
from ckpt_cli.core.containers.sniff import Container, found_instead, sniff
from ckpt_cli.core.containers.torch_reader import is_torch_file, read_archive, read_torch
from ckpt_cli.core.containers.zip_reader import ZipDirectory, read_directory
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.errors import DamagedError, Problem, if_readable
from ckpt_cli.core.health.finite import holds_nan, nan_in_optimizer
from ckpt_cli.core.io.location import Location, corrupt
from ckpt_cli.core.layouts import registry as layouts
from ckpt_cli.core.runs.health import Health
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.optimizers import holds_optimizer, learning_rates, step_counts
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.optimizer_state import state_tensors
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.trainer import FileRole

_CEILINGS = {
    FileRole.CLOSING: Level.WEIGHTS,
    FileRole.NEEDED: Level.WEIGHTS,
    FileRole.STATE: Level.WEIGHTS,
    FileRole.OPTIMIZER: Level.NO_OPTIMIZER,
    FileRole.SCHEDULER: Level.NO_SCHEDULER,
}
"""The best level that a save has without a file of each role."""
_CHECKED_ANYWHERE = re.compile(r".*\.(pt|pth|safetensors)|pytorch_model.*\.bin|(adapter_)?config\.json")
_CHECKABLE_SUFFIXES = (".pt", ".pth", ".bin", ".pkl", ".json")
_DIED_HINT = "The save died before it was whole."


def has_optimizer(save: Save, table: Checkpoint) -> bool:
    if table.is_slimmed:
        return False
    if table.run.has_optimizer:
        return True
    if table.tag is not None:  # a tag holds all of its optimizer, and only one without ZeRO may have none
        has_masters = any(tensor.group is not None for tensor in table.tensors.values())
        return has_masters or table.layout != "zero0" or bool(table.run.groups)
    places = [save.path / name for name in save.holding(FileRole.OPTIMIZER)]
    if places and all(map(layouts.may_hold_optimizer, places)):
        return True
    return bool(save.outside_optimizer) or holds_optimizer(table.client_state)


def lacks_scheduler(save: Save, table: Checkpoint) -> bool:
    if save.holding(FileRole.SCHEDULER) or table.run.scheduler is not None:
        return False
    return any(trainer.expects_scheduler(table, save.usual_names) for trainer in registry.TRAINERS)


def missing_files(save: Save, table: Checkpoint) -> list[str]:
    """What a resume needs, and the save's folder lacks."""
    missing = set(save.lacking(FileRole.CLOSING, FileRole.NEEDED))
    for trainer in save.trainers:
        missing.update(trainer.required_files(save.primary, save.usual_names))
    if save.role:
        missing |= save.usual_names.intersection(registry.OTHER_MODELS)
    missing.update(name for name in _adapter_configs(save) if not (save.path / name).is_file())
    if table.run.scheduler is None:
        missing.update(save.lacking(FileRole.SCHEDULER))
    if save.tag is None:
        missing.update(save.lacking(FileRole.OPTIMIZER))
        if not save.holding(FileRole.OPTIMIZER):  # the run's other saves have theirs in a tag
            missing.update(save.lacking(FileRole.POINTER))
    for trainer in save.trainers:
        missing = trainer.missing_from(save.path, save.names, missing)
    return sorted(missing - save.names)


def lowered_for_missing(health: Health, names: Iterable[str]) -> Health:
    save = health.save
    for name in names:
        problem = Problem("missing-file", f"{name} is missing", str(save.path), _DIED_HINT)
        health = health.lowered_beside(_ceiling_without(save, name) or Level.WEIGHTS, [problem], are_absences=True)
    return health


def lowered_for_damage(health: Health, table: Checkpoint, stream: StreamOptions | None) -> Health:
    """Checks the files of the save's folder that `table` has not read. With `stream`, their CRCs too."""
    save = health.save
    opened = {str(file) for file in table.files} | {problem.path for problem in health.problems}
    opened.add(str(table.location))
    names = [name for name in sorted(save.names) if _is_checked(save, name)]
    names += [name for name in _adapter_configs(save) if (save.path / name).is_file()]
    ceilings = {save.path / name: _ceiling_without(save, name) for name in names}
    ceilings |= dict.fromkeys(save.outside_optimizer.values(), Level.NO_OPTIMIZER)
    for location, ceiling in ceilings.items():
        if str(location) not in opened:
            try:
                check_file(location, stream)
            except DamagedError as error:
                health = health.lowered_beside(ceiling or Level.FULL, error.problems[:1])
    return health


def lowered_for_old_optimizer(health: Health) -> Health:
    """A save that died over an older one, or a careless copy, leaves an optimizer's file of another step.

    A low count alone is innocent, since a loss scaler skips steps and an optimizer may begin anew. So it also takes
    learning rates other than those that the scheduler last set.
    """
    save = health.save
    names = [*save.holding(FileRole.OPTIMIZER), *save.holding(FileRole.SCHEDULER)]
    if [save.file_role(name) for name in names] != [FileRole.OPTIMIZER, FileRole.SCHEDULER]:
        return health
    if not save.holding(FileRole.CLOSING) or not (save.path / names[0]).is_file():
        return health
    with if_readable():
        scheduler = read_torch((save.path / names[1]).open())
        set_rates = plain(scheduler.get("_last_lr")) if isinstance(scheduler, dict) else None
        if not isinstance(set_rates, list):
            return health
        optimizer = read_torch((save.path / names[0]).open())
        rates, step = learning_rates(optimizer), integer(scheduler.get("last_epoch"))
        if len(rates) != len(set_rates) or rates == set_rates or step is None or step != save.step:
            return health
        if (counts := step_counts(optimizer)) and counts[0] not in (None, step):
            message = f"is of step {counts[0]:,}, and the rest of the save of step {step:,}"
            hint = "Resume from an earlier checkpoint, or without the optimizer."
            problem = Problem("mixed-steps", message, str(save.path / names[0]), hint)
            return health.lowered_beside(Level.NO_OPTIMIZER, [problem])
    return health


def optimizer_counts(save: Save, table: Checkpoint) -> list[int | None]:
    """How many steps each of the save's optimizers has counted."""
    if table.tag is not None:
        return [table.run.optimizer_step]
    with if_readable():
        beside = [save.path / name for name in save.holding(FileRole.OPTIMIZER)]
        if files := [each.open() for each in beside if each.is_file()]:
            return [count for file in files for count in step_counts(read_torch(file))]
        counts = step_counts(dict(table.client_state))
        if counts or not table.run.has_optimizer:
            return counts
        ranks = filter(is_torch_file, reversed(table.files))
        return next(filter(None, (step_counts(read_torch(file)) for file in ranks)), [])
    return []


def _adapter_configs(save: Save) -> list[str]:
    """Those in the folders of its named adapters."""
    return [f"{name}/{ADAPTER_CONFIG}" for name in save.adapters if save.is_wrapped and name != DEFAULT_ADAPTER]


def _ceiling_without(save: Save, name: str) -> Level | None:
    role = save.file_role(name)
    return None if role is None else _CEILINGS.get(role)


def _is_checked(save: Save, name: str) -> bool:
    """A trainer's file of another kind, such as an empty mark that a save is whole, has nothing to check."""
    if name.startswith("."):
        return False
    if name.endswith(".json") and name in save.counters:  # it has been parsed, and may hold a long log
        return False
    if _CHECKED_ANYWHERE.fullmatch(name) or any(name in trainer.argument_files for trainer in save.trainers):
        return True
    is_checkable = name.endswith(_CHECKABLE_SUFFIXES) or ("." not in name and (save.path / name).is_folder())
    return _ceiling_without(save, name) is not None and is_checkable


def check_file(location: Location, stream: StreamOptions | None = None) -> None:
    """Raises `DamagedError` unless this torch, safetensors or JSON file is whole. `stream` has its data read."""
    if location.is_folder():
        listing = location.listing()
        if any(name.endswith(".distcp") for name in listing) and not any(
            name.endswith(".metadata") for name in listing
        ):
            raise DamagedError("missing-file", ".metadata is missing", location, _DIED_HINT)
        if layout := layouts.layout_at(location, listing) or layouts.layout_in(listing):
            part = layout.state_folder(location)
            if stream is not None:
                archives = (each for each in layout.archives(part) if each.has_crcs)
                entries = [entry for each in archives for entry in each.stored_entries()]
                _check_data(location, layout.optimizer_state(part), entries, stream)
        return
    file = location.open()
    container = sniff(file)
    if location.name.endswith(".json"):
        parse_json(location.read_whole(), location, "content")
    elif container is Container.SAFETENSORS:
        read_safetensors(file)
    elif container is Container.TORCH_LEGACY:
        state = state_tensors(read_torch(file))
        if stream is not None:
            _check_data(location, (each.data for each in state), (), stream)
    elif container is Container.TORCH_ZIP:
        directory = read_directory(file)
        if stream is not None:
            entries = directory.stored_entries() if directory.has_crcs else []
            _check_data(location, _state_in(directory), entries, stream)
    else:
        raise corrupt(file, f"expected a torch or safetensors file, found {found_instead(file)}")


def _state_in(directory: ZipDirectory) -> list[Data]:
    with if_readable():  # it may be a TorchScript program, and the CRCs tell of damage
        return [each.data for each in state_tensors(read_archive(directory))]
    return []


def _check_data(location: Location, state: Iterable[Data], entries: Iterable[Blob], options: StreamOptions) -> None:
    """Reads each byte once: an optimizer's `state` for NaN, and all `entries` for their CRCs."""
    with Stream(options, location.is_remote) as stream:
        if (checker := stream.crc_checker) is not None:
            checker.remembers_whole_reads = True
        has_nan = holds_nan(state, stream)
        rest = [each for each in entries if checker is not None and not checker.is_tracking(each)]
        stream.scan("Checking CRCs", [[Piece(each, 0, UINT8, each.nbytes)] for each in rest], lambda *_: None)
    if has_nan:
        raise DamagedError.of([nan_in_optimizer(location)])
