"""`.metadata` says where each chunk of each item lies, and a chunk is a torch file of its own."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from math import prod
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.nodes import Instance, TorchTensor
from ckpt_cli.core.containers.rebuild import as_shape, dtype_named
from ckpt_cli.core.containers.torch_reader import read_archive
from ckpt_cli.core.containers.unpickle import unpickle_whole
from ckpt_cli.core.containers.zip_reader import LOCAL_MAGIC, ZipDirectory, read_directory
from ckpt_cli.core.data.pieces import Data, Deferred, Zeros
from ckpt_cli.core.data.tiles import Shape, Tile, tiled
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import DamagedError, Problem, UnsupportedError
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location, corrupt, truncated
from ckpt_cli.core.layouts.dcp.records import Chunk, ChunkPlace, Index, record_phrases
from ckpt_cli.core.layouts.dcp.swaps import LEAST_NUMEL, Probe, swap_warnings
from ckpt_cli.core.layouts.other_steps import Spans, other_step_warnings
from ckpt_cli.core.layouts.reading import read_each

METADATA = ".metadata"
DCP_FILE = re.compile(r"__\d+_\d+\.distcp|__\d+\.metadata")
_Range = tuple[File, int, int]


class Stored:
    """The items of one distributed checkpoint. Each is put together only when it is asked for."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.metadata_file, metadata = _read_metadata(folder)
        self._items: dict[str, Instance] = metadata["state_dict_metadata"]
        self._places = _places(metadata.pop("storage_data"), folder)
        self._files = _opened(folder, self.metadata_file, self._places.values())
        self.paths: dict[str, Any] = paths if isinstance(paths := metadata.get("planner_data"), dict) else {}
        """The keys that led to each item in the nested dict that was saved."""

    @property
    def files(self) -> list[File]:
        return [self.metadata_file, *self._files.values()]

    @property
    def names(self) -> list[str]:
        return list(self._items)

    def is_tensor(self, name: str) -> bool:
        return not self._items[name].class_name.endswith(".BytesStorageMetadata")

    def value(self, name: str) -> Any:
        return read_archive(read_directory(*self._range(self._places[name, None])))

    def tensor(self, name: str, is_lazy: bool = False) -> TorchTensor:
        """`is_lazy` leaves even its list of chunks unread, for an optimizer's state that may never be wanted."""
        described = self._items[name].attributes
        properties = described["properties"].state
        dtype = dtype_named(properties["dtype"] if isinstance(properties, dict) else properties[0])
        if dtype is None:
            raise UnsupportedError("dtype", f"{name} has a dtype that is not read", self.metadata_file)
        shape = as_shape(described["size"])
        if not prod(shape):
            return TorchTensor.of(Zeros(dtype, 0), shape)
        if is_lazy:
            return TorchTensor.of(Deferred(dtype, prod(shape), lambda: self.tensor(name).data), shape)
        tiles = []
        for corner, size, place in self._chunks(name):
            if prod(size) * dtype.itemsize > place[2]:
                raise corrupt(self.metadata_file, f"it gives too small a place for a chunk of {name}")
            tiles.append(Tile.whole(corner, size, _chunk(name, place, dtype, size)))
        try:
            return TorchTensor.of(tiled(shape, tiles), shape)
        except (ValueError, IndexError) as error:
            raise corrupt(self.metadata_file, f"{name} cannot be put together: {error}") from None

    def floating_chunks(self, name: str) -> Iterator[Data]:
        """A floating tensor's chunks as they lie in the files. Any other item has none."""
        if self.is_tensor(name) and (dtype := self.tensor(name, is_lazy=True).dtype).is_floating:
            yield from (_chunk(name, place, dtype, size) for _, size, place in self._chunks(name))

    def archives(self) -> Iterator[ZipDirectory]:
        return (read_directory(*self._range(place)) for place in self._places.values())

    def stray_file_warnings(self, names: Iterable[str]) -> list[Problem]:
        """For files of another step or of another rank. `names` are the weights."""

        def spans(name: str) -> Spans:
            return {file: (offset, nbytes) for _, _, (file, offset, nbytes) in self._chunks(name)}

        split = [name for name in names if self.is_tensor(name) and len(self._items[name].attributes["chunks"]) > 1]
        return [
            *other_step_warnings(self.folder, split, spans),
            *swap_warnings(self.folder, lambda: self._probes(split)),
        ]

    def _probes(self, names: Iterable[str]) -> dict[File, Probe]:
        """For the files that could stand in each other's place: a chunk of the largest weight in each."""
        sizes = Counter(file.nbytes for file in self._files.values())
        alike = {file for file in self._files.values() if sizes[file.nbytes] > 1}
        probes: dict[File, Probe] = {}
        tensors = {name: self.tensor(name, is_lazy=True) for name in (names if alike else ())}
        for name in sorted(tensors, key=lambda name: -tensors[name].numel):
            for corner, size, (file, *_) in self._chunks(name) if len(probes) < len(alike) else ():
                if (
                    file in alike
                    and file not in probes
                    and tensors[name].dtype.is_floating
                    and prod(size) >= LEAST_NUMEL
                ):
                    probes[file] = self._probe(name, corner, size, tensors[name].dtype)
        return probes

    def _probe(self, name: str, corner: Shape, size: Shape, dtype: DType) -> Probe:
        place = self._places[name, corner]
        return Probe(
            lambda file: _chunk(name, (file, *place[1:]), dtype, size),
            lambda other: Stored(other)._places.get((name, corner)) == place,
        )

    def _chunks(self, name: str) -> Iterator[tuple[Shape, Shape, _Range]]:
        for chunk in self._items[name].attributes["chunks"]:
            corner, size = chunk if type(chunk) is Chunk else _chunk_of(chunk.attributes)
            if prod(size):
                if (name, corner) not in self._places:
                    raise corrupt(self.metadata_file, f"it gives no place for a chunk of {name}")
                yield corner, size, self._range(self._places[name, corner])

    def _range(self, place: tuple[str, int, int]) -> _Range:
        return self._files[place[0]], place[1], place[2]


