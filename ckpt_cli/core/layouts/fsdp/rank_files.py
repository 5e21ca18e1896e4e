"""The names of a save's rank files, and the state that they hold beside the weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.zip_reader import root_folder
from ckpt_cli.core.errors import DamagedError, Problem, some_of
from ckpt_cli.core.formatting import ranks_text
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location

_VERL = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,9})_rank_(\d{1,9})\.pt")
_ACCELERATE = re.compile(r"((?:pytorch_model_fsdp|optimizer)(?:_\d{1,9})?)()_rank(\d{1,9})\.bin")


@dataclass(frozen=True)
class Series:
    """One file for each rank, such as all of the optimizer's."""

    stem: str
    world_size: int | None
    """accelerate's names do not give it."""

    @property
    def is_model(self) -> bool:
        return "model" in self.stem

    @property
    def is_optimizer(self) -> bool:
        return self.stem.startswith("optim")

    def name(self, rank: int) -> str:
        if self.world_size is None:
            return f"{self.stem}_rank{rank}.bin"
        return f"{self.stem}_world_size_{self.world_size}_rank_{rank}.pt"


def parsed(name: str) -> tuple[Series, int] | None:
    match = _VERL.fullmatch(name) or _ACCELERATE.fullmatch(name)
    return (Series(match[1], int(match[2]) if match[2] else None), int(match[3])) if match else None


def series_in(folder: Location, names: Iterable[str]) -> dict[Series, dict[int, Location]]:
    found: defaultdict[Series, dict[int, Location]] = defaultdict(dict)
    for name in names:
        if place := parsed(name):
            found[place[0]][place[1]] = folder / name
    sizes = {series.world_size for series in found}
    if len(sizes) > 1:
        message = f"holds the files of saves with different numbers of ranks: {some_of(sorted(map(str, sizes)))}"
        raise DamagedError("mixed-world-sizes", message, folder, "Move those of all but one save to another folder.")
    return {series: dict(sorted(ranks.items())) for series, ranks in found.items()}


def read_rank(series: Series, rank: int, location: Location) -> tuple[File, Any]:
    """torch names the folder inside a file after the path that it was saved to."""
    file = location.open()
    saved, first_name = read_torch(file), root_folder(file)
    first = parsed(f"{first_name}.pt") or parsed(f"{first_name}.bin")
    if first is not None and (first[0].stem, first[1]) != (series.stem, rank):
        raise wrong_rank(file, f"was saved as {first[0].name(first[1])}")
    return file, saved


def wrong_rank(file: File, evidence: str) -> DamagedError:
    return DamagedError("wrong-rank", evidence, file, f"Files were renamed or swapped. {COPY_AGAIN}")


def missing_ranks(series: Series, present: Iterable[int], world_size: int, folder: Location) -> list[Problem]:
    missing = sorted(set(range(world_size)).difference(present))
    message = f"lacks {ranks_text(missing)} of {world_size:,}: {some_of(map(series.name, missing), 3)}"
    hint = f"If each node saved to its own disk, gather their files in one folder. {COPY_AGAIN}"
    return [Problem("missing-rank", message, str(folder), hint)] if missing else []


def step_in(series: Series, saved: Any) -> int | None:
    """The count of an optimizer, or of the scheduler in verl's extra state."""
    if not isinstance(saved, dict):
        return None
    if not series.is_optimizer:
        scheduler = saved.get("lr_scheduler")
        return integer(scheduler.get("last_epoch")) if isinstance(scheduler, dict) else None
    states = saved.get("state")
    first = next(iter(states.values()), None) if isinstance(states, dict) else None
    return integer(first.get("step")) if isinstance(first, dict) else None


def mixed_steps(series: Series, steps: Mapping[int, int | None], folder: Location) -> list[Problem]:
    ranks: defaultdict[int, list[int]] = defaultdict(list)
    for rank, step in steps.items():
        if step is not None:
            ranks[step].append(rank)
    found = some_of(f"step {step:,} on {ranks_text(each)}" for step, each in ranks.items())
    message = f"its {series.stem} files are of different saves: {found}"
    return [Problem("mixed-steps", message, str(folder), COPY_AGAIN)] if len(ranks) > 1 else []
