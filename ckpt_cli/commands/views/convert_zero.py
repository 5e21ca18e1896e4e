"""What `convert-zero` shows."""

from __future__ import annotations

from ckpt_cli.commands.document import Document, Message, Table, Tone
from ckpt_cli.core.formatting import counted, size_text
from ckpt_cli.core.layouts.registry import describe
from ckpt_cli.core.operations.convert import Conversion


def conversion_view(conversion: Conversion, seconds: float, checks_crc: bool) -> Document:
    size, published = size_text(sum(file.nbytes for file in conversion.files)), conversion.published
    counts = f"{counted(conversion.tensors, 'tensor')}, {counted(conversion.parameters, 'parameter')}"
    verb = "Would write" if conversion.is_dry_run else "Wrote"
    yield Message("Read ", f"{conversion.checkpoint.location} ({describe(conversion.checkpoint)})")
    yield Message(verb, f"{conversion.out}: {counts}, {conversion.dtype}", Tone.GOOD)
    if conversion.is_dry_run:
        free = "" if published.free_nbytes is None else f"; {size_text(published.free_nbytes)} free"
        yield Table(["File", ">Size"], [[file.path, size_text(file.nbytes)] for file in conversion.files])
        yield Message("", f"{size} in all{free}. Nothing was written.")
        return
    if not checks_crc:
        checks = "CRCs were not checked"
    elif published.unchecked:
        checks = f"data in {counted(len(published.unchecked), 'source file')} has no checksum, so is not checkable"
    else:
        checks = "all CRCs match"
    yield Message("Size ", f"{size} in {counted(len(conversion.files), 'file')}, {seconds:.1f} s; {checks}")
