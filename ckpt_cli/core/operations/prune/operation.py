"""Plans what to keep, slim or delete, and with `--apply` does it, oldest first."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.retry import io_error
from ckpt_cli.core.operations.prune.apply import carry_out
from ckpt_cli.core.operations.prune.change import Change
from ckpt_cli.core.operations.prune.deleting import begun_deletion, deletion, last_copies
from ckpt_cli.core.operations.prune.keeping import Keeping, Policy, keep
from ckpt_cli.core.operations.prune.lineage import Lineage
from ckpt_cli.core.operations.prune.slimming import slimming
from ckpt_cli.core.options.runs import PruneOptions
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.records import json_fields
from ckpt_cli.core.runs.apply import run_transaction
from ckpt_cli.core.runs.health import Health
from ckpt_cli.core.runs.in_progress import Watch, is_fresh
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.series import saves_of

_STOPPING = ("disk-full", "still-growing")
"""These would be the same for every later checkpoint."""
_OWN_ADVICE = ("would-lose", "permission", "no-masters", "exists")
"""The hints of other kinds name flags of other commands."""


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
    removed: Sequence[str] = ()
    """Every file that goes, or would."""
    written: Sequence[str] = ()
    """Every file that is new, or takes the place of one of its name."""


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
    if options.delete and options.dtype is not None:
        raise CkptError("usage", "--dtype is for slimming, and --delete leaves nothing", hint="Choose one of them.")
    if run.is_remote:
        message = "pruning needs locks, and renames that happen in one step, which a URL does not have"
        raise UnsupportedError("remote-apply", message, run)
    saves = saves_of(run)
    with ExitStack() as stack:
        transaction = None
        if options.apply:
            transaction = stack.enter_context(run_transaction(saves[-1].path.parent))
            saves = saves_of(run)  # another prune may have ended since
        return _prune(run, saves, options, transaction)


def _prune(run: Location, saves: Sequence[Save], options: PruneOptions, transaction: Transaction | None) -> Pruning:
    files = {save: save.files() for save in saves}
    fresh = [save.own_path for save in saves if is_fresh(files[save])]
    watch = Watch(fresh)
    assert options.keep_last is not None
    kept = keep(run, saves, Policy(options.keep_last, options.keep_every, options.keep), options.stream)
    lineage = Lineage(kept.verified, kept.spans, kept.points)
    growing = watch.changed(fresh) if fresh and len(kept.reasons) < len(saves) else []
    found, needed = [], 0
    for save in saves:
        top = save.own_path
        reasons = list(kept.reasons.get(save, ()))
        if top in growing:
            reasons.append("being written")
        row = Pruned(save.name, str(top), save.step, sum(each.nbytes for each in files[save].values()), "keep", reasons)
        try:
            plan = None if reasons else _plan(save, options, kept, lineage)
            if isinstance(plan, str):
                row = replace(row, reasons=[plan])
            elif plan is not None:
                change, successors = plan
                done = _row_of(change, row, "delete" if options.delete else "slim")
                if transaction is not None:
                    carry_out(change, top, transaction, options.stream, partial(_require_one_left, successors))
                row, needed = done, max(needed, change.needed_nbytes)
        except (CkptError, OSError) as raised:
            error = raised if isinstance(raised, CkptError) else io_error(raised, "prune", top)
            if error.kind in _STOPPING:
                raise error from None
            row = replace(row, action="leave", reasons=[error.kind], problems=error.problems)
            if transaction is not None:
                transaction.clear()
        found.append(row)
    warnings = [each.problems[0] for each in kept.damaged]
    warnings += [_why_left(each) for each in found if each.problems]
    return Pruning(str(run), options.apply, found, needed, warnings=warnings)


def _plan(save: Save, options: PruneOptions, kept: Keeping, lineage: Lineage) -> tuple[Change, Sequence[Health]] | str:
    """The change, and the checkpoints that make it safe; or why there is none."""
    verified = list(kept.verified.values())
    if not options.delete:
        change = slimming(save, options.dtype or FLOAT32)
        if change.freed_nbytes > 0 or (change.is_begun and change.removals):
            return change, verified
        return "slimmed already" if change.is_begun else "there is nothing to free"
    if begun := begun_deletion(save):
        return begun, verified
    later = lineage.successor_of(save)
    if isinstance(later, str):
        return later
    newer = [each for each, point in kept.points.items() if (point or ()) > (kept.points[save] or ())]
    if last := last_copies(save, later.save, newer):
        return f"it has the last copy of {some_of(last)}, which {later.save.name} lacks"
    return deletion(save, later), [later]


def _row_of(change: Change, row: Pruned, action: str) -> Pruned:
    removed, written = sorted(map(str, change.removals)), sorted(map(str, change.written))
    return replace(row, action=action, freed_bytes=max(change.freed_nbytes, 0), removed=removed, written=written)


def _why_left(row: Pruned) -> Problem:
    problem = row.problems[0]
    advice = f" {problem.hint}" if problem.hint and problem.kind in _OWN_ADVICE else ""
    return replace(problem, hint=f"{row.name} was left as it is.{advice}")


def _require_one_left(successors: Sequence[Health]) -> None:
    """A running job may rotate away, or save over, the checkpoints that made it safe to prune the others."""
    for health in successors:
        try:
            for file in health.checkpoint.files if health.checkpoint else ():
                file.ensure_unchanged()
        except CkptError:
            continue
        return
    message = "has changed since it was verified, and no other can stand in for it, so pruning stopped"
    raise CkptError("still-growing", message, successors[0].save.path, "Run this again.")
