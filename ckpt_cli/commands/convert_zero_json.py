"""How a conversion is reported."""

from __future__ import annotations

from typing import Any

from ckpt_cli.commands.output import problem_json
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
