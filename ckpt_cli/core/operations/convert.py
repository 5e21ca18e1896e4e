"""`convert-zero`: opens a checkpoint, and sends it through the pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from ckpt_cli.core.adapters.finding import open_with_adapter
from ckpt_cli.core.adapters.merging import MergeSummary
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.options.exporting import ConvertOptions
from ckpt_cli.core.pipeline.export import Export, WrittenFile
from ckpt_cli.core.pipeline.steps import plan_export, refuse_idle_flags
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.runs.opening import PathLike, require_chosen, require_sliced
from ckpt_cli.core.stream.threads import one_blas_thread
from ckpt_cli.core.table.checkpoint import Checkpoint, count_parameters
from ckpt_cli.core.writers.registry import destination_of


@json_fields(
    *("source", "layout", "tag", "key", "output", "format", "dtype", "dry_run", "files", "tensors", "parameters"),
    *("bytes", "free_bytes", "not_checkable", "merge", "notes", "warnings"),
)
@dataclass(frozen=True)
class Conversion:
    checkpoint: Checkpoint = field(repr=False)
    """What was read, before any transform."""
    output: str
    format: str
    dtype: str
    dry_run: bool
    files: Sequence[WrittenFile]
    tensors: int
    parameters: int
    free_bytes: int | None
    not_checkable: Sequence[str]
    """Files that were read, and whose data has no checksum."""
    notes: Sequence[str]
    warnings: Sequence[Problem]
    merge: MergeSummary | None = None

    layout = Alias[str]("checkpoint.layout")
    tag = Alias[str | None]("checkpoint.tag")
    key = Alias[str | None]("checkpoint.key")

    @property
    def source(self) -> str:
        return str(self.checkpoint.location)

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)


def convert(
    source: PathLike | Checkpoint, out: PathLike, options: ConvertOptions, metadata: Mapping[str, str] | None = None
) -> Conversion:
    """`metadata` is noted in each weights file."""
    location, workers, gate = location_of(out), options.write.workers, options.gate
    plans: list[tuple[Checkpoint, Export]] = []

    def plan() -> bytes:
        destination = destination_of(location, options.format)
        refuse_idle_flags(destination, options)
        if isinstance(source, Checkpoint):
            require_chosen(checkpoint := source, options.read)
        else:
            checkpoint = open_with_adapter(source, options.read, options.adapter)
            require_sliced([checkpoint], options.read)
        dtype = options.dtype if options.merge_lora else options.dtype or FLOAT32
        plans.append((checkpoint, plan_export(checkpoint, destination, options, dtype, metadata=metadata)))
        return plans[0][1].fingerprint if workers.size > 1 else b""

    if len(set(workers.together(plan))) > 1:
        raise CkptError("workers-differ", "the workers do not all see the same checkpoint", plans[0][0].location)
    checkpoint, export = plans[0]
    with one_blas_thread() if export.merge else nullcontext():
        published, remarks = export.publish(gate)
    return Conversion(
        checkpoint,
        str(location),
        export.destination.writer.name,
        export.dtype.name,
        options.dry_run,
        export.files,
        len(export.table.tensors),
        count_parameters(export.table.entries),
        published.free_nbytes,
        published.unchecked,
        [*export.table.notes, *remarks.notes],
        remarks.warnings,
        export.merge,
    )
