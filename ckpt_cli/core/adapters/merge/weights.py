"""The weights that the updates are added to: the checkpoint's own where they count, and otherwise the base's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckpt_cli.core.adapters.layers import Adapter
from ckpt_cli.core.adapters.placement import Fit
from ckpt_cli.core.data.computed import Cast
from ckpt_cli.core.data.pieces import Zeros
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.names import LM_HEAD, is_vocabulary
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Role, Tensor
from ckpt_cli.core.table.keys import rekeyed
from ckpt_cli.core.table.likeness import differing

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
        adapted = {fit.home(f"{layer.module}.weight") for layer in adapter.layers} if is_base_chosen else set()
        # A plain file does not say what was frozen, but a weight under a LoRA layer was.
        unmarked = {
            name: entry
            for name, entry in held.items()
            if name in adapted and isinstance(entry, Tensor) and entry.role is Role.UNKNOWN and not is_vocabulary(name)
        }
        own, base = {**self._passed_over, **unmarked}, fit.base.tensors
        pairs = {name: (each, base[name]) for name, each in own.items() if name in base and each.holds_numbers}
        self._differing = differing(pairs)
        # They may hold the update already. So if the user accepts that the base differs, it is the base that counts.
        self._maybe_fused = {name: unmarked[name] for name in self._differing if name in unmarked}
        self._passed_over |= self._maybe_fused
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
            added = head.shape[0] - bias.numel
            parts = [cutting.reshape(bias, (1, bias.numel)), Tensor((1, added), Zeros(bias.dtype, added))]
            self.entries[_LOGITS_BIAS] = cutting.join(parts, 1)

    def warnings(self) -> Iterator[Problem]:
        base = self._fit.base
        if names := self._differing:
            message = f"is not what the checkpoint holds as its frozen weights: {folded_text(names, 4)}"
            hint = "If it is another model, leave out --base to merge into the ones that the checkpoint holds."
            if self._maybe_fused:
                hint += " If the checkpoint was saved with its LoRA fused, they hold the update already."
            yield Problem("base-differs", message, str(base.location), hint, tuple(names))
