"""`ckpt restore`: choose a checkpoint, then report on it, repair the run around it, or copy it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.reading import keeping_last_read
from ckpt_cli.core.operations.diff.settings import read_arguments
from ckpt_cli.core.operations.restore_arguments import ArgumentCheck, check_arguments
from ckpt_cli.core.operations.restore_loading import fitted_to, load_arguments, resuming_call
from ckpt_cli.core.options.runs import RestoreOptions
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.runs.apply import apply_repairs
from ckpt_cli.core.runs.choose import Chooser, ResumeChoice, Skipped, reason_against
from ckpt_cli.core.runs.copy import Copied, CopyOptions, can_check_while_copying, convert_command, copy_checkpoint
from ckpt_cli.core.runs.doubts import doubts_about, for_a_resume
from ckpt_cli.core.runs.in_progress import Watch
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.repairs import Repairs, plan_repairs, refuse_to_move_chosen
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.scan import no_checkpoint, resume_points
from ckpt_cli.core.runs.tag_flag import named
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.table.run import RunState
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.actions import Action, Verb


@json_fields(
    *("path", "source", "tag", "global_steps", "level", "world_size", "zero_stage", "load_checkpoint", "skipped"),
    *("actions", "args", "unchecked", "notes", "warnings"),
)
@dataclass(frozen=True)
class Restoration:
    choice: ResumeChoice = field(repr=False)
    location: Location
    """What to resume from now: the chosen checkpoint, where --apply moved it, or its copy."""
    actions: Sequence[Action]
    args: ArgumentCheck | None = None
    world_size: int | None = None
    zero_stage: int | None = None
    unchecked: Sequence[str] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[Problem] = ()

    global_steps = Alias[int | None]("choice.save.step")
    level = Alias[Level]("choice.level")
    skipped = Alias[Sequence[Skipped]]("choice.skipped")

    @property
    def path(self) -> str:
        return str(self.location)

    @property
    def source(self) -> str:
        return str(self.choice.save.path)

    @property
    def arguments_fit(self) -> bool:
        return self.args is None or self.args.same_keys

    @property
    def load_checkpoint(self) -> dict[str, Any] | None:
        """The keyword arguments for DeepSpeed's `load_checkpoint`."""
        return load_arguments(self.choice.health, self.level, self.location)

    @property
    def call(self) -> list[str]:
        """The lines of Python that resume from it, if there are any to give."""
        is_pointed_at = all(each.done or each.verb is not Verb.REPOINT for each in self.actions)
        return resuming_call(self.choice.health, self.level, self.location, is_pointed_at)

    @property
    def tag(self) -> str | None:
        arguments = self.load_checkpoint
        return arguments["tag"] if arguments else self.choice.save.tag


@keeping_last_read()
def restore(run: Location, options: RestoreOptions, model: Checkpoint | None = None) -> Restoration:
    """`model` is the table of `options.model`, which may have needed torch to be built."""
    copy = CopyOptions.of(options.to, options.resize, options.fix_progress, options.accumulate_grad_batches)
    write, gate = options.writing(options.stream), options.gate
    _refuse_bad_combinations(run, options)
    new_arguments = options.args and read_arguments(options.args)
    everything = resume_points(run)
    watch = watch_over(everything) if options.apply else None
    if not everything:
        raise CkptError.of([no_checkpoint(run)])
    saves = everything if options.tag is None else named(everything, options.tag, run)
    if options.also and not any(each.tag for each in saves):
        raise CkptError("usage", "--also is for DeepSpeed tags, and this run has none", run, "Leave out that flag.")
    saves = [replace(each, also=tuple(options.also)) for each in saves]
    adjust = partial(fitted_to, model) if model else lambda health: health
    chooser = Chooser(run, saves, write.stream, copy is None, adjust)
    while True:
        choice = chooser.choose()
        if not (choice.health.trainer_can_load or choice.health.is_slimmed or choice.level is Level.PARTIAL):
            raise _only_convertible(choice)
        if options.apply and choice.health.is_slimmed:
            raise _only_convertible(choice)
        _require_level(choice, options.at_least)
        repairs = plan_repairs(choice, everything)
        is_repairable = copy is None and not choice.health.is_slimmed
        result = _described(choice, repairs.actions if is_repairable else ())
        doubts = doubts_about(choice, saves, run if options.tag is None else None)
        if watch is not None and doubts:  # a save that is being written may be unreadable only for now
            watch.require_still(each.save.path for each in choice.skipped)
        result = _passed(result, doubts, gate)
        if options.args is not None:
            checked = check_arguments(choice.health, run, new_arguments, options.ignore_arg)
            result = replace(result, args=checked)
        if copy is None or not result.arguments_fit:
            if not chooser.has_read(choice.save):  # nothing will be written, so nothing else checks it
                chooser.verify_data(choice.save)
                continue
            if watch is None or not result.arguments_fit:
                return result
            carry_out(choice, repairs, watch, write)
            return replace(result, location=repairs.path, actions=[replace(each, done=True) for each in result.actions])
        is_verified = chooser.has_read(choice.save)
        if is_verified or can_check_while_copying(choice.health, copy):
            try:
                return _with_copy(result, copy_checkpoint(choice, copy, write, is_verified, gate))
            except DamagedError:
                if is_verified:
                    raise
        chooser.verify_data(choice.save)


