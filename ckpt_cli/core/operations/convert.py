"""`convert-zero`: opens a checkpoint, and sends it through the pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from ckpt_cli.core.adapters.finding import open_with_adapter
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.adapters.merging import MergeSummary
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.options.exporting import ConvertOptions
from ckpt_cli.core.pipeline.diffusers import PipelineExport, adapted_parts
from ckpt_cli.core.pipeline.export import Export, WrittenFile
from ckpt_cli.core.pipeline.steps import plan_export, refuse_idle_flags
from ckpt_cli.core.quantization.reading import codes_in, schemes_text
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.runs.opening import PathLike, require_chosen, require_flags_used
from ckpt_cli.core.stream.threads import one_blas_thread
from ckpt_cli.core.table.checkpoint import Checkpoint, count_parameters
from ckpt_cli.core.transforms.cast import trained_dtype
from ckpt_cli.core.writers.registry import destination_of
from ckpt_cli.core.writers.writer import Destination


@dataclass(frozen=True)
class QuantizationSummary:
    scheme: str
    weights: int
    largest_error: float | None
    """Of any one weight, the norm of its rounding error over its own norm. None unless this job quantized it."""


@json_fields(
    *("source", "layout", "tag", "key", "output", "format", "dtype", "dry_run", "files", "tensors", "parameters"),
    *("bytes", "free_bytes", "not_checkable", "merge", "quantization", "notes", "warnings"),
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
    quantization: QuantizationSummary | None = None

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
    plans: list[tuple[Checkpoint, Export | PipelineExport]] = []

    def plan() -> bytes:
        destination = destination_of(location, options.format)
        refuse_idle_flags(destination, options)
        if isinstance(source, Checkpoint):
            require_chosen(checkpoint := source, options.read)
        else:
            checkpoint = open_with_adapter(source, options.read, options.adapter)
            require_flags_used([checkpoint], options.read)
        settled = _for_shipping(checkpoint, destination, options) if options.is_for_shipping else options
        if parts := adapted_parts(checkpoint, destination, settled):
            plans.append((checkpoint, PipelineExport(checkpoint, parts, destination, settled)))
        else:
            dtype = _dtype_for(checkpoint, settled)
            plans.append((checkpoint, plan_export(checkpoint, destination, settled, dtype, metadata=metadata)))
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
        export.type_name,
        options.dry_run,
        export.files,
        len(export.table.tensors),
        count_parameters(export.table.entries),
        published.free_nbytes,
        published.unchecked,
        [*export.table.notes, *remarks.notes],
        remarks.warnings,
        export.merge,
        _quantization_of(export) if isinstance(export, Export) else None,
    )


def _quantization_of(export: Export) -> QuantizationSummary | None:
    codes = codes_in(export.table)
    return QuantizationSummary(schemes_text(export.table), len(codes), export.largest_error()) if codes else None


def _for_shipping(checkpoint: Checkpoint, destination: Destination, options: ConvertOptions) -> ConvertOptions:
    """An adapter is merged, unless the output is to be the adapter."""
    wants_whole_model = not (destination.writer.is_adapter or options.exclude_frozen_parameters)
    has_adapter = any(map(is_adapter_key, filter(options.keys.keeps, checkpoint.entries)))
    settled = options.changed(merge_lora=options.merge_lora or (wants_whole_model and has_adapter))
    refuse_idle_flags(destination, settled, is_merge_settled=True)
    is_dtype_open = not (options.dtype or options.quantize or destination.writer.embeds_config)
    if settled.merge_lora and is_dtype_open and checkpoint.run.precision == "fp32":
        return settled.changed(dtype=FLOAT32)  # the run widened a 16-bit base, and its update may need that
    return settled


def _dtype_for(checkpoint: Checkpoint, options: ConvertOptions) -> DType | None:
    """None leaves a merge in the dtypes of its base."""
    if options.dtype or options.merge_lora:
        return options.dtype
    return trained_dtype(checkpoint) if options.is_for_shipping else FLOAT32
