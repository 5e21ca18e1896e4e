"""Opens the two sides, as checkpoints or as argument files, and compares them."""

from __future__ import annotations

import codecs
import math
from dataclasses import dataclass, replace
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, DamagedError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.hub import input_location
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.secrets import with_secrets_marked
from ckpt_cli.core.layouts.gguf import GGUF
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.matching.codes import as_numbers_together
from ckpt_cli.core.matching.comparing import across_trainers, comparable
from ckpt_cli.core.operations.diff.numbers import Tolerance
from ckpt_cli.core.operations.diff.report import ArgumentsDiff, StateDiff, Strictness
from ckpt_cli.core.operations.diff.settings import compare_settings, leaves, metadata_of, name_of, read_arguments
from ckpt_cli.core.operations.diff.tables import compare_tables
from ckpt_cli.core.operations.diff.verdicts import verdicts_of
from ckpt_cli.core.options.reading import DiffOptions
from ckpt_cli.core.runs.missing import diagnose_hollow, with_frozen_noted
from ckpt_cli.core.runs.opening import PathLike, looked_at, open_checkpoint, opened, require_flags_used
from ckpt_cli.core.table.checkpoint import Checkpoint, Value
from ckpt_cli.core.table.gate import sort_findings
from ckpt_cli.core.table.keys import KeyRules

_HEAD_NBYTES = 512


@dataclass(frozen=True)
class _Arguments:
    location: Location
    content: Any


def diff(a: PathLike | Checkpoint, b: PathLike | Checkpoint, options: DiffOptions) -> StateDiff | ArgumentsDiff:
    sides_own = (("tag", options.tag, options.tag_a, options.tag_b), ("key", options.key, options.key_a, options.key_b))
    for name, shared, *own in sides_own:
        if shared and all(own):
            raise CkptError("usage", f"--{name} has no side left by --{name}-a and --{name}-b", hint="Leave it out.")
    tolerance = _strictness(options).tolerance
    if not all(math.isfinite(bound) and bound >= 0 for bound in (tolerance.atol, tolerance.rtol)):
        raise CkptError("usage", "--atol and --rtol must be finite, and not negative")
    if (options.allow_rounding or tolerance) and options.keys_only:
        raise CkptError("usage", "--allow-rounding, --atol and --rtol compare values, and --keys-only reads none")
    sides, errors = [], []
    for path, read in ((a, options.read_a), (b, options.read_b)):
        try:
            side = opened(path, read) if isinstance(path, Checkpoint) else _open(path, read, options.optimizer)
            sides.append(looked_at(side, options.gate) if isinstance(side, Checkpoint) else side)
        except CkptError as error:
            errors.append(error)
    if len(errors) == 2:
        raise type(errors[0]).of(list(dict.fromkeys([*errors[0].problems, *errors[1].problems])))
    if errors:
        raise errors[0]
    one, other = sides
    if isinstance(one, Checkpoint) and isinstance(other, Checkpoint):
        return _checkpoints(one, other, options)
    if isinstance(one, _Arguments) and isinstance(other, _Arguments):
        return _arguments(one, other, options)
    arguments = one if isinstance(one, _Arguments) else other
    message = "holds arguments, and the other side is a checkpoint"
    raise CkptError("nothing-to-compare", message, arguments.location, "Give two checkpoints, or two argument files.")


def _open(path: PathLike, read: ReadOptions, optimizer: bool) -> Checkpoint | _Arguments:
    location = input_location(path)
    try:
        return open_checkpoint(location, replace(read, thorough=optimizer))
    except CkptError as error:
        if error.kind not in ("not-a-checkpoint", "no-weights") or not location.is_file():
            raise
        if error.kind == "not-a-checkpoint" and not _is_text(location):
            raise
        try:
            return _Arguments(location, read_arguments(location))
        except CkptError:
            if error.kind == "no-weights":
                raise error from None
            raise


def _is_text(location: Location) -> bool:
    file = location.open()
    head = file.read(0, min(file.nbytes, _HEAD_NBYTES))
    is_binary = head.startswith((b"\x80", b"<")) or any(byte < 9 for byte in head)
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or not is_binary


def _arguments(a: _Arguments, b: _Arguments, options: DiffOptions) -> ArgumentsDiff:
    keys = options.keys
    strictness, reads = _strictness(options), (options.read_a, options.read_b)
    flags = {
        "--optimizer": options.optimizer,
        "--metadata": options.metadata,
        "--atol or --rtol": strictness.tolerance,
        "--ignore-dtype": strictness.ignore_dtype,
        "--allow-rounding": strictness.allow_rounding,
        "--auto-rename": strictness.auto_rename,
        "a flag that chooses what to read": any(each != ReadOptions() for each in reads),
    }
    if flag := next((flag for flag, is_given in flags.items() if is_given), None):
        raise CkptError("usage", f"{flag} is for checkpoints, and these are argument files")
    if keys.strip_prefix or keys.rename:
        settings = compare_settings(_renamed(a.content, keys), _renamed(b.content, keys))
    else:
        settings = compare_settings(a.content, b.content, keys.exclude, keys.include)
    if not (settings.same or settings.changed or settings.only_in_a or settings.only_in_b) or not (
        a.content or b.content
    ):
        raise CkptError("nothing-to-compare", "no setting is left to compare", a.location)
    return ArgumentsDiff(a.location, b.location, settings, options.keys_only, settings.notes)


