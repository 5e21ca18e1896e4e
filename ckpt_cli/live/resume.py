"""Resumes a live DeepSpeed engine from the best checkpoint in a folder, at the best level that fits it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.deepspeed.read.records import DEEPSPEED_KEYS
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.runs.choose import Chooser, ResumeChoice, reason_against
from ckpt_cli.core.runs.doubts import doubts_about
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.scan import resume_points
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.runs.tag_flag import named
from ckpt_cli.core.stream.engine import StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.table.run import RunState
from ckpt_cli.live.agreement import each_for_itself, on_every_rank, on_first_rank, rank_and_size
from ckpt_cli.live.engine_weights import load_weights, match_engine
from ckpt_cli.live.fit import optimizer_misfit, partition_misfit, scheduler_misfit
from ckpt_cli.live.gating import Kinds, gate_of, logger
from ckpt_cli.live.loading import read_client_state
from ckpt_cli.live.masters import refresh_masters
from ckpt_cli.live.save import local_path
from ckpt_cli.live.trust import require_harmless
from ckpt_cli.live.usage import require_flags, require_having
from ckpt_cli.live.values import read_extra_state, resume_findings


@dataclass(frozen=True)
class Resumed:
    """False if there was no checkpoint yet, and the run starts fresh."""

    level: str | None = None
    path: str | None = None
    tag: str | None = None
    global_steps: int | None = None
    """The checkpoint's step. The run goes on from it only at `no-optimizer` and above."""
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why each higher level was not reached."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Why each better checkpoint was passed over."""
    client_state: Mapping[Any, Any] = field(default_factory=dict, repr=False)

    def __bool__(self) -> bool:
        return self.level is not None


@dataclass(frozen=True)
class Terms:
    """What the caller will put up with."""

    at_least: Level
    gate: Gate
    trusted: bool

    @classmethod
    def of(cls, at_least: str, accept: Kinds, trusted: bool) -> Terms:
        require_flags(trusted=trusted)
        gate = gate_of(accept)
        if "non-finite" in gate.accepted:
            hint = "`ckpt_cli.save` and `ckpt_cli.load_into` can accept it, for a look at such weights."
            raise CkptError("usage", "non-finite cannot be accepted, as no run resumes from NaN or Inf", hint=hint)
        return cls(Level.named(at_least), gate, bool(trusted))


@dataclass(frozen=True)
class Plan:
    """What rank 0 decided."""

    result: Resumed
    level: Level
    source: Source
    without_masters: bool
    is_by_name: bool
    """Whether our own reader loads it. DeepSpeed's is used only where all of its assumptions hold."""
    is_strict: bool
    trusted: bool


class Ladder:
    """Starts at `full`, and remembers what closed each level."""

    def __init__(self) -> None:
        self.level = Level.FULL
        self.reasons: dict[str, str] = {}

    def step_down(self, to: Level, reason: str | None) -> None:
        if reason:
            self.reasons |= {each.value: reason for each in list(Level)[self.level.depth : to.depth]}
            self.level = self.level.at_most(to)

    def require(self, at_least: Level, path: object) -> None:
        if not self.level.reaches(at_least):
            message = f"can resume only at level `{self.level}`, not `{at_least}`: {self.reasons[at_least.value]}"
            raise CkptError("below-level", message, path, f'Nothing was loaded. at_least="{self.level}" accepts that.')


def resume(
    engine: Any,
    folder: str | os.PathLike[str],
    tag: str | None = None,
    at_least: str = "full",
    *,
    trusted: bool = False,
    accept: Kinds = (),
) -> Resumed:
    """Call it on every rank, on an engine that has not trained yet. All ranks return the same, or all raise."""
    require_having("engine", engine, "load_checkpoint")
    terms, run = Terms.of(at_least, accept, trusted), Location(str(local_path(folder)))

    def decide() -> Plan | None:
        choice = choose_in(run, None if tag in (None, "") else str(tag))
        return None if choice is None else plan_for(engine, choice, terms)

    plan = on_first_rank(decide)
    return Resumed() if plan is None else load_planned(engine, plan)


def choose_in(run: Location, tag: str | None = None) -> ResumeChoice | None:
    """None if nothing has been saved yet."""
    saves = resume_points(run)
    if not saves and tag is not None:
        raise CkptError("no-such-tag", f"has no tag '{tag}', nor any other", run, "Leave out `tag` to start fresh.")
    if not saves:
        return None
    if tag is not None:
        saves = named(saves, tag, run)
    return with_doubts(Chooser(run, saves, StreamOptions()).choose(), saves)


