"""torch.distributed.checkpoint: `.metadata` says where each chunk lies, and a chunk is a torch file of its own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from math import prod
from typing import Any, ClassVar

from ckpt_cli.core import limits
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.containers.nodes import Instance, TorchTensor
from ckpt_cli.core.containers.rebuild import as_shape, dtype_named
from ckpt_cli.core.containers.torch_reader import read_archive
from ckpt_cli.core.containers.unpickle import unpickle_whole
from ckpt_cli.core.containers.zip_reader import LOCAL_MAGIC, ZipDirectory, read_directory
from ckpt_cli.core.data.pieces import Data, Deferred, Zeros
from ckpt_cli.core.data.tiles import Shape, Tile, tiled
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import DamagedError, UnsupportedError
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location, corrupt, truncated
from ckpt_cli.core.layouts.files import table_of
from ckpt_cli.core.layouts.layout import Layout, Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.layouts.reading import read_each

METADATA = ".metadata"
_DCP_FILE = re.compile(r"__\d+_\d+\.distcp|__\d+\.metadata")
_Range = tuple[File, int, int]


class Dcp(Layout):
    titles: ClassVar = {"dcp": "torch.distributed.checkpoint"}

    def owns(self, name: str) -> bool:
        return name == METADATA or bool(_DCP_FILE.fullmatch(name))

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        return read_dcp(source.location, options.key)

    def archives(self, checkpoint: Checkpoint) -> Iterator[ZipDirectory]:
        """Each chunk is a torch file inside another file."""
        metadata_file, metadata = _read_metadata(checkpoint.location)
        for place in _ranges(checkpoint.location, metadata_file, metadata["storage_data"])[1].values():
            yield read_directory(*place)


def read_dcp(folder: Location, key: str | None) -> Checkpoint:
    metadata_file, metadata = _read_metadata(folder)
    files, ranges = _ranges(folder, metadata_file, metadata["storage_data"])
    paths = metadata.get("planner_data") if isinstance(metadata.get("planner_data"), dict) else {}
    root: dict[Any, Any] = {}
    for name, described in metadata["state_dict_metadata"].items():
        if described.class_name.endswith(".BytesStorageMetadata"):
            value = read_archive(read_directory(*ranges[name, None]))
        else:
            value = _tensor(name, described.attributes, ranges, metadata_file)
        *parents, last = (paths or {}).get(name) or (name,)
        holder = root
        for part in parents:
            holder = holder.setdefault(part, {})
        holder[last] = value
    return table_of(_with_lists(root), folder, "dcp", [metadata_file, *files], key)


def _read_metadata(folder: Location) -> tuple[File, dict[Any, Any]]:
    if not (folder / METADATA).is_file():
        if (folder / "__0.metadata").is_file():
            hint = "Load it with torch, and save it again with `use_collectives=True`."
            raise UnsupportedError(
                "dcp-per-rank", "has one metadata file for each rank, which is not read", folder, hint
            )
        hint = "It is written last, so the save was cut short, or a copy left out hidden files."
        raise DamagedError("missing-metadata", f"is a distributed checkpoint without its {METADATA}", folder, hint)
    file = (folder / METADATA).open()
    limits.enforce(file.nbytes, limits.PICKLE_NBYTES, "the size of its pickle in bytes", file)
    metadata = unpickle_whole(file.read(0, file.nbytes), file)
    fields = metadata.attributes if isinstance(metadata, Instance) else {}
    if not all(isinstance(fields.get(name), dict) for name in ("state_dict_metadata", "storage_data")):
        raise corrupt(file, "expected the metadata of a distributed checkpoint")
    return file, fields


def _ranges(
    folder: Location, metadata_file: File, storage_data: dict[Any, Any]
) -> tuple[list[File], dict[tuple[str, Shape | None], _Range]]:
    places = [(index.attributes, info.attributes) for index, info in storage_data.items()]
    ends: dict[str, int] = {}
    for _, info in places:
        if info.get("transform_descriptors"):
            hint = "Load it with torch, and save it again without stream extensions."
            raise UnsupportedError(
                "dcp-transform", "its chunks are compressed or encoded, which is not read", folder, hint
            )
        ends[info["relative_path"]] = max(ends.get(info["relative_path"], 0), info["offset"] + info["length"])

    def open_file(name: str, location: Location) -> File:
        if not location.is_file():
            raise DamagedError("missing-shard", f"is missing; {METADATA} names it", location, COPY_AGAIN)
        file = location.open()
        if file.nbytes < ends[name]:
            raise truncated(file, f"expected {ends[name]:,} bytes, found {file.nbytes:,}")
        head = file.read(0, min(file.nbytes, 9))
        if not head.startswith(LOCAL_MAGIC) and head.endswith(b"\0{"):
            hint = "Load it with torch, and save it again in the default serialization format."
            raise UnsupportedError(
                "dcp-safetensors", "is a distributed checkpoint's safetensors variant, which is not read", file, hint
            )
        return file

    files, problems = read_each({name: folder.inside(name, metadata_file) for name in ends}, open_file)
    if problems:
        raise DamagedError.of(problems)
    ranges: dict[tuple[str, Shape | None], _Range] = {}
    for index, info in places:
        corner = None if index.get("offset") is None else as_shape(index["offset"])
        ranges[index["fqn"], corner] = (files[info["relative_path"]], info["offset"], info["length"])
    return list(files.values()), ranges


def _tensor(
    name: str, described: dict[Any, Any], ranges: dict[tuple[str, Shape | None], _Range], metadata_file: File
) -> TorchTensor:
    properties = described["properties"].state
    dtype = dtype_named(properties["dtype"] if isinstance(properties, dict) else properties[0])
    if dtype is None:
        raise UnsupportedError("dtype", f"{name} has a dtype that is not read", metadata_file)
    shape, tiles = as_shape(described["size"]), []
    if not prod(shape):
        return TorchTensor.of(Zeros(dtype, 0), shape)
    for chunk in described["chunks"]:
        corner, size = as_shape(chunk.attributes["offsets"]), as_shape(chunk.attributes["sizes"])
        if prod(size):
            place = ranges.get((name, corner))
            if place is None or prod(size) * dtype.itemsize > place[2]:
                raise corrupt(metadata_file, f"it gives no place, or too small a one, for a chunk of {name}")
            tiles.append(Tile.whole(corner, size, _chunk(name, place, dtype, size)))
    try:
        return TorchTensor.of(tiled(shape, tiles), shape)
    except (ValueError, IndexError) as error:
        raise corrupt(metadata_file, f"{name} cannot be put together: {error}") from None


def _chunk(name: str, place: _Range, dtype: DType, size: Shape) -> Data:
    def find() -> Data:
        tensor = read_archive(read_directory(*place))
        if not isinstance(tensor, TorchTensor) or (tensor.dtype, tensor.shape) != (dtype, size):
            raise corrupt(place[0], f"expected a {dtype} chunk of {name} with shape {list(size)}, found {tensor!r:.80}")
        return tensor.data

    return Deferred(dtype, prod(size), find)


def _with_lists(value: Any, depth: int = 0) -> Any:
    """Flattening turned a list's positions into keys."""
    if type(value) is not dict or depth > limits.NESTING:
        return value
    members = {key: _with_lists(member, depth + 1) for key, member in value.items()}
    is_list = depth and members and list(members) == list(range(len(members)))
    return list(members.values()) if is_list else members
