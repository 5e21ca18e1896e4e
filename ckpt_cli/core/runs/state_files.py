"""The files that Trainer, accelerate and `Restorer` keep beside the weights, and what losing each one costs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ckpt_cli.core.containers.safetensors_file import parse_json, read_safetensors
from ckpt_cli.core.containers.sniff import Container, found_instead, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.zip_reader import read_directory
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.io.location import Location, corrupt
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.names import (
    CLOSING_FILES,
    DATA_POSITION,
    OPTIMIZER,
    OTHER_ROLES,
    RESUME_STATE,
    SCHEDULER,
    TRAINER_STATE,
)
from ckpt_cli.core.trainers.optimizers import holds_optimizer

_CHECKED = re.compile(r".*\.(pt|pth|safetensors)|training_args\.bin|pytorch_model.*\.bin|(adapter_)?config\.json")
_DIED_HINT = "The save died before it was whole."


@dataclass(frozen=True)
class Loss:
    problem: Problem
    ceiling: Level


def has_optimizer(candidate: Candidate, checkpoint: Checkpoint) -> bool:
    if checkpoint.is_slimmed:
        return False
    if checkpoint.run.has_optimizer:
        return True
    if checkpoint.run.is_deepspeed:
        has_masters = any(tensor.group is not None for tensor in checkpoint.tensors.values())
        return has_masters or checkpoint.layout != "zero0" or bool(checkpoint.run.groups)
    return has_optimizer_file(candidate) or holds_optimizer(checkpoint.client_state)


def has_optimizer_file(candidate: Candidate) -> bool:
    return any(map(OPTIMIZER.fullmatch, candidate.names))


def has_scheduler_file(candidate: Candidate) -> bool:
    return any(map(SCHEDULER.fullmatch, candidate.names))


def lacks_closing_file(candidate: Candidate) -> bool:
    return bool(candidate.usual_names.intersection(CLOSING_FILES) - candidate.names)


def is_trainers(candidate: Candidate) -> bool:
    return not candidate.usual_names.isdisjoint({TRAINER_STATE, "training_args.bin"})


def state_file_losses(candidate: Candidate, checkpoint: Checkpoint, stream: StreamOptions | None) -> Iterator[Loss]:
    """With `stream`, CRCs are checked too."""
    opened = {str(file) for file in checkpoint.files} | {problem.path for problem in checkpoint.problems}
    for name in sorted(_expected(candidate, checkpoint) - candidate.names):
        problem = Problem("missing-file", f"{name} is missing", str(candidate.path), _DIED_HINT)
        yield Loss(
            problem, Level.WEIGHTS if name in ("latest", DATA_POSITION, *OTHER_ROLES) else _ceiling_without(name)
        )
    for name in sorted(candidate.names):
        location, ceiling = candidate.path / name, _ceiling_without(name)
        if (ceiling is not Level.FULL or _CHECKED.fullmatch(name)) and name[0] != "." and str(location) not in opened:
            try:
                check_file(location, stream)
            except DamagedError as error:
                yield Loss(error.problems[0], ceiling)


def missing_random_states(candidate: Candidate) -> list[Problem]:
    if TRAINER_STATE not in candidate.names or any(name.startswith("rng_state") for name in candidate.names):
        return []
    message = "has no rng_state file, so dropout and shuffling will differ from an uninterrupted run"
    return [Problem("no-random-state", message, str(candidate.path))]


def _expected(candidate: Candidate, checkpoint: Checkpoint) -> set[str]:
    usual = candidate.usual_names
    expected = set(usual.intersection(CLOSING_FILES))
    if candidate.role:
        expected |= usual.intersection((DATA_POSITION, *OTHER_ROLES))
    if checkpoint.run.scheduler is None:
        expected |= set(filter(SCHEDULER.fullmatch, usual))
    if candidate.number is not None and is_trainers(candidate):
        expected.add(TRAINER_STATE)
    if candidate.source is not None and not candidate.source.is_tag:
        expected |= set(filter(OPTIMIZER.fullmatch, usual))
        if "latest" in usual and not has_optimizer_file(candidate):
            expected.add("latest")
    return expected


def _ceiling_without(name: str) -> Level:
    if name in CLOSING_FILES or RESUME_STATE.fullmatch(name):
        return Level.WEIGHTS
    if OPTIMIZER.fullmatch(name):
        return Level.NO_OPTIMIZER
    return Level.NO_SCHEDULER if SCHEDULER.fullmatch(name) else Level.FULL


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
