"""`convert-zero`: a table goes through a list of transforms, and is published."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial

from ckpt_cli.core.adapters.adapter_file import adapter_only
from ckpt_cli.core.adapters.config import ADAPTER_CONFIG
from ckpt_cli.core.adapters.finding import (
    MergeRequest,
    MergeSummary,
    base_vocabulary,
    chosen_adapter,
    open_with_adapter,
    unlike_named_base,
)
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.kinds import INCOMPLETE, PARTS, PICKS, UNSOUND
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.models.config import CONFIG
from ckpt_cli.core.models.families import as_transformers, has_trainers_names
from ckpt_cli.core.models.side_files import SideFiles, missing_code, side_files_of
from ckpt_cli.core.operations.export import Export, Output, WrittenFile
from ckpt_cli.core.operations.model_export import ModelOptions, export_model
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.runs.missing import frozen_not_saved, missing_weights, with_frozen_noted
from ckpt_cli.core.runs.opening import PathLike, require_chosen, require_sliced
from ckpt_cli.core.stream.threads import one_blas_thread
from ckpt_cli.core.table.checkpoint import Checkpoint, amended, count_parameters
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules, without_frozen, without_ties
from ckpt_cli.core.transforms import Transform, transformed
from ckpt_cli.core.transforms.base import base_as_named_in, fill_from_base
from ckpt_cli.core.transforms.cast import in_dtype
from ckpt_cli.core.writers.formats import DEFAULT_SHARD_NBYTES, OutputKind

_OF_A_BASE = PICKS | PARTS | UNSOUND


@dataclass(frozen=True)
class ConvertOptions:
    read: ReadOptions = field(default_factory=ReadOptions)
    keys: KeyRules = field(default_factory=KeyRules)
    write: WriteOptions = field(default_factory=WriteOptions)
    dtype: DType | None = None
    """By default fp32, and for a merge the base's."""
    format: str | None = None
    max_shard_nbytes: int | None = None
    exclude_frozen: bool = False
    drop_tied: bool = False
    copy_tied: bool = False
    names: str | None = None
    base: Location | None = None
    new_keys: Sequence[str] = ()
    """Globs of trained keys that `base` is known to lack."""
    merge_lora: bool = False
    adapter: str | None = None
    adapter_config: Location | None = None
    allow_missing: bool = False
    side_files: Sequence[str] = ()
    """Globs of more files to copy into a folder."""
    gate: Gate = field(default_factory=Gate)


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


def convert(source: PathLike | Checkpoint, destination: PathLike, options: ConvertOptions) -> Conversion:
    out, workers = location_of(destination), options.write.workers
    plans: list[tuple[Checkpoint, Export, MergeSummary | None]] = []

    def plan() -> bytes:
        kind = OutputKind.of(out, options.format)
        refuse_idle_flags(kind, options)
        if isinstance(source, Checkpoint):
            require_chosen(checkpoint := source, options.read)
        else:
            checkpoint = open_with_adapter(source, options.read, options.adapter)
            require_sliced([checkpoint], options.read)
        plans.append((checkpoint, *_export(checkpoint, out, kind, options)))
        return plans[0][1].fingerprint if workers.size > 1 else b""

    if len(set(workers.together(plan))) > 1:
        raise CkptError("workers-differ", "the workers do not all see the same checkpoint", plans[0][0].location)
    checkpoint, export, merge = plans[0]
    with one_blas_thread() if merge else nullcontext():
        published, remarks = export.publish(gate_of(options))
    return Conversion(
        checkpoint,
        str(out),
        export.output.kind.format,
        export.output.dtype.name,
        options.write.dry_run,
        export.files,
        len(export.table.tensors),
        count_parameters(export.table.entries),
        published.free_nbytes,
        published.unchecked,
        [*export.table.notes, *remarks.notes],
        remarks.warnings,
        merge,
    )


def gate_of(options: ConvertOptions) -> Gate:
    return options.gate.accepting(INCOMPLETE if options.allow_missing else ())


def refuse_idle_flags(kind: OutputKind, options: ConvertOptions) -> None:
    is_adapter = kind.format == "peft"
    needs = (
        ("--adapter", options.adapter, is_adapter or options.merge_lora, "--format peft or --merge-lora"),
        ("--adapter-config", options.adapter_config, is_adapter or options.merge_lora, "--format peft or --merge-lora"),
        ("--new-keys", options.new_keys, (options.base and not is_adapter) or options.merge_lora, "a model's --base"),
        ("--names", options.names, not is_adapter, "a whole model"),
        ("--side-file", options.side_files, kind.is_folder, "a folder, and this output is one file"),
        (
            "--max-shard-size",
            options.max_shard_nbytes,
            kind.is_folder and not is_adapter,
            "a model's folder, and this output is one file",
        ),
    )
    for flag, is_given, takes_effect, purpose in needs:
        if is_given and not takes_effect:
            raise CkptError("usage", f"{flag} is for {purpose}", hint="Leave it out, or change the other flags.")