def with_doubts(choice: ResumeChoice, saves: Sequence[Save]) -> ResumeChoice:
    """Its warnings become what `ckpt restore` would put before the gate."""
    return replace(choice, health=replace(choice.health, warnings=doubts_about(choice, saves)))


def report_of(choice: ResumeChoice, ladder: Ladder, gate: Gate, findings: Sequence[Problem]) -> Resumed:
    """Passes the gate, with the `findings` of fitting the choice to the model."""
    remarks = gate.check([*choice.health.warnings, *findings])
    skipped = {each.path: each.reason for each in choice.skipped}
    for path, reason in skipped.items():
        logger.warning("Passed over %s: %s", path, reason)
    for note in remarks.notes:
        logger.info("%s", note)
    for problem in remarks.warnings:
        logger.warning("%s", problem)
    path = str(choice.save.path)
    if ladder.reasons:
        causes = "; ".join(dict.fromkeys(ladder.reasons.values()))
        logger.warning("Resuming from %s at level `%s` (%s): %s", path, ladder.level, ladder.level.meaning, causes)
    return Resumed(ladder.level.value, path, choice.save.tag, choice.save.step, ladder.reasons, skipped)


def plan_for(engine: Any, choice: ResumeChoice, terms: Terms, other_scheduler: str | None = None) -> Plan:
    """`other_scheduler` says why a scheduler that the engine does not own cannot be restored."""
    health, checkpoint, source = choice.health, choice.health.checkpoint, choice.save.source
    assert checkpoint is not None
    assert source is not None
    run, ladder = checkpoint.run, Ladder()
    ladder.step_down(choice.level, reason_against(health))
    ladder.step_down(Level.NO_SCHEDULER, other_scheduler)
    is_split = engine.mp_world_size > 1 or engine.has_moe_layers or hasattr(engine.module, "ckpt_layer_path")
    misplaced = None
    if not run.is_deepspeed:
        if source.is_tag:  # the tag is lost, and these are the weights that were exported beside it
            source = replace(source, layout=registry.FILES, location=checkpoint.location)
        ladder.step_down(Level.WEIGHTS, "it holds weights, and is not a DeepSpeed tag")
    elif engine.optimizer is None or engine.basic_optimizer is None:
        ladder.step_down(Level.WEIGHTS, "this engine has no optimizer")
    elif ladder.level.reaches(Level.NO_OPTIMIZER):
        misplaced = partition_misfit(engine, checkpoint, run)
        states = {name for tensor in checkpoint.tensors.values() for name in tensor.states}
        ladder.step_down(Level.NO_SCHEDULER, scheduler_misfit(engine.lr_scheduler, run.scheduler))
        ladder.step_down(Level.NO_OPTIMIZER, misplaced or optimizer_misfit(engine.basic_optimizer, run.groups, states))
    is_strict = not run.excludes_frozen
    report = None
    if is_split:  # each rank holds a part of the model under names of its own, which only DeepSpeed can fill
        _require_same_split(engine, checkpoint, run, misplaced)
    else:
        report = _match_keys(engine, checkpoint, ladder)
        is_strict = report.loads_strictly
    ladder.require(terms.at_least, choice.save.path)
    is_by_name = not is_split and not ladder.level.reaches(Level.NO_SCHEDULER)
    findings = [] if report is None else resume_findings(report)
    if not terms.trusted and report is not None and is_by_name:
        findings += read_extra_state(report, trusted=False)[1]
    elif not terms.trusted:
        require_harmless(source.save_folder / source.name)
    result = report_of(choice, ladder, terms.gate, findings)
    return Plan(result, ladder.level, source, health.without_masters, is_by_name, is_strict, terms.trusted)


def _require_same_split(engine: Any, checkpoint: Checkpoint, run: RunState, misplaced: str | None) -> None:
    saved = run.tensor_parallel * run.pipeline_parallel if run.is_deepspeed else None
    if checkpoint.layout != "universal" and saved != engine.mp_world_size:
        misplaced = f"it was saved on {saved or 1} model-parallel ranks, and this run has {engine.mp_world_size}"
    if misplaced:
        hint = "Resume with the same layout, or convert the tag with DeepSpeed's ds_to_universal."
        raise UnsupportedError("other-layout", f"cannot fill a split model: {misplaced}", checkpoint.location, hint)


