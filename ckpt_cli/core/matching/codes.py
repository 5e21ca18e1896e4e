"""Quantized codes have the names and shapes of the weights that they stand for, and must not load as those."""

from __future__ import annotations

from collections.abc import Iterable

from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.quantization import reading
from ckpt_cli.core.table.checkpoint import Checkpoint, amended


def require_same_codes(found: Match, names: Iterable[str]) -> None:
    """For these keys of the model. Scales may be cast. Codes that are cast, and never scaled, are not the weights."""
    saved, wanted = found.checkpoint.tensors, found.model.tensors
    pairs = ((name, saved.get(found.sources[name])) for name in names if name in wanted)
    codes = (name for name, each in pairs if each is not None and each.is_quantized and each.dtype.itemsize == 1)
    if plain := [name for name in codes if wanted[name].dtype.itemsize > 1]:
        message = f"holds quantized codes where the model has plain weights: {folded_text(plain)}"
        hint = "Quantize the model in the same way before loading, or dequantize the checkpoint first."
        raise UnsupportedError("quantized", message, found.checkpoint.location, hint, tensors=plain)


def as_numbers_together(a: Checkpoint, b: Checkpoint, has_tolerance: bool) -> tuple[Checkpoint, Checkpoint]:
    """For comparing values. Each side's notes say what was decoded.

    Codes that are not read can only be compared with their like, and only exactly.
    """
    schemes = [set(reading.schemes_in(side)) for side in (a, b)]
    plain = [reading.as_numbers_if_read(side, keeps_accessories=all(schemes)) for side in (a, b)]
    if not any(map(reading.codes_in, plain)):
        return _noted(plain[0], a), _noted(plain[1], b)
    if schemes[0] == schemes[1] and not has_tolerance:
        note = f"The numbers of {reading.schemes_text(a)} are not read, so codes and scales were compared as stored."
        return amended(a, notes=[note]), b
    return reading.dequantized(a), reading.dequantized(b)  # raises, and names the scheme


def as_model_takes(checkpoint: Checkpoint, model: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """A model that is quantized in the checkpoint's own way takes its codes. Any other is matched by the numbers."""
    own, wanted = set(reading.schemes_in(checkpoint)), set(reading.schemes_in(model))
    if own == wanted or reading.unpaired(checkpoint) or (wanted and model.model.built is not None):
        return checkpoint, model
    if not wanted and any(model.tensors[name].dtype.itemsize == 1 for name in reading.unpaired(model)):
        return checkpoint, model
    plain = reading.as_numbers_if_read(checkpoint)
    return _noted(plain, checkpoint), _noted(reading.as_numbers_if_read(model), model)


def _noted(plain: Checkpoint, stored: Checkpoint) -> Checkpoint:
    if plain is stored:
        return stored
    weights = counted(reading.schemes_in(plain).total(), f"{reading.schemes_text(plain)} weight")
    return amended(plain, notes=[f"Its {weights} count as the numbers that their codes and scales stand for."])
