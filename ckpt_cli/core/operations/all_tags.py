"""`convert-zero --all-tags`: converts each checkpoint of a run whose output is not there yet."""

from __future__ import annotations

import hashlib
import json
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.metadata import MADE_FROM, ROUNDED_TO
from ckpt_cli.core.errors import (
    CkptError,
    DamagedError,
    Problem,
    RefusedError,
    StrictError,
    UnreachableError,
    if_readable,
)
from ckpt_cli.core.health.finite import damaged_at_ends, not_finite
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.files import ADAPTER_FILES, MODEL_FILES
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.layouts.slimmed import stamps
from ckpt_cli.core.models.extra_files import files_matching
from ckpt_cli.core.models.model_files import is_known, model_files_in
from ckpt_cli.core.operations.convert import convert
from ckpt_cli.core.options.exporting import ConvertOptions
from ckpt_cli.core.pipeline.steps import refuse_idle_flags
from ckpt_cli.core.records import as_json, json_fields
from ckpt_cli.core.runs.in_progress import Watch, is_fresh
from ckpt_cli.core.runs.opening import open_checkpoint, require_flags_used
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.series import identity_of, one_for_each_step, repeat_note, saves_of, unfinished_among
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.trainers.registry import is_resume_point
from ckpt_cli.core.writers.registry import BY_SUFFIX, destination_of
from ckpt_cli.core.writers.writer import DEFAULT_SHARD_NBYTES, Destination

_FIELD = re.compile(r"\{tag\}|\{step(?::(0\d{1,2})d?)?\}")
_SETTINGS = re.compile(r"(^|/)(config|adapter_config|lora_train_meta)\.json$")
_SUFFIX = re.compile(rf"\.({'|'.join(BY_SUFFIX)})$", re.IGNORECASE)


@dataclass(frozen=True)
class TagOutput:
    name: str
    step: int | None
    output: str | None
    state: str
    """written, planned (by a dry run), up-to-date, being-written, refused (by `strict`) or failed."""
    problems: Sequence[Problem] = ()


@json_fields("source", "outputs", "notes", "warnings")
@dataclass(frozen=True)
class RunConversion:
    source: str
    outputs: Sequence[TagOutput]
    notes: Sequence[str]
    warnings: Sequence[Problem]


def convert_all(run: Location, pattern: Location, options: ConvertOptions) -> RunConversion:
    if options.read.tag is not None or options.write.workers.size > 1:
        raise CkptError("usage", "--all-tags cannot go with --tag or --distributed")
    if not _FIELD.search(pattern.path):
        hint = "Put {step} or {tag} in it, as in 'out/step-{step}'."
        raise CkptError("usage", "is one name, and --all-tags needs one for each checkpoint", pattern, hint)
    destination, saves = destination_of(pattern, options.format), saves_of(run)
    refuse_idle_flags(destination, options)
    chosen = saves if "{tag}" in pattern.path else one_for_each_step(saves)
    notes = [repeat_note(save) for save in saves if save not in chosen]
    unfinished = unfinished_among(chosen, saves, options.read)
    flags, outputs = _flags(options), []
    lacking_masters = _lacking_masters(chosen, options.read) if options.without_masters else []
    taken: set[Location] = set()
    warnings: list[Problem] = []
    for save in chosen:
        row = TagOutput(save.name, save.step, None, "being-written")
        is_recent = not run.is_remote and is_fresh(save.files())
        watch = Watch([save.own_path] if is_recent else [])
        try:
            if save not in unfinished:
                out = _output_for(save, pattern, destination.is_folder, taken)
                row = replace(row, output=str(out))
                own = options.changed(without_masters=False) if save in lacking_masters else options
                row = replace(row, state=_convert(save, out, own, flags, notes, warnings))
        except CkptError as error:
            may_be_growing = is_recent and isinstance(error, DamagedError)
            if error.kind != "source-changed" and not (may_be_growing and watch.changed([save.own_path])):
                row = replace(
                    row, state="refused" if isinstance(error, StrictError) else "failed", problems=error.problems
                )
        notes += [f"Skipped {save.name}, which is being written."] if row.state == "being-written" else []
        outputs.append(row)
    return RunConversion(str(run), outputs, list(dict.fromkeys(notes)), list(dict.fromkeys(warnings)))


