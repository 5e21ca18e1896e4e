"""Finds which saved tensor is the rounded copy of a master, where no name or shared storage says so."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.stream.engine import Stream, StreamOptions, windows
from ckpt_cli.core.stream.samples import SAMPLE_NUMEL, samples
from ckpt_cli.core.table.checkpoint import is_extra_state

K = TypeVar("K", bound=Hashable)

_DIGEST_NUMEL = 1 << 20


def possible_parameters(saved: Mapping[str, Any], buffers: Sequence[str] = ()) -> dict[str, TorchTensor]:
    """The entries that could have a master, each under its first name."""
    taken = {saved[name].identity for name in buffers if isinstance(saved.get(name), TorchTensor)}
    found = {}
    for name, value in saved.items():
        if isinstance(value, TorchTensor) and value.dtype.is_floating and value.dtype.itemsize > 1:
            if value.numel and not is_extra_state(name) and value.identity not in taken:
                found[name] = value
            taken.add(value.identity)
    return found


def digest(data: Data) -> bytes:
    hasher = hashlib.sha256()
    with Stream(StreamOptions(jobs=1, readers=1, check_crc=False)) as stream:
        stream.each(
            lambda reader, window: hasher.update(reader.read((data, *window[0][1:]))[0]),
            windows([data], _DIGEST_NUMEL),
            _DIGEST_NUMEL,
        )
    return hasher.digest()


def copies_of(masters: Mapping[K, Data], candidates: Mapping[str, TorchTensor]) -> dict[K, list[str]]:
    """For each master, the candidates of its size that it rounds to, in their own order.

    Samples decide where they leave one candidate; whole tensors are compared where they leave several.
    """
    sizes = {master.numel for master in masters.values()}
    candidates = {name: tensor for name, tensor in candidates.items() if tensor.numel in sizes}
    by_sample: defaultdict[tuple[int, DType, bytes], list[str]] = defaultdict(list)
    dtypes_by_size: defaultdict[int, set[DType]] = defaultdict(set)
    sampled = samples([tensor.data for tensor in candidates.values()])
    for (name, tensor), sample in zip(candidates.items(), sampled, strict=True):
        by_sample[tensor.numel, tensor.dtype, sample].append(name)
        dtypes_by_size[tensor.numel].add(tensor.dtype)

    rounded = [(key, cast(data, dtype)) for key, data in masters.items() for dtype in dtypes_by_size[data.numel]]
    digests: dict[str, bytes] = {}
    found: dict[K, list[str]] = {key: [] for key in masters}
    for (key, data), sample in zip(rounded, samples([data for _, data in rounded]), strict=True):
        names = by_sample.get((data.numel, data.dtype, sample), [])
        if len(names) > 1 and data.numel > 2 * SAMPLE_NUMEL:
            digests.update({name: digest(candidates[name].data) for name in names if name not in digests})
            own = digest(data)
            names = [name for name in names if digests[name] == own]
        found[key] += names
    order = {name: position for position, name in enumerate(candidates)}
    return {key: sorted(names, key=order.__getitem__) for key, names in found.items()}
