"""What `ckpt restore` shows, for people and as JSON."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from ckpt_cli.commands.output import problem_json
from ckpt_cli.core.errors import Problem, some_of
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.operations.restore import Restoration
from ckpt_cli.core.runs.arguments import ArgumentCheck
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.state_files import is_trainers

if TYPE_CHECKING:
    from rich.console import RenderableType

# A framework's own resume restores more than the engine's: the data position, callbacks and random states.
_FRAMEWORK_CALLS: dict[str | None, str] = {
    "trainer": "trainer.train(resume_from_checkpoint={})",
    "lightning": "trainer.fit(model, ckpt_path={})",
    "accelerate": "accelerator.load_state({})",
}


def as_json(result: Restoration) -> dict[str, Any]:
    choice = result.choice
    return {
        "path": str(result.path),
        "source": str(choice.candidate.path),
        "tag": result.tag,
        "global_steps": choice.step,
        "level": choice.level.value,
        "world_size": result.world_size,
        "zero_stage": result.zero_stage,
        "load_checkpoint": result.load_arguments,
        "skipped": [
            {
                "path": str(each.finding.candidate.path),
                "reason": each.reason,
                "tag": each.finding.candidate.tag,
                "global_steps": each.step,
                "level": each.finding.level and each.finding.level.value,
                "damaged": each.finding.is_damaged,
                "problems": [problem_json(problem) for problem in (*each.finding.problems, *each.finding.limits)],
            }
            for each in choice.skipped
        ],
        "actions": [
            {
                "kind": action.verb.value,
                "path": str(action.path),
                "to": action.to and str(action.to),
                "tag": action.tag,
                "description": str(action),
                "done": result.is_done,
            }
            for action in result.actions
        ],
        "args": result.arguments and _arguments_json(result.arguments),
        "unchecked": list(result.unchecked),
        "notes": list(result.notes),
        "warnings": [problem_json(warning) for warning in result.warnings],
    }


def _arguments_json(check: ArgumentCheck) -> dict[str, Any]:
    return {
        "saved_in": check.saved_in,
        "same_keys": check.diff.has_same_keys,
        "only_in_saved": check.diff.only_in_a,
        "only_in_new": check.diff.only_in_b,
        "changed": [{"name": each.name, "saved": each.a, "new": each.b} for each in check.diff.changed],
    }


def aside(result: Restoration) -> list[str]:
    """What the report would have said, for stderr when stdout holds only the path."""
    notes = [f"Passed over {each.finding.candidate.path}: {each.reason}" for each in result.choice.skipped]
    notes += [f"Done: {action}" for action in result.actions if result.is_done]
    changed = result.arguments.diff.changed if result.arguments else []
    return notes + [f"The argument {each.name} was {_value(each.a)}, and is now {_value(each.b)}." for each in changed]


def argument_warnings(result: Restoration, in_full: bool) -> list[Problem]:
    if result.arguments is None or result.arguments_fit:
        return []
    diff = result.arguments.diff
    sides = {"only in the saved run": diff.only_in_a, "only in the new run": diff.only_in_b}
    found = "; ".join(f"{side}: {some_of(names, 20 if in_full else 3)}" for side, names in sides.items() if names)
    hint = "Nothing was changed or written. --ignore-arg GLOB leaves keys out of the comparison."
    return [Problem("arguments-differ", f"the arguments have other keys ({found})", result.arguments.saved_in, hint)]


def report(result: Restoration, is_dry_run: bool) -> list[RenderableType]:
    from ckpt_cli.commands.widgets import heading, line, table

    choice = result.choice
    facts = [("Level", f"{choice.level}: {choice.level.meaning}")]
    if choice.step is not None:
        facts.insert(0, ("Step", f"{choice.step:,}"))
    if result.world_size is not None:
        facts.append(("Layout", f"ZeRO stage {result.zero_stage}, {counted(result.world_size, 'rank')}"))
    checked = "complete, CRCs right, weights finite" if choice.finding.is_intact else "all that this level loads"
    if result.unchecked:
        names = some_of((path.rpartition("/")[2] for path in result.unchecked), 3)
        checked = f"{checked.replace('CRCs right, ', '')}; not checkable, for lack of CRCs: {names}"
    shown: list[RenderableType] = [
        line(("Resume from ", "bold"), (str(result.path), "green" if choice.level is Level.FULL else "yellow")),
        table(["", ""], [*facts, ("Checked", checked)]),
    ]
    if choice.skipped:
        shown.append(heading("Passed over"))
    for each in choice.skipped:
        step = "" if each.step is None else f" (step {each.step:,})"
        shown += [line("  ", (str(each.finding.candidate.path), "yellow"), step), line(f"    {each.reason}")]
    if result.arguments is not None:
        shown += _arguments_report(result.arguments)
    if result.actions:
        shown.append(heading("Done" if result.is_done else "--apply would" if is_dry_run else "Not done"))
        shown += [line(f"  {action}") for action in result.actions]
    elif result.arguments_fit:
        shown.append(heading("Nothing needs to be changed"))
    if call := _call_that_loads(result):
        shown += [heading("Load it with"), *(line(f"  {each}") for each in call)]
    return shown


def _call_that_loads(result: Restoration) -> list[str]:
    choice, path = result.choice, repr(str(result.path))
    framework = choice.finding.checkpoint.framework if choice.finding.checkpoint else None
    framework = "trainer" if is_trainers(choice.candidate) else framework  # also without DeepSpeed
    if choice.level is Level.FULL and framework in _FRAMEWORK_CALLS:
        return [_FRAMEWORK_CALLS[framework].format(path)]
    if (arguments := result.load_arguments) is not None:
        return ["engine.load_checkpoint(", *(f"    {name}={value!r}," for name, value in arguments.items()), ")"]
    if choice.level is Level.PARTIAL:
        return [
            'ckpt_cli.resume(engine, RUN, at_least="partial")'
            if result.world_size
            else f"ckpt_cli.load_into(model, {path})"
        ]
    return []


def _arguments_report(check: ArgumentCheck) -> list[RenderableType]:
    from ckpt_cli.commands.widgets import heading, line, table

    diff = check.diff
    rows = [(each.name, _value(each.a), _value(each.b)) for each in diff.changed]
    rows += [(name, "set", "absent") for name in diff.only_in_a] + [(name, "absent", "set") for name in diff.only_in_b]
    summary = line(f"  {len(diff.same):,} are the same as in {check.saved_in}")
    return [heading("Arguments"), summary, *([table(["Argument", "Saved", "New"], rows)] if rows else [])]


def _value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