def _lacking_masters(saves: Sequence[Save], read: ReadOptions) -> list[Save]:
    """`--without-masters` is for the others, and is an error if there is no other."""
    lacking = []
    for save in saves:
        with if_readable():
            if save.source and not (table := open_source(save.source, read)).run.has_skipped_masters:
                lacking.append(save)
    if lacking and len(lacking) == len(saves):
        require_flags_used([table], read)
    return lacking


def _output_for(save: Save, pattern: Location, is_folder: bool, taken: set[Location]) -> Location:
    """A tag's name becomes one plain name, which changes neither the output's folder nor its format."""

    def filled(match: re.Match[str]) -> str:
        if match[0] == "{tag}":
            return re.sub(r"^[.\s]+|[/\\:\x00-\x1f\x7f]", "_", _SUFFIX.sub("", save.name)) or "_"
        if save.step is None:
            raise CkptError("usage", "records no step", save.path, "Name the outputs by {tag} instead.")
        return format(save.step, f"{match[1] or ''}d")

    out = replace(pattern, path=_FIELD.sub(filled, pattern.path))
    if _SUFFIX.search(out.name) and is_folder:
        out = out.parent / out.name.replace(".", "_")
    if out in taken:
        raise CkptError(
            "exists", f"would be the output of {save.name} and of another checkpoint", out, "Use {tag} in OUT."
        )
    home = save.path.parent
    is_in_run = out.parent == home if out.is_remote or home.is_remote else out.parent.real_path() == home.real_path()
    if is_in_run and is_resume_point(out.name, is_folder):
        raise CkptError("usage", "would be taken for one of the run's checkpoints", out, "Write to another folder.")
    taken.add(out)
    return out


def _flags(options: ConvertOptions) -> dict[str, Any]:
    """Those that shape an output. Defaults are left out, so that a flag of a later release changes nothing.

    Outputs hold a digest of this, so its names and their order are part of their format. Add new ones at the end.
    """

    def given(**values: Any) -> dict[str, Any]:
        return {name: as_json(value) for name, value in values.items() if value}

    flags = given(
        read=given(key=options.key, also=options.also, without_masters=options.without_masters),
        keys=given(**asdict(options.keys)),
        dtype=options.dtype,
        format=options.format,
        max_shard_nbytes=options.max_shard_size != DEFAULT_SHARD_NBYTES and options.max_shard_size,
        exclude_frozen=options.exclude_frozen_parameters,
        drop_tied=options.tied == "drop",
        copy_tied=options.tied == "copy",
        names=options.names,
        new_keys=options.new_keys,
        merge_lora=options.merge_lora,
        adapter=options.adapter,
        allow_missing=options.allow_missing,
        side_files=options.side_file,
        for_shipping=options.is_for_shipping,
        dequantize=options.dequantize,
        quantize=options.quantize,
        settings=options.set,
    )
    # Files count by what they are, however their paths were spelled.
    named = {"base": options.base, "adapter_config": options.adapter_config, "tp_rules": options.tp_rules}
    named["config"] = options.config
    return {"flags": flags, **{flag: stamps(each.files()) for flag, each in named.items() if each}}


