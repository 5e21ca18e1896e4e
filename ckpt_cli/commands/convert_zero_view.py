"""How a conversion is reported."""

from __future__ import annotations

from typing import Any

from rich.console import RenderableType
from rich.text import Text

from ckpt_cli.commands.output import problem_json
from ckpt_cli.commands.widgets import describe, line, table
from ckpt_cli.core.formatting import counted, size_text
from ckpt_cli.core.operations.convert import Conversion


def as_json(conversion: Conversion) -> dict[str, Any]:
    checkpoint, published = conversion.checkpoint, conversion.published
    return {
        "source": str(checkpoint.location),
        "layout": checkpoint.layout,
        "tag": checkpoint.tag,
        "key": checkpoint.key,
        "output": str(conversion.out),
        "format": conversion.format,
        "dtype": conversion.dtype.name,
        "dry_run": conversion.is_dry_run,
        "files": [{"path": file.path, "bytes": file.nbytes} for file in conversion.files],
        "tensors": conversion.tensors,
        "parameters": conversion.parameters,
        "bytes": sum(file.nbytes for file in conversion.files),
        "free_bytes": published.free_nbytes,
        "not_checkable": list(published.unchecked),
        "notes": list(conversion.notes),
        "warnings": [problem_json(each) for each in conversion.warnings],
    }


def summary(conversion: Conversion, seconds: float, checks_crc: bool) -> list[RenderableType]:
    nbytes, published = sum(file.nbytes for file in conversion.files), conversion.published
    content = (
        f"{counted(conversion.tensors, 'tensor')}, {counted(conversion.parameters, 'parameter')}, {conversion.dtype}"
    )
    shown: list[RenderableType] = [
        line(("Read  ", "bold"), f"{conversion.checkpoint.location} ({describe(conversion.checkpoint)})"),
        line(("Would write " if conversion.is_dry_run else "Wrote ", "bold green"), f"{conversion.out}: {content}"),
    ]
    if conversion.is_dry_run:
        shown.append(table(["File", ">Size"], [[file.path, size_text(file.nbytes)] for file in conversion.files]))
        free = "" if published.free_nbytes is None else f"; {size_text(published.free_nbytes)} free"
        return [*shown, Text(f"{size_text(nbytes)} in all{free}. Nothing was written.")]
    if not checks_crc:
        checks = "CRCs were not checked"
    elif published.unchecked:
        checks = f"data in {counted(len(published.unchecked), 'source file')} has no checksum, so is not checkable"
    else:
        checks = "all CRCs match"
    files = counted(len(conversion.files), "file")
    return [*shown, line(f"      {size_text(nbytes)} in {files}, {seconds:.1f} s; {checks}")]
