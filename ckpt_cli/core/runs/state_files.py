"""The files that a trainer keeps beside the weights, and what losing each one costs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckpt_cli.core.containers.safetensors_file import parse_json, read_safetensors
from ckpt_cli.core.containers.sniff import Container, found_instead, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.zip_reader import read_directory
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.io.location import Location, corrupt
from ckpt_cli.core.runs.health import Health
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.optimizers import holds_optimizer
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint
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
    return bool(save.holding(FileRole.OPTIMIZER)) or holds_optimizer(table.client_state)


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
    if table.run.scheduler is None:
        missing.update(save.lacking(FileRole.SCHEDULER))
    if save.tag is None:
        missing.update(save.lacking(FileRole.OPTIMIZER))
        if not save.holding(FileRole.OPTIMIZER):  # the run's other saves have theirs in a tag
            missing.update(save.lacking(FileRole.POINTER))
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
    for name in sorted(save.names):
        location = save.path / name
        if str(location) not in opened and _is_checked(save, name):
            try:
                check_file(location, stream)
            except DamagedError as error:
                health = health.lowered_beside(_ceiling_without(save, name) or Level.FULL, error.problems[:1])
    return health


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
    """Raises `DamagedError` unless this torch, safetensors or JSON file is whole."""
    if location.is_folder():
        listing = location.listing()
        if any(name.endswith(".distcp") for name in listing) and not any(
            name.endswith(".metadata") for name in listing
        ):
            raise DamagedError("missing-file", ".metadata is missing", location, _DIED_HINT)
        return
    file = location.open()
    container = sniff(file)
    if location.name.endswith(".json"):
        parse_json(location.read_whole(), location, "content")
    elif container is Container.SAFETENSORS:
        read_safetensors(file)
    elif container is Container.TORCH_LEGACY:
        read_torch(file)
    elif container is not Container.TORCH_ZIP:
        raise corrupt(file, f"expected a torch or safetensors file, found {found_instead(file)}")
    elif (directory := read_directory(file)).has_crcs and stream is not None:
        entries = directory.stored_entries()
        with Stream(stream, location.is_remote) as reading:
            reading.scan("Checking CRCs", [[Piece(each, 0, UINT8, each.nbytes)] for each in entries], lambda *_: None)
