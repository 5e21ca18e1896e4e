"""Plans every rank file of one model's folder for another world size, and refuses before anything is written."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.errors import CkptError, UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.fsdp.rank_files import Series, read_rank, series_in
from ckpt_cli.core.layouts.fsdp.write.dtensors import START_ANEW
from ckpt_cli.core.layouts.fsdp.write.gathering import entries_of
from ckpt_cli.core.layouts.fsdp.write.model import WRAPPER, ModelRanks
from ckpt_cli.core.layouts.fsdp.write.optimizer import OptimizerRanks
from ckpt_cli.core.layouts.layout import Resized
from ckpt_cli.core.layouts.options import ResizeOptions
from ckpt_cli.core.stream.output import OutputFile

_RECORD = "fsdp_config.json"


def resized_folder(folder: Location, options: ResizeOptions) -> Resized:
    """The folder must have been read as one whole save. The plan's files have no folder in their names."""
    size = options.world_size
    if options != ResizeOptions(size):
        message = "is an FSDP checkpoint, and --stage, --sub-group-size and --round-robin are ZeRO's"
        raise CkptError("usage", message, folder, "Give only --world-size.")
    assert size is not None
    found = series_in(folder, folder.listing())
    model_series = next(series for series in found if series.is_model)
    model = ModelRanks(model_series, found[model_series])
    record = read_settings(folder / _RECORD) if (folder / _RECORD).is_file() else None
    is_flat = _version(model, record, folder) == 1
    plan = Resized(size, has_replicas=len(model.mesh.sizes) > 1, unread=model.gathered.unread())
    for series, locations in found.items():
        target = Series(series.stem, size)
        plan.superseded += locations.values()
        if series.is_model:
            # On one rank FSDP1 does not shard, and takes only whole tensors.
            plan.files += [partial(model.file, target, rank, is_flat and size == 1) for rank in range(size)]
        elif series.is_optimizer:
            optimizer = OptimizerRanks(series, locations, model, is_flat, size)
            plan.files += [partial(optimizer.file, target, rank) for rank in range(size)]
            plan.unread += optimizer.gathered.unread()
        else:
            # Each rank has a random state of its own. New ranks take the old ones' in turn.
            donors = [rank % len(locations) for rank in range(size)]
            plan.files += [
                partial(_extra_state, series, donor, locations[donor], target.name(rank))
                for rank, donor in enumerate(donors)
            ]
            plan.unread += [entry for each in locations.values() for entry in entries_of(each.open())]
    if isinstance(record, dict):
        content = json.dumps(record | {"world_size": size}, indent=4)
        plan.files.append(partial(OutputFile.of, _RECORD, content.encode()))
        plan.superseded.append(folder / _RECORD)
    return plan


def _version(model: ModelRanks, record: Any, folder: Location) -> int:
    if model.modules:
        return 1 if WRAPPER in model.modules else 2
    version = record.get("FSDP_version") if isinstance(record, dict) else None
    if version not in (1, 2):
        message = f"neither its state dict nor an {_RECORD} says whether FSDP1 or FSDP2 saved it"
        raise UnsupportedError("missing-file", message, folder, START_ANEW)
    return int(version)


def _extra_state(series: Series, rank: int, location: Location, name: str) -> OutputFile:
    """Written anew, since the folder inside a torch file names its rank."""
    return torch_file(name, read_rank(series, rank, location)[1], records_name=True)
