"""Quantized codes have the names and shapes of the weights that they stand for, and must not load as those."""

from __future__ import annotations

from collections.abc import Iterable

from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.matching.report import Match


def require_same_codes(found: Match, names: Iterable[str]) -> None:
    """For these keys of the model. Scales may be cast. Codes that are cast, and never scaled, are not the weights."""
    saved, wanted = found.checkpoint.tensors, found.model.tensors
    pairs = ((name, saved.get(found.sources[name])) for name in names if name in wanted)
    codes = (name for name, each in pairs if each is not None and each.is_quantized and each.dtype.itemsize == 1)
    if plain := [name for name in codes if wanted[name].dtype.itemsize > 1]:
        message = f"holds quantized codes where the model has plain weights: {folded_text(plain)}"
        hint = "Quantize the model in the same way before loading."
        raise UnsupportedError("quantized", message, found.checkpoint.location, hint, tensors=plain)