def _convert(
    save: Save, out: Location, options: ConvertOptions, flags: Any, notes: list[str], warnings: list[Problem]
) -> str:
    destination = destination_of(out, options.format)
    if save.source is None:
        assert save.trouble is not None
        raise DamagedError.of([save.trouble])
    # An output of the same save and flags is ours to write again, as when an adapter's alpha has been corrected.
    owner = _digest([identity_of(save.source), flags])
    of_weights, marks = f"{owner}-{_digest(_files_around(save, _SETTINGS.search))}", _marks(destination)
    made_from = f"{of_weights}-{_digest(_side_files(save, options))}" if destination.is_folder else of_weights
    is_ours = {str(mark).partition("-")[0] for mark in marks} == {owner}
    # A mark need not cover the side files, as those of earlier releases do not.
    is_current = marks in ({made_from}, {of_weights})
    if is_current and options.force:  # but an exact output is worth more than one from weights that were rounded since
        is_current = ROUNDED_TO in open_checkpoint(save.own_path, options.read).metadata
    options, metadata = options.changed(force=options.force or is_ours), {MADE_FROM: made_from}
    if is_current and _is_whole(save, destination, options.changed(dry_run=True), metadata):
        return "up-to-date"
    try:
        conversion = convert(save.own_path, out, options, metadata)
    except CkptError as error:
        if error.kind != "exists":
            raise
        message = f"{error.message}, which was not made from this save of {save.name} with these flags"
        raise CkptError("exists", message, error.path, error.hint) from None
    notes += conversion.notes
    warnings += (each if each.path else replace(each, path=conversion.source) for each in conversion.warnings)
    return "planned" if options.dry_run else "written"


def _marks(destination: Destination) -> set[str | None]:
    out, marks = destination.location, set()
    for name in out.files():
        if not name or (_SUFFIX.search(name) and (MODEL_FILES.fullmatch(name) or ADAPTER_FILES.fullmatch(name))):
            with if_readable():
                marks.add(destination.writer.metadata_in((out / name if name else out).open()).get(MADE_FROM))
    return marks


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _files_around(save: Save, is_meant: Callable[[str], object]) -> list[str]:
    """Such as the configs that decide an output's names and a merge's scale: its own, or else its run's."""
    own = [save.own_path / name for name in sorted(save.files()) if is_meant(posixpath.basename(name))]
    home = save.source.save_folder if save.source else save.path
    files = own or [home / name for name, each in home.listing().items() if is_meant(name) and not each.is_folder]
    return [hashlib.sha256(file.read_whole()).hexdigest() for file in files]


def _side_files(save: Save, options: ConvertOptions) -> list[object]:
    """All that a folder may get from the save and from its run. The base's files count among the flags."""
    folders = [save.source.save_folder] if save.source else []
    folders += [each for each in (save.own_path, save.path.parent) if each.is_folder()]
    files = model_files_in(folders).by_name
    for glob in options.side_file:
        files |= files_matching(glob, folders, lambda name, _, is_folder: not is_resume_point(name, is_folder))
    return [_files_around(save, is_known), {name: _content_mark(file) for name, file in sorted(files.items())}]


def _content_mark(file: Location) -> object:
    if file.open().nbytes > limits.TEXT_NBYTES:
        return stamps(file.files())
    return hashlib.sha256(file.read_whole()).hexdigest()


def _is_whole(save: Save, destination: Destination, dry_run: ConvertOptions, metadata: Mapping[str, str]) -> bool:
    """Whether it opens, and has every file that a conversion would write now."""
    out = destination.location
    try:
        planned = convert(save.own_path, out, dry_run, metadata).files
    except (StrictError, RefusedError):
        raise
    except CkptError:  # such as a disk without room for it a second time
        planned = []
    sizes = {str(out / name if name else out): listed.nbytes for name, listed in out.files().items()}
    if not destination.writer.is_readable:
        return all(sizes.get(file.path) == file.bytes for file in planned)
    try:
        written = open_checkpoint(out, ReadOptions())
        diverged = damaged_at_ends(written.tensors)
    except UnreachableError:
        raise
    except CkptError:
        return False
    dry_run.gate.check([not_finite(diverged, out)] if diverged else [])  # an earlier release, or --accept, wrote it
    return {file.path for file in planned} <= sizes.keys()
