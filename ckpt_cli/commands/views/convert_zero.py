"""What `convert-zero` shows."""

from __future__ import annotations

from ckpt_cli.commands.document import Cell, Document, Message, Row, Table, Tone
from ckpt_cli.commands.views.cells import described, step
from ckpt_cli.core.formatting import counted, size_text
from ckpt_cli.core.operations.all_tags import RunConversion
from ckpt_cli.core.operations.average import Averaging
from ckpt_cli.core.operations.convert import Conversion


def conversion_view(conversion: Conversion, seconds: float, checks_crc: bool) -> Document:
    yield Message("Read ", described(conversion.checkpoint))
    yield from _written(conversion, seconds, checks_crc)


def averaging_view(averaging: Averaging, seconds: float) -> Document:
    rows = [[each.path, step(each.step), f"{each.weight:.4g}"] for each in averaging.inputs]
    yield Table(["Checkpoint", ">Step", ">Weight"], rows)
    yield from _written(averaging, seconds, True)


def outputs_view(conversion: RunConversion) -> Document:
    tones = {"written": Tone.GOOD, "failed": Tone.BAD, "refused": Tone.BAD}
    rows: list[Row] = [
        [
            each.name,
            step(each.step),
            each.output or "",
            Cell(each.state.replace("-", " "), tones.get(each.state, Tone.PLAIN)),
        ]
        for each in conversion.outputs
    ]
    yield Table(["Checkpoint", ">Step", "Output", "State"], rows)


def _written(conversion: Conversion, seconds: float, checks_crc: bool) -> Document:
    size, unchecked = size_text(conversion.bytes), conversion.not_checkable
    counts = f"{counted(conversion.tensors, 'tensor')}, {counted(conversion.parameters, 'parameter')}"
    verb = "Would write" if conversion.dry_run else "Wrote"
    held, quantization = conversion.dtype, conversion.quantization
    if quantization is not None:
        held = f"{counted(quantization.weights, 'weight')} in {quantization.scheme} and the rest in {held}"
    yield Message(verb, f"{conversion.output}: {counts}, {held}", Tone.GOOD)
    if quantization is not None and quantization.largest_error is not None:
        yield Message("Error", f"{quantization.largest_error:.2%} of a weight's norm at most")
    if conversion.dry_run:
        free = "" if conversion.free_bytes is None else f"; {size_text(conversion.free_bytes)} free"
        yield Table(["File", ">Size"], [[file.path, size_text(file.bytes)] for file in conversion.files])
        yield Message("", f"{size} in all{free}. Nothing was written.")
        return
    if not checks_crc:
        checks = "CRCs were not checked"
    elif unchecked:
        checks = f"data in {counted(len(unchecked), 'source file')} has no checksum, so is not checkable"
    else:
        checks = "all CRCs match"
    yield Message("Size ", f"{size} in {counted(len(conversion.files), 'file')}, {seconds:.1f} s; {checks}")
