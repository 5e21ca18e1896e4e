"""The weights that the updates are added to: the checkpoint's own where they count, and otherwise the base's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckpt_cli.core.checkpoint import Absent, Checkpoint, Entry, Role, Tensor
from ckpt_cli.core.data.computed import Cast, cast
from ckpt_cli.core.data.pieces import InMemory, chain
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.frameworks.peft.layers import Adapter
from ckpt_cli.core.keys import rekeyed
from ckpt_cli.core.matching.adapter import Fit
from ckpt_cli.core.matching.model import LM_HEAD, is_vocabulary
from ckpt_cli.core.stream.samples import samples

_LOGITS_BIAS = "final_logits_bias"


def frozen_base(adapter: Adapter) -> Checkpoint:
    """The base that a checkpoint of a whole PeftModel holds."""
    names = {key: name for name, key in adapter.held.items()}
    return replace(adapter.checkpoint, entries=rekeyed(adapter.checkpoint.entries, names.get), notes=(), warnings=())


def held_dtype(tensor: Tensor) -> DType:
    """In the model. A ZeRO tag's table has masters, and widens the rest."""
    data = tensor.copy or tensor.data
    return data.source.dtype if isinstance(data, Cast) else data.dtype


def commonest_dtype(tensors: Iterable[Tensor]) -> DType:
    sizes = Counter({FLOAT32: 0})
    for tensor in tensors:
        sizes[held_dtype(tensor)] += tensor.numel if tensor.holds_numbers and tensor.role is not Role.TRAINABLE else 0
    return sizes.most_common(1)[0][0]


class Weights:
    """`entries` has the base's names. `copied` are those that the adapter has a trained copy of."""

    def __init__(self, fit: Fit, is_base_chosen: bool) -> None:
        """With `is_base_chosen`, the user's base counts for more than what the checkpoint records as frozen."""
        self._fit, adapter = fit, fit.adapter
        stored = adapter.checkpoint.entries
        held = {fit.home(name): stored[key] for name, key in adapter.held.items() if name not in fit.packed}
        self._passed_over: dict[str, Tensor] = {
            name: entry
            for name, entry in held.items()
            if is_base_chosen and isinstance(entry, Tensor) and entry.role is Role.FROZEN and name in fit.base.tensors
            if not is_vocabulary(name)  # people set the rows of special tokens in place before they train
        }
        held = {name: entry for name, entry in held.items() if name not in self._passed_over}
        # What a save has no values for is the base's, if training did not change it.
        held = {name: entry for name, entry in held.items() if not (isinstance(entry, Absent) and entry.is_untrained)}
        twins = {twin: entry for name, entry in held.items() for twin in fit.twins(name)}
        copies = {fit.home(name): stored[key] for name, key in adapter.copies.items()}
        self.entries: dict[str, Entry] = {**fit.base.entries, **twins, **held, **copies}
        self.copied = set(copies)
        self._pad_logits_bias()

    def _pad_logits_bias(self) -> None:
        """BART's is a buffer, which PEFT does not save. `resize_token_embeddings` gave it zeros for added tokens."""
        bias, head = self.entries.get(_LOGITS_BIAS), self.entries.get(LM_HEAD)
        if isinstance(bias, Tensor) and isinstance(head, Tensor) and head.shape and head.shape[0] > bias.numel:
            zeros = InMemory(bytes((head.shape[0] - bias.numel) * bias.data.dtype.itemsize), bias.data.dtype)
            self.entries[_LOGITS_BIAS] = Tensor((1, head.shape[0]), chain([bias.data, zeros]), bias.role)

    def warnings(self) -> Iterator[Problem]:
        base = self._fit.base
        pairs = {name: (own, base.tensors[name]) for name, own in self._passed_over.items() if own.holds_numbers}
        # Loading may have rounded either of them.
        rows = [cast(each.data, dtype) for pair in pairs.values() for dtype in map(held_dtype, pair) for each in pair]
        ends = iter(samples(rows))
        differing = [name for name, a, b, c, d in zip(pairs, ends, ends, ends, ends, strict=False) if a != b and c != d]
        if differing:
            message = f"was used, but the run had other frozen weights: {folded_text(differing, 4)}"
            hint = "Leave out --base to merge into the ones that the checkpoint holds."
            yield Problem("base-differs", message, str(base.location), hint, tuple(differing))
