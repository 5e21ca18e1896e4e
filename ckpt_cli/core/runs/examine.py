"""One candidate's health, and the level that it can still resume at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError, some_of
from ckpt_cli.core.health.finite import not_finite
from ckpt_cli.core.health.spot_check import mixed_saves, spot_check
from ckpt_cli.core.health.verify import verify
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.files import ENTRY_POINTS
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.nested import EVERY_MODEL
from ckpt_cli.core.layouts.options import FOR_RESUME, ReadOptions
from ckpt_cli.core.runs import state_files
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.stream.engine import StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint

MODEL_FILE_ONLY = ReadOptions(merge_tensor_parallel=False, without_masters=True)
_NOT_A_CHECKPOINT = ("no-weights", "optimizer-file", "torchscript")


@dataclass(frozen=True)
class Finding:
    candidate: Candidate
    level: Level | None = None
    """None if nothing can be had from it."""
    checkpoint: Checkpoint | None = None
    problems: Sequence[Problem] = ()
    """Its damage; or, if `is_unread`, why it could not be checked."""
    limits: Sequence[Problem] = ()
    """What keeps it below `full` and is not damage, such as an optimizer that was never saved."""
    warnings: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    is_unread: bool = False
    """It may be healthy."""
    without_masters: bool = False
    """Only its model file is sound."""
    loads_in_deepspeed: bool = True
    """False if only our own reader can still put its weights together."""
    unchecked: Sequence[str] = ()
    """Files whose data has no checksum."""

    @property
    def is_intact(self) -> bool:
        return self.level is not None and not self.problems

    @property
    def is_slimmed(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.is_slimmed

    @property
    def is_damaged(self) -> bool:
        return bool(self.problems) and not self.is_unread

    def lowered(self, ceiling: Level, problems: Sequence[Problem] = (), limits: Sequence[Problem] = ()) -> Finding:
        level = self.level and self.level.at_most(ceiling)
        return replace(self, level=level, problems=[*self.problems, *problems], limits=[*self.limits, *limits])


def examine(candidate: Candidate, stream: StreamOptions | None) -> Finding:
    """With `stream`, every byte is read. Without, only the structure is, and the level is an upper bound."""
    troubles = [candidate.trouble] if candidate.trouble else []
    if candidate.source is None:
        return Finding(candidate, problems=troubles, is_unread=candidate.is_unread)
    try:
        finding = _weights(candidate, candidate.source, stream)
        finding = replace(finding, problems=[*troubles, *finding.problems])
        return finding if finding.checkpoint is None else _with_the_rest(finding, finding.checkpoint, stream)
    except CkptError as error:
        if error.kind in _NOT_A_CHECKPOINT and not candidate.is_wrapped:
            return Finding(candidate, limits=error.problems)
        return Finding(candidate, problems=error.problems, is_unread=True)


def _weights(candidate: Candidate, source: Source, stream: StreamOptions | None) -> Finding:
    """The best of: all of it, its masters, its model file, and the weights that were exported beside it."""
    finding = _read(candidate, source, FOR_RESUME, stream)
    if finding.checkpoint is not None or not source.is_tag:
        return finding
    is_partly_here = not candidate.also and any(each.kind.startswith("missing-") for each in finding.problems)
    if is_partly_here and (reason := source.layout.why_unchecked(source)):
        raise UnsupportedError.of([reason])
    fallbacks = [(source, MODEL_FILE_ONLY)]
    if exported := next((name for name in ENTRY_POINTS if name in candidate.names), None):
        fallbacks.append((Source(registry.FILES, candidate.path / exported, exported, candidate.path), FOR_RESUME))
    for other, options in fallbacks:
        try:
            lesser = _read(candidate, other, options, stream)
        except CkptError as error:
            if error.kind != "usage":  # at stage 3, the model files hold no weights
                raise
            continue
        if lesser.checkpoint is not None and not lesser.problems:
            return replace(
                lesser, level=Level.WEIGHTS, problems=finding.problems, without_masters=options.without_masters
            )
    return finding


def _read(candidate: Candidate, source: Source, options: ReadOptions, stream: StreamOptions | None) -> Finding:
    try:
        checkpoint = _open(source, replace(options, also=candidate.also if source.is_tag else ()))
        differing = spot_check(checkpoint) if stream is None else []
    except DamagedError as error:
        return Finding(candidate, problems=error.problems)
    finding = Finding(candidate, Level.FULL, checkpoint, warnings=checkpoint.warnings)
    if checkpoint.is_slimmed:
        limit = Problem("slimmed", "was slimmed to its weights", str(candidate.path))
        finding = replace(finding.lowered(Level.WEIGHTS, limits=[limit]), loads_in_deepspeed=False)
    if checkpoint.problems:
        run = checkpoint.run
        level = Level.NO_OPTIMIZER if run.has_lost_only_optimizer else Level.WEIGHTS
        loads = run.is_torch and not run.has_lost_weight_files
        finding = replace(finding.lowered(level, checkpoint.problems), loads_in_deepspeed=loads)
    if hollow := [
        name for name, entry in checkpoint.absent.items() if entry.is_hollow and not checkpoint.run.is_deepspeed
    ]:
        message = f"holds empty placeholders in place of weights, as ZeRO-3 leaves them: {some_of(hollow)}"
        return Finding(candidate, problems=[Problem("hollow", message, str(source.location))])
    if stream is not None:
        checked = verify(checkpoint, stream)
        damage = [each for each in checked.problems if each.kind != "masters-differ-from-copy"]
        finding = replace(finding, unchecked=checked.not_checkable)
        if damage:
            # Without its files, a table is checked only where its weights lie.
            checked = verify(replace(checkpoint, files=()), stream)
            if any(each.kind != "masters-differ-from-copy" for each in checked.problems):
                return Finding(candidate, problems=damage)
            # Without ZeRO, `load_optimizer_states=False` leaves stale masters; `load_module_only` does not.
            is_zero = checkpoint.run.zero_stage > 0
            finding = finding.lowered(Level.NO_OPTIMIZER if is_zero else Level.WEIGHTS, damage)
        if checked.non_finite:
            return Finding(candidate, problems=[*damage, not_finite(checked.non_finite, source.location)])
        differing = list(checked.problems)
    mixed, doubts = mixed_saves(checkpoint, differing) if not options.without_masters else ([], [])
    if mixed:
        return Finding(candidate, problems=mixed)
    return replace(finding, warnings=[*finding.warnings, *doubts])


def _open(source: Source, options: ReadOptions) -> Checkpoint:
    try:
        return open_source(source, options)
    except CkptError as error:
        if error.kind == "not-a-checkpoint":  # its name says that it was meant to be one
            raise DamagedError("corrupt", error.message, error.path) from None
        if error.kind != "ambiguous-key" or source.layout is not registry.FILES:
            raise
        # Several models, such as a generator and a critic, resume together.
        return open_source(source, replace(options, key=EVERY_MODEL))


def _with_the_rest(finding: Finding, checkpoint: Checkpoint, stream: StreamOptions | None) -> Finding:
    """Lowers the level for whatever a resume needs besides the weights, and lacks."""
    candidate, run = finding.candidate, checkpoint.run
    for loss in () if checkpoint.is_slimmed else state_files.state_file_losses(candidate, checkpoint, stream):
        finding = finding.lowered(loss.ceiling, [loss.problem])
    for source in candidate.other_models:
        other = _read(candidate, source, FOR_RESUME, stream)
        finding = finding.lowered(other.level or Level.PARTIAL, other.problems)
    if finding.level is not Level.FULL:
        return finding
    if not state_files.has_optimizer(candidate, checkpoint):
        limit = Problem("no-optimizer-state", "was saved without an optimizer's state", str(candidate.path))
        return finding.lowered(Level.WEIGHTS, limits=[limit])
    is_configured = isinstance(run.config, dict) and run.config.get("scheduler")
    has_scheduler = state_files.has_scheduler_file(candidate) or run.scheduler is not None
    if (is_configured or state_files.is_trainers(candidate)) and not has_scheduler:
        limit = Problem("no-scheduler-state", "holds no state of the run's scheduler", str(candidate.path))
        return finding.lowered(Level.NO_SCHEDULER, limits=[limit])
    return replace(finding, warnings=[*finding.warnings, *state_files.missing_random_states(candidate)])
