"""Gathers what `inspect` reports. Damage is a finding here, not an error."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ckpt_cli.core.checkpoint import Checkpoint, Role
from ckpt_cli.core.data.computed import Cast
from ckpt_cli.core.errors import CkptError, DamagedError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.frameworks.lightning_progress import progress_warnings
from ckpt_cli.core.health.verify import Verification, verify
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.keys import KeyRules
from ckpt_cli.core.layouts.files import ENTRY_POINTS, read_file
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.layouts.tensor_parallel.merge import RULES_NEEDED
from ckpt_cli.core.runs.hollow import diagnose_hollow
from ckpt_cli.core.runs.locate import Located, Source
from ckpt_cli.core.runs.opening import PathLike, Status, choose, locate_for, open_source, status_of
from ckpt_cli.core.stream.engine import StreamOptions

if TYPE_CHECKING:
    from ckpt_cli.core.operations.inspect.statistics import Statistics


@dataclass(frozen=True)
class InspectOptions:
    read: ReadOptions = field(default_factory=ReadOptions)
    keys: KeyRules = field(default_factory=KeyRules)
    stream: StreamOptions = field(default_factory=StreamOptions)
    statistics: bool = False
    verify: bool = False


@dataclass(frozen=True)
class Inspection:
    located: Located
    source: Source | None = None
    checkpoint: Checkpoint | None = None
    """None if it is too damaged to open. Its entries are those that the key rules keep."""
    tags: Sequence[Status] = ()
    nbytes: Mapping[str, int] = field(default_factory=dict)
    """Where the bytes on disk are."""
    statistics: Mapping[str, Statistics] | None = None
    verification: Verification | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[Problem] = ()
    problems: Sequence[Problem] = ()


def inspect(path: PathLike, options: InspectOptions) -> Inspection:
    read = replace(options.read, thorough=True)
    located, source = Located(location_of(path)), None
    notes: list[str] = []
    try:
        located = locate_for(path, read)
        source, notes = choose(located, read)
        checkpoint = _open(source, read)
    except DamagedError as error:
        own = Status(source, None, error.problems) if source else None
        return Inspection(located, source, tags=_statuses(located, own, read), notes=notes, problems=error.problems)

    hollow = diagnose_hollow(checkpoint)
    problems = [*checkpoint.problems, *([hollow] if hollow else [])]
    warnings = [*checkpoint.warnings, *options.keys.unused(checkpoint.entries), *_omissions(checkpoint)]
    warnings += [*_hollow_exports(checkpoint, located.root), *progress_warnings(checkpoint)]
    nbytes = _where_the_bytes_are(checkpoint)
    checkpoint = replace(checkpoint, entries=options.keys.apply(checkpoint.entries))
    if options.keys and not checkpoint.entries:
        raise CkptError("no-tensors", "no key is left by --include and --exclude", checkpoint.location)

    verification = verify(checkpoint, options.stream) if options.verify else None
    problems += verification.problems if verification else []
    non_finite = list(verification.non_finite) if verification else []
    statistics = None
    if options.statistics:
        from ckpt_cli.core.operations.inspect.statistics import statistics_of  # numpy is slow to import

        try:
            statistics = statistics_of(checkpoint, options.stream)
            non_finite = [name for name, each in statistics.items() if each.nan or each.inf]
        except DamagedError as error:
            problems += [problem for problem in error.problems if problem not in problems]
    if non_finite:
        message = f"holds NaN or Inf in {folded_text(non_finite)}"
        warnings.append(Problem("non-finite", message, str(checkpoint.location), tensors=tuple(non_finite)))
    own = Status(source, checkpoint.training.global_steps if checkpoint.training else None, problems)
    tags = _statuses(located, own, read)
    notes = [*notes, *checkpoint.notes]
    return Inspection(located, source, checkpoint, tags, nbytes, statistics, verification, notes, warnings, problems)


def _open(source: Source, read: ReadOptions) -> Checkpoint:
    try:
        return open_source(source, read)
    except CkptError as error:
        if error.kind != RULES_NEEDED:
            raise
        slices = open_source(source, replace(read, merge_tensor_parallel=False))
        note = "Each tensor-parallel rank's slices are shown, and counted, by themselves."
        return replace(slices, warnings=[*slices.warnings, *error.problems], notes=[*slices.notes, note])


def _statuses(located: Located, own: Status | None, read: ReadOptions) -> list[Status]:
    return [
        replace(own, source=source) if own and source.location == own.source.location else status_of(source, read)
        for source in located.choices
    ]


def _omissions(checkpoint: Checkpoint) -> list[Problem]:
    path, found = str(checkpoint.location), []
    if checkpoint.training and checkpoint.training.excludes_frozen:
        message = "was saved with exclude_frozen_parameters, so any frozen weights are not in it"
        found.append(Problem("frozen-not-saved", message, path, "`convert-zero --base MODEL` fills them in."))
    for reason in dict.fromkeys(absent.reason for absent in checkpoint.absent.values() if not absent.is_hollow):
        names = [name for name, absent in checkpoint.absent.items() if absent.reason == reason]
        found.append(
            Problem("missing-weights", f"no values for {folded_text(names)} ({reason})", path, tensors=tuple(names))
        )
    return found


def _hollow_exports(checkpoint: Checkpoint, root: Location) -> list[Problem]:
    """A healthy tag often lies beside the hollow file that people actually try to load."""
    found = []
    folders = dict.fromkeys([checkpoint.save_folder or root, root]) if checkpoint.training else {}
    for folder in folders if checkpoint.training and checkpoint.training.zero_stage == 3 else ():
        with contextlib.suppress(CkptError):
            listing = folder.listing()
            for name in [name for name in ENTRY_POINTS if name in listing][:1]:
                if hollow := diagnose_hollow(read_file(folder / name, None)):
                    found.append(hollow)
    return found


def _where_the_bytes_are(checkpoint: Checkpoint) -> dict[str, int]:
    nbytes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        if tensor.tied_to:
            continue
        stored = tensor.data.source if isinstance(tensor.data, Cast) else tensor.data
        nbytes["masters" if tensor.role is Role.TRAINABLE else "weights"] += stored.nbytes
        nbytes["moments"] += sum(state.nbytes for state in tensor.states.values())
        nbytes["copies"] += tensor.copy.nbytes if tensor.copy else 0
    order = ("masters", "moments", "copies", "weights")
    return {key: nbytes[key] for key in order} | {
        "other": max(0, sum(f.nbytes for f in checkpoint.files) - nbytes.total())
    }
