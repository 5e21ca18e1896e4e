"""What `inspect` says, in the words that its terminal view and its reports share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ckpt_cli.commands.widgets import describe, number
from ckpt_cli.core.checkpoint import Absent, Checkpoint, Entry, Role, Tensor, count_parameters
from ckpt_cli.core.folding import fold
from ckpt_cli.core.formatting import counted, shape_text, size_text
from ckpt_cli.core.health.verify import Verification
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.runs.opening import Status

if TYPE_CHECKING:
    from ckpt_cli.core.operations.inspect.statistics import Statistics

ENTRY_COLUMNS = ("Name", ">Shape", "Dtype", "")
STATISTICS_COLUMNS = ("Tensor", ">Min", ">Max", ">Mean", ">Std", ">Zeros", ">NaN/Inf")
_BYTES = {"masters": "masters", "moments": "optimizer moments", "copies": "model's copies", "weights": "other tensors"}
_FRAMEWORKS = {"lightning": "Lightning", "trainer": "Hugging Face Trainer", "accelerate": "accelerate"}


def facts(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    training = checkpoint.training
    found = {"Layout": describe(checkpoint), "Key": checkpoint.key}
    if training is not None:
        skipped = f" ({counted(training.skipped_steps, 'step')} skipped on overflow)" if training.skipped_steps else ""
        deepspeed = training.ds_version and f"DeepSpeed {training.ds_version}"
        found["Precision"] = training.precision and training.precision + skipped
        found["Saved by"] = ", ".join(filter(None, [deepspeed, _FRAMEWORKS.get(checkpoint.framework or "")]))
    else:
        found["Dtypes"] = ", ".join(dict.fromkeys(tensor.dtype.name for tensor in checkpoint.tensors.values()))
    found["Parameters"] = f"{count_parameters(checkpoint.entries):,}"
    return [(label, value) for label, value in found.items() if value]


def tag_cells(status: Status, root: Location) -> tuple[str, str, str]:
    """Its name, step and state."""
    source = status.source
    name = source.name if source.save_folder == root else os.path.relpath(source.location.path, root.path)
    step = "" if status.global_steps is None else f"{status.global_steps:,}"
    if status.is_complete:
        return name, step, "complete"
    return name, step, f"{'not read' if status.is_unread else 'damaged'} ({status.problems[0].kind})"


def labelled_bytes(nbytes: Mapping[str, int], checkpoint: Checkpoint) -> list[tuple[str, int]]:
    labels = _BYTES if nbytes["masters"] else {"weights": "weights"}
    if checkpoint.training and checkpoint.training.precision in ("bf16", "fp16"):
        labels = labels | {"copies": "16-bit copies"}
    return [(labels.get(key, "everything else"), size) for key, size in nbytes.items() if size]


def size_title(checkpoint: Checkpoint) -> str:
    return f"{size_text(sum(file.nbytes for file in checkpoint.files))} in {counted(len(checkpoint.files), 'file')}"


def entry_cells(entry: Entry) -> tuple[str, str, str]:
    """Its shape, dtype and a remark."""
    if isinstance(entry, Tensor):
        role = "" if entry.role in (Role.TRAINABLE, Role.UNKNOWN) else entry.role.value.replace("_", " ")
        return shape_text(entry.shape), entry.dtype.name, f"tied to {entry.tied_to}" if entry.tied_to else role
    if isinstance(entry, Absent):
        return "", "", "hollow" if entry.is_hollow else "no values"
    return "", "", "not a tensor"


def statistics_rows(statistics: Mapping[str, Statistics], pools_layers: bool) -> list[list[str]]:
    def alike(name: str) -> object:
        # Layers with non-finite values are kept apart from the healthy ones.
        return bool(statistics[name].nan or statistics[name].inf) if pools_layers else name

    rows = []
    for each in fold(statistics, alike):
        total = sum((statistics[name] for name in each.names[1:]), statistics[each.names[0]])
        values = [number(value if total.finite else None) for value in (total.min, total.max, total.mean, total.std)]
        rows.append([each.label, *values, f"{total.zeros:,}", f"{total.nan + total.inf:,}"])
    return rows


def good_verdict(checked: Verification | None) -> list[str]:
    """For a checkpoint in which no damage was found: the verdict, and then what it rests on."""
    if checked is None:
        return ["Complete.", "The data was not checked; --verify reads it all."]
    findings = [f"CRCs match over {size_text(checked.checked_nbytes)}."] if checked.checked_nbytes else []
    findings += [f"{counted(checked.compared, 'master')} round to the model's copy."] if checked.compared else []
    if checked.unchecked:
        findings.append(f"Not checkable, for lack of a checksum: {counted(len(checked.unchecked), 'file')}.")
    return ["No damage found." if checked.unchecked else "Verified.", *findings]
