"""Whether two tables hold the same weights, from a few values of each tensor."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ckpt_cli.core.adapters.keys import leaf_parts
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table.checkpoint import Tensor

_MOST_TENSORS = 1024
_MOST_NAMESAKES = 4
_MOST_MATRICES = 64
_LEAST_SIGNS = 64
_RELATED_SHARE = 0.7
"""Of signs that agree. Chance gives a half."""


@dataclass(frozen=True)
class Likeness:
    compared: int
    differing: list[str]

    @property
    def is_same(self) -> bool:
        return bool(self.compared) and not self.differing


def differing(pairs: Mapping[str, tuple[Tensor, Tensor]]) -> list[str]:
    """The pairs of which neither tensor is the other, or the other rounded to 16 bits, as loading may have done."""
    suspects = _unequal({name: (one.data, other.data) for name, (one, other) in pairs.items()})
    for dtype in (FLOAT32, BFLOAT16, FLOAT16):
        for side in (0, 1):
            rounded = {
                name: (cast(cast(pair[side].data, dtype), FLOAT32), cast(pair[1 - side].data, FLOAT32))
                for name in suspects
                for pair in [pairs[name]]
                if pair[0].holds_numbers and pair[1].holds_numbers
            }
            equal = rounded.keys() - _unequal(rounded)
            suspects = [name for name in suspects if name not in equal]
    return suspects


def _unequal(pairs: Mapping[str, tuple[Data, Data]]) -> list[str]:
    ends = iter(samples([each for pair in pairs.values() for each in pair]))
    return [name for name, one, other in zip(pairs, ends, ends, strict=False) if one != other]


def likeness(tensors: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Likeness:
    """For two saves of one model, whose names may differ by wrappers. What only one of them holds does not count."""
    namesakes = defaultdict(list)
    for name, tensor in others.items():
        if tensor.holds_numbers:
            namesakes[_place(name, tensor)].append(tensor)
    rivals = {
        name: [others[name]] if name in others and others[name].shape == each.shape else namesakes[_place(name, each)]
        for name, each in tensors.items()
        if each.holds_numbers and each.numel
    }
    # A quantized copy of a model is still that model, though those weights differ.
    rivals = {name: [each for each in found if each.scheme is tensors[name].scheme] for name, found in rivals.items()}
    names = [name for name, found in rivals.items() if 0 < len(found) <= _MOST_NAMESAKES]
    names = names[:: -1 - len(names) // _MOST_TENSORS][::-1]  # the last is often a head, and all that was trained
    unlike = names
    for index in range(_MOST_NAMESAKES):
        pairs = {name: (tensors[name], rivals[name][index]) for name in unlike if index < len(rivals[name])}
        equal = pairs.keys() - differing(pairs)
        unlike = [name for name in unlike if name not in equal]
    return Likeness(len(names), unlike)


def are_unrelated(tensors: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    """Whether the matrices of two models of one shape agree in sign no better than those of two random starts."""
    names = [
        name
        for name, each in tensors.items()
        if each.holds_numbers and len(each.shape) > 1 and name in others and others[name].shape == each.shape
    ]
    names = names[:: 1 + len(names) // _MOST_MATRICES]
    signs = []
    for side in (tensors, others):
        values = b"".join(samples([cast(side[name].data, FLOAT32) for name in names]))
        signs.append([byte >= 0x80 for byte in values[3::4]])  # the top bit of an element's last byte
    agreeing = sum(one == other for one, other in zip(*signs, strict=True))
    return len(signs[0]) >= _LEAST_SIGNS and agreeing < _RELATED_SHARE * len(signs[0])


def _place(name: str, tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, *re.findall(r"\.(\d+)(?=\.)", f".{name}"), *leaf_parts(name)
