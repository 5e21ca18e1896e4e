"""How many elements FSDP1's flat parameters have.

Each wrapped module, a unit, has one. Its slices are padded to one length, and no optimizer file says by how much. So
the sizes come from the model's shapes.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod

from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.layouts.fsdp.write.dtensors import START_ANEW
from ckpt_cli.core.layouts.fsdp.write.model import WRAPPER, ModelRanks

_WRAPPERS = (WRAPPER, "_checkpoint_wrapped_module")
_LAYER = re.compile(r".*?\.\d+\.")


def flat_sizes(
    model: ModelRanks, parameters: Sequence[int], slice_sizes: Mapping[int, int], world_size: int
) -> dict[int, int]:
    """`parameters` are all of the optimizer's, and `slice_sizes` are for those that have state."""
    folder, shard_count = model.gathered.files[0].location.parent, model.mesh.sizes[-1]
    units = _recorded_units(model, parameters) if model.modules else _adapter_units(model, parameters, slice_sizes)
    if units is None:
        message = (
            f"its optimizer has {len(parameters):,} parameters, which are not the flat ones of the modules that FSDP1 "
            "wrapped, as with `use_orig_params`"
        )
        raise UnsupportedError("flat-parameters", message, folder, START_ANEW)
    sizes = {}
    for index, slice_size in slice_sizes.items():
        fitting = [size for size in _possible_sizes(model, units[index]) if -(-size // shard_count) == slice_size]
        if len({-(-size // world_size) for size in fitting}) != 1:
            reason = "it depends on which of its equal weights are tied" if fitting else "its weights do not add up"
            message = (
                f"the size of the flat parameter that holds {units[index][0]} is not settled: "
                f"each rank has {slice_size:,} elements of it, and {reason}"
            )
            raise UnsupportedError("flat-parameters", message, folder, START_ANEW)
        sizes[index] = max(fitting)  # what a smaller one would leave out is padding, and so zeros
    return sizes


def _recorded_units(model: ModelRanks, parameters: Sequence[int]) -> dict[int, list[str]] | None:
    """A state dict's metadata names every wrapper, in the order of `parameters()`."""
    units: dict[str, list[str]] = {}
    for parts in (module.split(".") for module in model.modules):
        if parts[-1] == WRAPPER:
            units[".".join(part for part in parts if part not in _WRAPPERS)] = []
    for name in model.parameters:
        owner = name.rpartition(".")[0]
        while owner and owner not in units:
            owner = owner.rpartition(".")[0]
        units.get(owner, []).append(name)
    filled = [names for names in units.values() if names]
    return dict(zip(parameters, filled, strict=True)) if len(filled) == len(parameters) else None


def _adapter_units(
    model: ModelRanks, parameters: Sequence[int], slice_sizes: Mapping[int, int]
) -> dict[int, list[str]] | None:
    """For a save of LoRA's factors alone. verl wraps each by itself; the root and the layers are frozen units."""
    layers = {match[0] for match in map(_LAYER.match, model.parameters) if match}
    trained = [index for index in parameters if index in slice_sizes]
    if (len(trained), len(parameters) - len(trained)) != (len(model.parameters), 1 + len(layers)):
        return None
    return {index: [name] for index, name in zip(trained, model.parameters, strict=True)}


def _possible_sizes(model: ModelRanks, names: Sequence[str]) -> set[int]:
    """A tied weight is in its unit once. FSDP1 saves a copy under each name, so any equal weights may be tied."""
    sizes = {0}
    for (shape, _), count in Counter((model.parameters[name].shape, _crcs(model, name)) for name in names).items():
        sizes = {size + prod(shape) * distinct for size in sizes for distinct in range(1, count + 1)}
    return sizes


def _crcs(model: ModelRanks, name: str) -> tuple[int | None, ...]:
    stored = (piece.tensor.typed for each in model.gathered.held(name) for piece in each.slices)
    return tuple(each.blob.crc if isinstance(each, Piece) else None for each in stored)
