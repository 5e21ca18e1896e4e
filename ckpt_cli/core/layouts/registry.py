"""Every layout that is read. Nothing else in the core names one."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts.dcp.hub_shards import HubShards
from ckpt_cli.core.layouts.dcp.layout import Dcp
from ckpt_cli.core.layouts.deepspeed.layout import DeepSpeed
from ckpt_cli.core.layouts.files import Files
from ckpt_cli.core.layouts.fsdp.layout import Fsdp
from ckpt_cli.core.layouts.layout import Layout
from ckpt_cli.core.layouts.megatron.distributed import MegatronDistributed
from ckpt_cli.core.layouts.megatron.ranks import MegatronRanks
from ckpt_cli.core.layouts.slimmed import Slimmed
from ckpt_cli.core.table.checkpoint import Checkpoint

TAGS = DeepSpeed()
"""What a folder that `latest` names is taken for, even if it is empty."""
FILES = Files()
"""What a file is taken for when no layout owns it."""
MEGATRON_FOLDERS = MegatronDistributed()
SLIMMED = Slimmed()
"""It comes after the layouts whose files it replaces, since a killed prune leaves some of both."""

LAYOUTS: list[Layout] = [
    TAGS,
    MEGATRON_FOLDERS,  # before the layout that it is a kind of
    Dcp(),
    HubShards(),
    MegatronRanks(),
    Fsdp(),
    SLIMMED,
    FILES,
]


def layout_in(names: Collection[str]) -> Layout | None:
    """The first layout that has files of these names."""
    return next((layout for layout in LAYOUTS if layout.holds(names)), None)


def layout_at(folder: Location, listing: Mapping[str, Listed]) -> Layout | None:
    files = [name for name, listed in listing.items() if not listed.is_folder]
    folders = [name for name, listed in listing.items() if listed.is_folder]
    return next((layout for layout in LAYOUTS if layout.recognises(folder, files, folders)), None)


def layout_of(checkpoint: Checkpoint) -> Layout:
    """A table that was made in memory counts as a plain file's."""
    return next((layout for layout in LAYOUTS if checkpoint.layout in layout.titles), FILES)


def describe(checkpoint: Checkpoint) -> str:
    """A few words on what kind of checkpoint this is."""
    parts, run = [layout_of(checkpoint).titles.get(checkpoint.layout, checkpoint.layout)], checkpoint.run
    if run.world_size:
        parts.append(counted(run.world_size, "rank"))
    if run.is_deepspeed:
        parts += [f"{axis} parallel {size}" for axis, size in run.mesh.items()]
    elif run.mesh:
        parts.append(f"mesh {' x '.join(f'{axis} {size}' for axis, size in run.mesh.items())}")
    if run.step is not None:
        parts.append(f"step {run.step:,}")
    return ", ".join(parts)


def may_hold_optimizer(place: Location) -> bool:
    """False only for a folder that can be read, and holds none. The judge of the save reports any damage."""
    with if_readable():
        if place.is_folder() and (layout := layout_at(place, place.listing())):
            return layout.holds_optimizer(place)
    return True