def _export(
    checkpoint: Checkpoint, out: Location, kind: OutputKind, options: ConvertOptions
) -> tuple[Export, MergeSummary | None]:
    transforms: list[Transform] = []
    dtype, merge, source = options.dtype or FLOAT32, None, checkpoint
    if options.merge_lora:
        checkpoint, side, merge = _merged(checkpoint, kind, options)
        options = replace(options, keys=KeyRules())  # they chose among the adapter's keys
    else:
        side = side_files_of(checkpoint, options.base)
        if has_trainers_names(checkpoint) and (options.base or kind.is_folder or options.names == "hub"):
            model_config = side.config()
            if model_config is not None and model_config.model_type:
                checkpoint = as_transformers(checkpoint, model_config)
            else:
                note = f"Found no {CONFIG}, so the tensors keep the trainer's own names; --base FOLDER has one."
                checkpoint = amended(checkpoint, notes=[note])
    checkpoint = amended(checkpoint, warnings=_idle_new_keys(source, checkpoint, options.new_keys))
    if side.base is not None and kind.format != "peft":
        checkpoint = amended(checkpoint, warnings=[each for each in side.base.warnings if each.kind in _OF_A_BASE])
    side = replace(side, globs=options.side_files)
    if kind.format == "peft":
        adapter, config = chosen_adapter(checkpoint, options.adapter, options.adapter_config)
        files, checkpoint = side.chosen(checkpoint, out, for_adapter=True)
        checkpoint = amended(checkpoint, warnings=missing_code(files.missing_code))
        files.by_name[ADAPTER_CONFIG] = config.location
        vocabulary = base_vocabulary(options.base, config)
        transforms.append(partial(adapter_only, adapter=adapter, config=config, base_vocabulary=vocabulary))
    elif side.base is not None and not merge:
        base = base_as_named_in(checkpoint, side.base)
        checkpoint = amended(checkpoint, warnings=unlike_named_base(checkpoint, side.base))
        transforms.append(partial(fill_from_base, base=base, keys=options.keys, new_keys=options.new_keys))
    elif not options.exclude_frozen and kind.is_folder:  # a loader would make up what a folder lacks
        checkpoint = amended(checkpoint, warnings=frozen_not_saved(checkpoint))
    elif not options.exclude_frozen:
        checkpoint = with_frozen_noted(checkpoint)
    transforms.append(partial(with_rules, rules=options.keys))
    transforms += [without_ties] if options.drop_tied else []
    transforms += [without_frozen] if options.exclude_frozen else []
    table = transformed(checkpoint, [*transforms, partial(_whole, options=options)])
    if kind.format == "peft":
        output = Output(out, kind, dtype, files)
        return Export(in_dtype(table, dtype), output, options.write), None
    carried = None if options.exclude_frozen else options.keys
    model = ModelOptions(
        options.dtype if merge else dtype,
        options.names,
        options.max_shard_nbytes or DEFAULT_SHARD_NBYTES,
        options.write,
        options.copy_tied,
        carried,
    )
    return export_model(table, out, kind, side, model), merge


def _merged(
    checkpoint: Checkpoint, kind: OutputKind, options: ConvertOptions
) -> tuple[Checkpoint, SideFiles, MergeSummary]:
    from ckpt_cli.core.adapters.merging import merge  # numpy is slow to import

    if kind.format == "peft" or options.exclude_frozen:
        flag = "--exclude-frozen-parameters" if options.exclude_frozen else "--format peft"
        raise CkptError("usage", f"--merge-lora writes a whole model, and {flag} does not", hint="Leave out one.")
    request = MergeRequest(
        options.base,
        options.adapter,
        options.adapter_config,
        options.dtype,
        options.new_keys,
        options.allow_missing,
        kind.is_folder,
    )
    return merge(with_rules(checkpoint, options.keys), request)


def _idle_new_keys(source: Checkpoint, table: Checkpoint, globs: Sequence[str]) -> list[Problem]:
    names = [*source.entries, *table.entries]
    idle = (glob for glob in globs if not any(fnmatchcase(name, glob) for name in names))
    return [Problem("unused-rule", f"--new-keys {glob} matches no key") for glob in idle]


def _whole(table: Checkpoint, options: ConvertOptions) -> Checkpoint:
    """Stops at a table that is not all of its model, before later steps find a hundred faults that follow from it."""

    def with_way_out(problem: Problem) -> Problem:
        if problem.kind not in INCOMPLETE or problem.kind == "hollow":
            return problem
        hint = "The base does not supply them." if options.base and problem.kind == "missing-weights" else problem.hint
        return replace(problem, hint=f"{hint or ''} --allow-missing writes what there is.".strip())

    found = [with_way_out(each) for each in (*table.warnings, *missing_weights(table))]
    if options.exclude_frozen or options.format == "peft":
        found = [each for each in found if each.kind != "frozen-not-saved"]
    gate, parts = gate_of(options), [each for each in found if each.kind in INCOMPLETE]
    if not all(gate.marked(each).is_accepted for each in parts):
        gate.check(found)
    return replace(table, warnings=found)
