"""Plans a conversion from the table, then has it written."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core.checkpoint import Absent, Checkpoint, Entry, Role, Tensor, count_parameters
from ckpt_cli.core.data.computed import cast, widened
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem, StrictError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.frameworks import peft
from ckpt_cli.core.frameworks.huggingface import CONFIG, folders_around, side_files_in
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.keys import KeyRules, rekeyed
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.publish.bundle import Bundle
from ckpt_cli.core.publish.formats import DEFAULT_SHARD_NBYTES, Content, OutputKind, bundle_of
from ckpt_cli.core.publish.side_files import side_files_for
from ckpt_cli.core.publish.write import Published, WriteOptions, publish
from ckpt_cli.core.runs.hollow import diagnose_hollow
from ckpt_cli.core.runs.opening import PathLike, open_checkpoint
from ckpt_cli.core.stream.output import non_finite_warnings
from ckpt_cli.core.transforms.base import fill_from_base


@dataclass(frozen=True)
class ConvertOptions:
    read: ReadOptions = field(default_factory=ReadOptions)
    keys: KeyRules = field(default_factory=KeyRules)
    write: WriteOptions = field(default_factory=WriteOptions)
    dtype: DType = FLOAT32
    format: str | None = None
    max_shard_nbytes: int = DEFAULT_SHARD_NBYTES
    exclude_frozen: bool = False
    drop_tied: bool = False
    base: Location | None = None
    adapter: str | None = None
    adapter_config: Location | None = None
    allow_missing: bool = False
    strict: bool = False


@dataclass(frozen=True)
class WrittenFile:
    path: str
    nbytes: int


@dataclass(frozen=True)
class Conversion:
    checkpoint: Checkpoint
    out: Location
    format: str
    dtype: DType
    files: Sequence[WrittenFile]
    tensors: int
    parameters: int
    is_dry_run: bool
    published: Published
    notes: Sequence[str]
    warnings: Sequence[Problem]


@dataclass
class _Plan:
    checkpoint: Checkpoint
    kind: OutputKind
    inputs: list[File]
    notes: list[str]
    warnings: list[Problem]
    entries: dict[str, Entry] = field(default_factory=dict)
    bundle: Bundle = field(init=False)


def convert(source: PathLike, destination: PathLike, options: ConvertOptions) -> Conversion:
    out, plans = location_of(destination), []

    def make_plan() -> bytes:
        plans.append(_plan(source, out, options))
        return _fingerprint(plans[0]) if options.write.workers.size > 1 else b""

    if len(set(options.write.workers.together(make_plan))) > 1:
        raise CkptError(
            "workers-differ", "the workers do not all see the same checkpoint", plans[0].checkpoint.location
        )
    plan = plans[0]

    def warnings_after(published: Published) -> list[Problem]:
        warnings = [*plan.warnings, *non_finite_warnings(published.non_finite, list(plan.entries))]
        if warnings and options.strict:
            raise StrictError.of(warnings)
        return warnings

    warnings_after(Published())
    published = publish(plan.bundle, out, plan.inputs, options.write, warnings_after)
    return Conversion(
        plan.checkpoint,
        out,
        plan.kind.format,
        options.dtype,
        [WrittenFile(str(out / file.name if plan.kind.is_folder else out), file.nbytes) for file in plan.bundle.files],
        sum(isinstance(entry, Tensor) for entry in plan.entries.values()),
        count_parameters(plan.entries),
        options.write.dry_run,
        published,
        plan.notes,
        warnings_after(published),
    )


def _fingerprint(plan: _Plan) -> bytes:
    facts = [
        plan.checkpoint.tag,
        [file.nbytes for file in plan.inputs],
        [(f.name, f.nbytes) for f in plan.bundle.files],
    ]
    return hashlib.sha256(repr(facts).encode()).digest()


def _plan(source: PathLike, out: Location, options: ConvertOptions) -> _Plan:
    kind = OutputKind.of(out, options.format)
    checkpoint = open_checkpoint(source, options.read)
    plan = _Plan(
        checkpoint, kind, [*checkpoint.files], [*checkpoint.notes], [*checkpoint.warnings, *checkpoint.problems]
    )
    folders = folders_around(checkpoint)
    if options.base is not None and options.base.is_folder():
        folders.append(options.base)

    entries = _with_base(plan, options)
    sources = side_files_in(folders) if kind.is_folder else {}
    if kind.format == "peft":
        adapter = peft.choose_adapter(entries, options.adapter)
        config = options.adapter_config
        if config is None or not config.is_file():
            config = peft.find_config([config] if config else folders, None if config else adapter)
        entries, warnings = peft.adapter_entries(entries, adapter, config)
        plan.warnings += warnings
        # With a config.json beside it, an adapter would be taken for a whole model.
        sources = {name: each for name, each in sources.items() if name != CONFIG} | {peft.ADAPTER_CONFIG: config}
    plan.warnings += options.keys.unused(entries)
    entries = _selected(options.keys.apply(entries), plan, options)
    plan.warnings += _missing_weights(entries, checkpoint, options.allow_missing)
    plan.entries = {name: _in_dtype(entry, options.dtype) for name, entry in entries.items()}

    side_files, warnings = side_files_for(sources, options.dtype, out, options.write.force)
    is_renamed = options.keys.strip_prefix or options.keys.rename
    content = Content(
        plan.entries, checkpoint.client_state, None if is_renamed else checkpoint.module_versions, side_files
    )
    plan.bundle, bundle_warnings = bundle_of(content, kind, out, options.max_shard_nbytes)
    plan.warnings += warnings + bundle_warnings
    if (
        kind.is_folder
        and kind.format != "peft"
        and CONFIG not in sources
        and checkpoint.framework in ("trainer", "accelerate")
    ):
        plan.notes.append("Found no config.json, which `from_pretrained` needs; --base FOLDER takes it from there.")
    return plan


def _with_base(plan: _Plan, options: ConvertOptions) -> Mapping[str, Entry]:
    checkpoint, base = plan.checkpoint, None
    is_incomplete = checkpoint.training is not None and checkpoint.training.excludes_frozen
    if options.base is not None:
        try:
            base = open_checkpoint(options.base)
        except CkptError as error:
            # A folder with only a config and a tokenizer is a fine base for a checkpoint that lacks nothing.
            if error.kind != "no-checkpoint" or not (options.base / CONFIG).is_file():
                raise
    if plan.kind.format == "peft":
        return checkpoint.entries
    if base is None:
        if is_incomplete and not options.exclude_frozen:
            hint = "--base MODEL fills them in."
            hint += (
                " --format peft writes just the adapter." if any(map(peft.is_adapter_key, checkpoint.entries)) else ""
            )
            message = "was saved with exclude_frozen_parameters, so any frozen weights are not in it, nor in the output"
            plan.warnings.append(Problem("frozen-not-saved", message, str(checkpoint.location), hint))
        return checkpoint.entries
    filled = fill_from_base(checkpoint, base)
    plan.inputs += base.files
    plan.notes += filled.notes
    plan.warnings += filled.warnings
    return filled.entries


def _selected(entries: dict[str, Entry], plan: _Plan, options: ConvertOptions) -> dict[str, Entry]:
    if not options.exclude_frozen and not options.drop_tied:
        return entries
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}
    dropped = {name for name, tensor in tensors.items() if options.drop_tied and tensor.tied_to}
    if options.exclude_frozen:
        dropped |= {name for name, tensor in tensors.items() if tensor.role is Role.FROZEN}
        if unknown := [name for name, tensor in tensors.items() if tensor.role is Role.UNKNOWN]:
            message = f"does not record whether these were frozen, so they are kept: {folded_text(unknown)}"
            plan.warnings.append(
                Problem("frozen-unknown", message, str(plan.checkpoint.location), tensors=tuple(unknown))
            )
        dropped |= {name for name, entry in entries.items() if isinstance(entry, Absent) and entry.tied_to}
    return rekeyed(entries, lambda name: None if name in dropped else name)


def _missing_weights(entries: Mapping[str, Entry], checkpoint: Checkpoint, allow_missing: bool) -> list[Problem]:
    by_reason: defaultdict[Absent, list[str]] = defaultdict(list)
    for name, entry in entries.items():
        if isinstance(entry, Absent):
            by_reason[replace(entry, tied_to=None)].append(name)
    hint = None if allow_missing else "--base MODEL takes them from another model; --allow-missing writes the rest."
    problems = []
    for absent, names in by_reason.items():
        outcome = "left out, having no values" if allow_missing else "no values for"
        message = f"{outcome}{':' if allow_missing else ''} {folded_text(names)} ({absent.reason})"
        problem = Problem("missing-weights", message, str(checkpoint.location), hint, tuple(names))
        problems.append(diagnose_hollow(checkpoint) or problem if absent.is_hollow and not allow_missing else problem)
    if problems and not allow_missing:
        raise CkptError.of(problems)
    return problems


def _in_dtype(entry: Entry, dtype: DType) -> Entry:
    """fp32 only widens 16-bit tensors: float64 and float8 would lose or gain nothing by it."""
    if not isinstance(entry, Tensor) or entry.role is Role.EXTRA_STATE or not entry.dtype.is_floating:
        return entry
    data = widened(entry.data) if dtype is FLOAT32 else cast(entry.data, dtype)
    return entry if data is entry.data else replace(entry, data=data)