def _match_keys(engine: Any, checkpoint: Checkpoint, ladder: Ladder) -> Match:
    state = engine.module.state_dict(keep_vars=True)
    if ladder.level.reaches(Level.NO_SCHEDULER):
        # DeepSpeed's own loader will do the work, and it also reads the empty and the sparse tensors.
        unread = {name for name in checkpoint.absent if _is_empty_or_sparse(state.get(name))}
        state = {name: value for name, value in state.items() if name not in unread}
        entries = {name: entry for name, entry in checkpoint.entries.items() if name not in unread}
        checkpoint = replace(checkpoint, entries=entries)
    report = match_engine(engine, checkpoint, state)
    if not report.loaded:
        raise CkptError("nothing-matched", str(report), checkpoint.location)
    # A save with exclude_frozen_parameters leaves the frozen weights to the script. At stage 1 nothing records it.
    parameters = engine.module.named_parameters(remove_duplicate=False)
    frozen = {name for name, parameter in parameters if not parameter.requires_grad}
    may_lack_frozen = checkpoint.run.is_deepspeed and checkpoint.run.excludes_frozen is not False
    lacks_only_frozen = may_lack_frozen and frozen == set(report.missing_keys)
    if not report.loads and not (lacks_only_frozen and not report.unexpected and not report.shape_mismatch):
        ladder.step_down(Level.PARTIAL, str(report))
    if report.applied_renames or report.is_mapped or any(new != old for new, old in report.sources.items()):
        ladder.step_down(Level.NO_OPTIMIZER, "its keys have other names, under which DeepSpeed would not find them")
    return report


def _is_empty_or_sparse(tensor: Any) -> bool:
    is_whole = hasattr(tensor, "layout") and not hasattr(tensor, "ds_id")
    return is_whole and (str(tensor.layout) != "torch.strided" or not tensor.numel())


def load_planned(engine: Any, plan: Plan) -> Resumed:
    def require_in_sight() -> None:
        if plan.source.location.describe() is None:
            message = f"cannot be seen from rank {rank_and_size()[0]}"
            raise CkptError("not-found", message, plan.source.location, "All ranks need the same shared folder.")

    on_every_rank(require_in_sight)
    client_state = _load_by_name(engine, plan) if plan.is_by_name else _load_with_deepspeed(engine, plan)
    return replace(plan.result, client_state=client_state)


def _load_with_deepspeed(engine: Any, plan: Plan) -> dict[Any, Any]:
    groups = engine.optimizer.param_groups if plan.level.reaches(Level.NO_SCHEDULER) else []
    fresh = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    arguments = {**plan.level.load_arguments, "load_module_strict": plan.is_strict}

    def load() -> dict[Any, Any]:
        path, saved = engine.load_checkpoint(plan.source.save_folder.path, plan.source.name, **arguments)
        if path is None:
            raise CkptError("load-failed", "DeepSpeed could not load it", plan.source.location)
        return {key: value for key, value in saved.items() if key not in DEEPSPEED_KEYS}

    client_state = each_for_itself(load)
    if plan.level is Level.NO_SCHEDULER:
        keep_schedule(engine.optimizer.param_groups, fresh)
    elif not plan.level.reaches(Level.NO_SCHEDULER) and not engine.zero_optimization_partition_weights():
        refresh_masters(engine)  # some releases leave them stale, and the first step would undo the load
    return client_state


def keep_schedule(groups: list[dict[str, Any]], fresh: list[dict[str, Any]]) -> None:
    """Saved groups replace the live ones whole, and with them what the new scheduler had put there."""
    for group, own in zip(groups, fresh, strict=True):
        group.update({key: value for key, value in own.items() if key not in group or key in ("lr", "initial_lr")})


def _load_by_name(engine: Any, plan: Plan) -> dict[Any, Any]:
    checkpoint = each_for_itself(lambda: open_source(plan.source, ReadOptions(without_masters=plan.without_masters)))
    client_state = (
        each_for_itself(lambda: read_client_state(checkpoint, plan.trusted)) if checkpoint.run.is_deepspeed else {}
    )
    load_weights(engine, checkpoint, plan.trusted)
    if plan.level is Level.NO_OPTIMIZER and checkpoint.run.is_deepspeed:
        engine.global_steps = checkpoint.run.step or 0
        engine.global_samples = checkpoint.run.samples or engine.global_steps * engine.train_batch_size()
        engine.skipped_steps = checkpoint.run.skipped_steps or 0
    return client_state