def _read_metadata(folder: Location) -> tuple[File, dict[Any, Any]]:
    listing = folder.listing()
    if METADATA not in listing or listing[METADATA].is_folder:
        if "__0.metadata" in listing:
            hint = "Load it with torch, and save it again with `use_collectives=True`."
            raise UnsupportedError(
                "dcp-per-rank", "has one metadata file for each rank, which is not read", folder, hint
            )
        hint = "It is written last, so the save was cut short, or a copy left out hidden files."
        raise DamagedError("missing-metadata", f"is a distributed checkpoint without its {METADATA}", folder, hint)
    file = (folder / METADATA).open()
    sizes = [listed.nbytes for name, listed in listing.items() if name.endswith(".distcp")]
    steps = len(sizes) // limits.DCP_FILES_A_STEP + sum(sizes) // limits.DCP_DATA_NBYTES_A_STEP
    scale = min(1 + steps, limits.DCP_MOST_STEPS)
    most_nbytes = max(limits.PICKLE_NBYTES, scale * limits.DCP_METADATA_NBYTES_A_STEP)
    limits.enforce(file.nbytes, most_nbytes, "the size of its pickle in bytes", file)
    metadata = unpickle_whole(file.read(0, file.nbytes), file, scale=scale, phrases=record_phrases)
    fields = metadata.attributes if isinstance(metadata, Instance) else {}
    if not all(isinstance(fields.get(name), dict) for name in ("state_dict_metadata", "storage_data")):
        raise corrupt(file, "expected the metadata of a distributed checkpoint")
    return file, fields


def _places(storage_data: dict[Any, Any], folder: Location) -> dict[tuple[str, Shape | None], tuple[str, int, int]]:
    """Empties `storage_data` as it goes, since millions of its nodes take gigabytes."""
    places: dict[tuple[str, Shape | None], tuple[str, int, int]] = {}
    pairs = list(chain.from_iterable(storage_data.items()))[::-1]
    storage_data.clear()
    while pairs:
        key, value = pairs.pop(), pairs.pop()
        if type(key) is Index and type(value) is ChunkPlace:
            places[key] = value
            continue
        index, info = key.attributes, value.attributes
        if info.get("transform_descriptors"):
            hint = "Load it with torch, and save it again without stream extensions."
            raise UnsupportedError(
                "dcp-transform", "its chunks are compressed or encoded, which is not read", folder, hint
            )
        corner = None if index.get("offset") is None else as_shape(index["offset"])
        places[index["fqn"], corner] = info["relative_path"], info["offset"], info["length"]
    return places


def _chunk_of(fields: dict[Any, Any]) -> Chunk:
    return Chunk(as_shape(fields["offsets"]), as_shape(fields["sizes"]))


def _opened(folder: Location, metadata_file: File, places: Iterable[tuple[str, int, int]]) -> dict[str, File]:
    ends: dict[str, int] = {}
    for name, offset, nbytes in places:
        ends[name] = max(ends.get(name, 0), offset + nbytes)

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
    return files


def _chunk(name: str, place: _Range, dtype: DType, size: Shape) -> Data:
    return Deferred(dtype, prod(size), _Finder(name, place, dtype, size))


class _Finder:
    """One object, where a closure would be six."""

    __slots__ = ("dtype", "name", "place", "size")

    def __init__(self, name: str, place: _Range, dtype: DType, size: Shape) -> None:
        self.name, self.place, self.dtype, self.size = name, place, dtype, size

    def __call__(self) -> Data:
        name, place, dtype, size = self.name, self.place, self.dtype, self.size
        tensor = read_archive(read_directory(*place))
        if not isinstance(tensor, TorchTensor) or (tensor.dtype, tensor.shape) != (dtype, size):
            raise corrupt(place[0], f"expected a {dtype} chunk of {name} with shape {list(size)}, found {tensor!r:.80}")
        return tensor.data