def require_path_to_suffice(result: Restoration) -> None:
    """A trainer that is given a folder loads the tag that its `latest` names, unless it names the tag itself."""
    chosen, checkpoint = result.choice.save, result.choice.health.checkpoint
    assert checkpoint is not None
    if (trainer := registry.named(checkpoint.framework)) and trainer.loads_tag_by_name:
        return
    for each in result.actions:
        if each.verb is Verb.REPOINT and not each.done and each.path.parent == chosen.path:
            message = f"does not name {chosen.tag}, so a resume from {chosen.path} would not load that tag"
            hint = f"Add {hints.arguments('--apply')} to point it there, or write a copy with --to DIR."
            raise CkptError("bad-latest", message, each.path, hint)


def watch_over(saves: Sequence[Save]) -> Watch:
    names = (*registry.POINTER_FILES, *registry.OTHER_POINTER_FILES)
    pointers = [each.path.parent / name for each in saves for name in names]
    return Watch([*(each.path for each in saves), *pointers])


def carry_out(choice: ResumeChoice, repairs: Repairs, watch: Watch, write: WriteOptions) -> None:
    """Apply `repairs`, unless something that they touch, or pass over, is still being written."""
    chosen = choice.save
    passed = [each.save.path for each in choice.skipped]
    moved = [action.path for action in repairs.actions if action.verb is Verb.SET_ASIDE]
    pointers = [chosen.path.parent / name for name in registry.POINTER_FILES]

    def before_first() -> None:
        watch.require_still([*passed, *moved, chosen.path, *pointers])
        refuse_to_move_chosen(chosen, repairs.actions)

    apply_repairs(repairs.actions, chosen.path.parent, write.stream, before_first)


def _refuse_bad_combinations(run: Location, options: RestoreOptions) -> None:
    if options.apply and options.to is not None:
        raise CkptError("usage", "--apply changes the run, and --to leaves it alone", hint="Choose one of them.")
    if options.ignore_arg and options.args is None:
        raise CkptError("usage", "--ignore-arg is for --args", hint="Add that flag, or leave this one out.")
    if options.to is None and (options.force or options.no_fsync):
        raise CkptError("usage", "--force and --no-fsync are for --to", hint="Add that flag, or leave these out.")
    if options.apply and options.also:
        hint = "Gather them with --to DIR instead."
        raise CkptError("usage", "--apply cannot repair several nodes' folders as one", hint=hint)
    if options.apply and run.is_remote:
        message = "--apply needs renames that happen in one step, which a URL does not have"
        raise UnsupportedError("remote-apply", message, run, "Use --print-path, or --to with a local folder.")


def _only_convertible(choice: ResumeChoice) -> CkptError:
    path = choice.save.path
    assert choice.health.checkpoint is not None
    convert = convert_command(choice.health.checkpoint)
    resume = f'`ckpt_cli.resume` loads them with at_least="{choice.level}"'
    hint = f"Its weights are sound: {convert} saves them, and {resume}."
    if choice.health.is_slimmed:
        message = "was slimmed to its weights, so no trainer can resume from it, and nothing was changed"
        return CkptError("slimmed", message, path, hint)
    loader = "its trainer" if choice.health.checkpoint.run.is_torch else "DeepSpeed"
    message = f"is the best checkpoint left, and {loader} cannot load it"
    return DamagedError("nothing-usable", message, path, hint, choice.health.problems)


def _require_level(choice: ResumeChoice, wanted: Level | None) -> None:
    if wanted is not None and not choice.level.reaches(wanted):
        message = (
            f"is the best checkpoint left, and resumes only at level `{choice.level}` ({choice.level.meaning}), "
            f"not `{wanted}`: {reason_against(choice.health)}"
        )
        hint = f"If the run can go on from that, add {hints.arguments('--at-least', choice.level)}"
        raise CkptError("below-level", message, choice.save.path, hint)


def _passed(result: Restoration, doubts: Sequence[Problem], gate: Gate) -> Restoration:
    remarks = gate.check(doubts, [each for each in result.warnings if each not in doubts])
    return replace(result, notes=[*result.notes, *remarks.notes], warnings=remarks.warnings)


def _described(choice: ResumeChoice, actions: Sequence[Action]) -> Restoration:
    health, path = choice.health, choice.save.path
    assert health.checkpoint is not None
    warnings = [*for_a_resume(health.warnings), *registry.progress_warnings(health.checkpoint)]
    if choice.level is not Level.FULL:
        message = f"resumes only at level `{choice.level}` ({choice.level.meaning}): {reason_against(health)}"
        hint = f'A default resume asks for more. `ckpt_cli.resume` takes it with at_least="{choice.level}".'
        warnings.append(Problem("degraded", message, str(path), hint if health.checkpoint.run.is_deepspeed else None))
    else:
        warnings += health.problems
    run = health.checkpoint.run
    if health.is_slimmed and run.is_deepspeed:  # its partitions are gone
        run = RunState()
    return Restoration(
        choice,
        path,
        actions,
        world_size=run.world_size or None,
        zero_stage=run.zero_stage if run.is_deepspeed else None,
        unchecked=health.unchecked,
        notes=health.notes,
        warnings=warnings,
    )


def _with_copy(result: Restoration, copied: Copied) -> Restoration:
    resized = copied.resized
    verb = Verb.REPARTITION if resized else Verb.COPY
    warnings = [each for each in result.warnings if not (copied.has_fixed_progress and each.kind == "progress-lag")]
    return replace(
        result,
        location=copied.path,
        actions=[Action(verb, result.choice.save.path, copied.path, done=True)],
        world_size=resized.world_size if resized else result.world_size,
        zero_stage=resized.stage if resized else result.zero_stage,
        unchecked=copied.unchecked,
        notes=list(dict.fromkeys([*result.notes, *copied.notes])),
        warnings=list(dict.fromkeys([*warnings, *(resized.warnings if resized else ())])),
    )
