"""Plans what to keep, slim or delete, and with `--apply` does it, oldest first."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.retry import io_error
from ckpt_cli.core.operations.prune.apply import carry_out
from ckpt_cli.core.operations.prune.keeping import Kept, Policy, keep
from ckpt_cli.core.operations.prune.slimming import Change, deletion, slimming
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.records import json_fields
from ckpt_cli.core.runs.apply import run_transaction
from ckpt_cli.core.runs.in_progress import Watch, is_fresh
from ckpt_cli.core.runs.series import Save, saves_of
from ckpt_cli.core.runs.status import files_of
from ckpt_cli.core.stream.engine import StreamOptions

_STOPPING = ("disk-full", "still-growing")
"""These would be the same for every later checkpoint."""


@dataclass(frozen=True)
class PruneOptions:
    policy: Policy
    dtype: DType = FLOAT32
    delete: bool = False
    apply: bool = False
    stream: StreamOptions = field(default_factory=StreamOptions)


@dataclass(frozen=True)
class Pruned:
    name: str
    path: str
    step: int | None
    bytes: int
    """Before pruning."""
    action: str
    """keep, slim, delete, or leave: it should have been slimmed or deleted, and is as it was."""
    reasons: Sequence[str] = ()
    freed_bytes: int = 0
    problems: Sequence[Problem] = ()


@json_fields("run", "applied", "checkpoints", "freed_bytes", "needed_bytes", "notes", "warnings")
@dataclass(frozen=True)
class Pruning:
    run: str
    applied: bool
    checkpoints: Sequence[Pruned]
    needed_bytes: int
    """The free space that the largest step needs."""
    notes: Sequence[str] = ()
    warnings: Sequence[Problem] = ()

    @property
    def freed_bytes(self) -> int:
        return sum(each.freed_bytes for each in self.checkpoints)

    @property
    def is_whole(self) -> bool:
        return not any(each.problems for each in self.checkpoints)


def prune(run: Location, options: PruneOptions) -> Pruning:
    if options.delete and options.dtype is not FLOAT32:
        raise CkptError("usage", "--dtype is for slimming, and --delete leaves nothing", hint="Choose one of them.")
    if run.is_remote:
        message = "pruning needs locks, and renames that happen in one step, which a URL does not have"
        raise UnsupportedError("remote-apply", message, run)
    saves = saves_of(run)
    with ExitStack() as stack:
        transaction = None
        if options.apply:
            transaction = stack.enter_context(run_transaction(saves[-1].candidate.path.parent))
            saves = saves_of(run)  # another prune may have ended since
        return _prune(run, saves, options, transaction)


def _prune(run: Location, saves: Sequence[Save], options: PruneOptions, transaction: Transaction | None) -> Pruning:
    files = {save: files_of(save.candidate) for save in saves}
    fresh = [save.candidate.own_path for save in saves if is_fresh(files[save])]
    watch = Watch(fresh)
    kept = keep(run, saves, options.policy, options.stream)
    growing = watch.changed(fresh) if fresh and len(kept.reasons) < len(saves) else []
    found, needed = [], 0
    for save in saves:
        top = save.candidate.own_path
        reasons = [*kept.reasons.get(save, ()), *["being written"] * (top in growing)]
        row = Pruned(save.name, str(top), save.step, sum(each.nbytes for each in files[save].values()), "keep", reasons)
        try:
            change = (
                Change() if reasons else deletion(save.candidate) if options.delete else slimming(save, options.dtype)
            )
            freed = change.freed_nbytes
            # What a killed prune began is finished, whatever that frees.
            if freed > 0 or (change.removals and (options.delete or change.survivors)):
                if transaction is not None:
                    carry_out(change, top, transaction, options.stream, partial(_require_one_left, kept))
                needed = max(needed, change.needed_nbytes)
                row = replace(row, action="delete" if options.delete else "slim", freed_bytes=max(freed, 0))
            elif not reasons:
                row = replace(row, reasons=["slimmed already" if change.survivors else "there is nothing to free"])
        except (CkptError, OSError) as raised:
            error = raised if isinstance(raised, CkptError) else io_error(raised, "prune", top)
            if error.kind in _STOPPING:
                raise error from None
            row = replace(row, action="leave", reasons=[error.kind], problems=error.problems)
            if transaction is not None:
                transaction.clear()
        found.append(row)
    warnings = [each.problems[0] for each in kept.damaged]
    warnings += [replace(each.problems[0], hint=f"{each.name} was left as it is.") for each in found if each.problems]
    return Pruning(str(run), options.apply, found, needed, warnings=warnings)


def _require_one_left(kept: Kept) -> None:
    """A running job may rotate away, or save over, the checkpoints that made it safe to prune the others."""
    for finding in kept.verified:
        try:
            for file in finding.checkpoint.files if finding.checkpoint else ():
                file.ensure_unchanged()
        except CkptError:
            continue
        return
    message = "and every other checkpoint that was verified has changed since, so pruning stopped"
    raise CkptError("still-growing", message, kept.verified[0].candidate.path, "Run this again.")