def _renamed(content: Any, keys: KeyRules) -> dict[str, Any]:
    kept = set(compare_settings(content, type(content)(), keys.exclude, keys.include).only_in_a)
    flat = {
        ".".join(path): Value(value) for path, value in leaves(with_secrets_marked(content)) if name_of(path) in kept
    }
    renamed = KeyRules(strip_prefix=keys.strip_prefix, rename=keys.rename).apply(flat)
    return {name: entry.node for name, entry in renamed.items() if isinstance(entry, Value)}


def _checkpoints(a: Checkpoint, b: Checkpoint, options: DiffOptions) -> StateDiff:
    keys = options.keys
    require_flags_used([a, b], options.read_a)
    a, b = map(_with_notes_sorted, _across_namings(a, b, options.allow_rounding))
    # With --metadata, an --exclude that matches no tensor may well be meant for a setting.
    unused = (replace(keys, exclude=()) if options.metadata else keys).unused([*a.entries, *b.entries]) if keys else []
    warnings = list(options.gate.check(unused).warnings)
    a, b = (replace(side, entries=keys.apply(side.entries)) if keys else side for side in (a, b))
    for side in (a, b):
        warnings += _require_comparable(side, options)
    a, b = comparable(*as_numbers_together(a, b, bool(_strictness(options).tolerance)))
    found = compare_tables(a, b, _strictness(options), options.optimizer, options.stream)
    metadata = None
    if options.metadata:
        sections = [metadata_of(a), metadata_of(b)]
        if not any(sections):
            raise CkptError("nothing-to-compare", "neither side has any metadata", hint="Leave out --metadata.")
        metadata = compare_settings(sections[0], sections[1], keys.exclude)
    shared = [
        each.name
        for each in found.compared
        if each.difference
        and each.difference.non_finite_a + each.difference.non_finite_b > each.difference.non_finite_changed
    ]
    if shared:
        message = (
            f"both sides have NaN or Inf at the same places (a NaN counts as equal to a NaN): {folded_text(shared)}"
        )
        warnings.append(Problem("non-finite", message, tensors=tuple(shared)))
    found = replace(found, metadata=metadata, warnings=list(dict.fromkeys(warnings)))
    return replace(found, verdicts=verdicts_of(found))


def _across_namings(a: Checkpoint, b: Checkpoint, allow_rounding: bool) -> tuple[Checkpoint, Checkpoint]:
    if GGUF not in (a.layout, b.layout):
        return across_trainers(a, b)
    from ckpt_cli.core.gguf.comparing import like_gguf, quantized_alike  # start-up counts

    if a.layout != GGUF:
        a, b = like_gguf(a, b)
    elif b.layout != GGUF:
        b, a = like_gguf(b, a)
    return quantized_alike(a, b) if allow_rounding else (a, b)


def _with_notes_sorted(side: Checkpoint) -> Checkpoint:
    side = with_frozen_noted(side)
    remarks = sort_findings(side.warnings)
    return replace(side, notes=[*side.notes, *remarks.notes], warnings=remarks.warnings)


def _require_comparable(side: Checkpoint, options: DiffOptions) -> list[Problem]:
    """Raises if `side` cannot be compared as asked; returns its warnings."""
    if hollow := diagnose_hollow(side):
        raise DamagedError.of([hollow])
    if not side.tensors:
        hint = f"{hints.command('inspect', *side.arguments, '--tensors')} lists the names."
        raise CkptError("nothing-to-compare", "has no tensor left to compare", side.location, hint)
    if options.optimizer and side.problems:
        raise DamagedError.of(side.problems)
    if options.optimizer and not any(tensor.states for tensor in side.tensors.values()):
        hint = "--optimizer needs DeepSpeed tags that were saved with their optimizer."
        raise CkptError("nothing-to-compare", "has no optimizer state by parameter name", side.location, hint)
    return [*side.warnings, *side.problems]


def _strictness(options: DiffOptions) -> Strictness:
    tolerance = Tolerance(options.atol or 0.0, options.rtol or 0.0)
    return Strictness(tolerance, options.keys_only, options.ignore_dtype, options.auto_rename, options.allow_rounding)
