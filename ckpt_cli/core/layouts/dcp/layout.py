"""A distributed checkpoint of any program: its items, nested again as they were saved."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ckpt_cli.core import limits
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.containers.zip_reader import ZipDirectory
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import DamagedError, some_of
from ckpt_cli.core.io.location import COPY_AGAIN, Location
from ckpt_cli.core.layouts.dcp.stored import DCP_FILE, METADATA, Stored
from ckpt_cli.core.layouts.files import table_of
from ckpt_cli.core.layouts.layout import Layout, Source
from ckpt_cli.core.layouts.nested import other_weights
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.table.checkpoint import Checkpoint, amended, is_extra_state
from ckpt_cli.core.table.optimizer_state import are_moments, is_moment, is_named_as_optimizer, is_optimizer

_OPTIMIZERS_ITEM = re.compile(r"(.*?\.)??(state|param_groups)\..*")
_DEEPEST_OPTIMIZER = 2  # torch's own recipe saves the model and the optimizer under one key, `app`
_Path = tuple[Any, ...]


class Dcp(Layout):
    titles: ClassVar = {"dcp": "torch.distributed.checkpoint"}

    def owns(self, name: str) -> bool:
        return name == METADATA or bool(DCP_FILE.fullmatch(name))

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        return nested_table(_unless_megatrons(source.location), options)

    def left_out_of(self, checkpoint: Checkpoint, path: str) -> Mapping[str, Any] | None:
        """Every item is in the table or in its client state. A file that `.metadata` does not name holds no item."""
        is_listed = any(file.location.path.endswith(path) for file in checkpoint.files)
        return {} if self.owns(path) and is_listed else None

    def state_folder(self, folder: Location) -> Checkpoint:
        return Checkpoint(folder, "dcp", {}, _unless_megatrons(folder).files)

    def beside_optimizer(self, folder: Location) -> list[str]:
        items = {name: _OPTIMIZERS_ITEM.fullmatch(name) for name in Stored(folder).names}
        optimizers = {match[1] for match in items.values() if match and match[2] == "param_groups"}
        return [name for name, match in items.items() if not match or match[1] not in optimizers]

    def archives(self, checkpoint: Checkpoint) -> Iterator[ZipDirectory]:
        """Each chunk is a torch file inside another file."""
        return Stored(checkpoint.location).archives()

    def optimizer_state(self, checkpoint: Checkpoint) -> Iterator[Data]:
        stored = Stored(checkpoint.location)
        optimizers = _optimizers(stored)
        for name in stored.names:
            top, *inner = stored.paths.get(name) or (name,)
            is_state = (top,) in optimizers and any(str(part).partition(".")[0] == "state" for part in inner)
            if is_state or is_moment(name):
                yield from stored.floating_chunks(name)


def _unless_megatrons(folder: Location) -> Stored:
    stored = Stored(folder)
    if any("/shard_" in name and not stored.is_tensor(name) for name in stored.names):
        message = "is Megatron's, but lacks its metadata.json, which is written last"
        raise DamagedError("missing-metadata", message, folder, COPY_AGAIN)
    return stored


def nested_table(stored: Stored, options: ReadOptions) -> Checkpoint:
    root: dict[Any, Any] = {}
    needed = []
    optimizers = _optimizers(stored) if options.key is None else set()
    for name in stored.names:
        *parents, last = stored.paths.get(name) or (name,)
        is_spare = any(tuple(parents[:depth]) in optimizers for depth in range(1, _DEEPEST_OPTIMIZER + 1))
        if not is_spare:
            needed.append(name)
        holder = root
        for part in parents:
            holder = holder.setdefault(part, {})
        is_lazy = is_spare and not options.thorough
        holder[last] = stored.tensor(name, is_lazy) if stored.is_tensor(name) else stored.value(name)
    return amended(_table(_with_lists(root), stored, options.key), warnings=stored.stray_file_warnings(needed))


def _optimizers(stored: Stored) -> set[_Path]:
    """The keys that lead to each optimizer. Its many chunks are located only if they are read."""
    found: set[_Path] = set()
    for path in stored.paths.values():
        for depth in range(1, min(len(path), _DEEPEST_OPTIMIZER + 1)):
            keys, inner = tuple(path[:depth]), path[depth:]
            if keys in found:
                break
            if is_named_as_optimizer(keys[-1]) and (are_moments(inner[-1:]) or is_optimizer(dict.fromkeys(inner))):
                found.add(keys)
                break
    return found


def _table(root: dict[Any, Any], stored: Stored, key: str | None) -> Checkpoint:
    """A module's keys at the top level, as torchtitan saves them, are the weights; all beside them is other state."""
    own = {name: each for name, each in root.items() if isinstance(each, TorchTensor) or is_extra_state(str(name))}
    rest = {name: each for name, each in root.items() if name not in own}
    others = [name for name in other_weights(rest) if name.partition(".")[0] not in ("train_state", "dataloader")]
    if key is not None or others or not any("." in str(name) for name in own):
        return table_of(root, stored.folder, "dcp", stored.files, key)
    notes = [f"Left out the other state beside the weights: {some_of(rest, 8)}."] if rest else []
    return replace(table_of(own, stored.folder, "dcp", stored.files, None), client_state=rest, notes=notes)


def _with_lists(value: Any, depth: int = 0) -> Any:
    """Flattening turned a list's positions into keys."""
    if type(value) is not dict or depth > limits.NESTING:
        return value
    members = {key: _with_lists(member, depth + 1) for key, member in value.items()}
    is_list = depth and members and list(members) == list(range(len(members)))
    return list(members.values()) if is_list else members
