"""What `restore` shows."""

from __future__ import annotations

from ckpt_cli.commands.document import Code, Document, Facts, Heading, Message, Table, Tone
from ckpt_cli.commands.views.cells import before_and_after
from ckpt_cli.core.errors import Problem, some_of
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.operations.restore import Restoration
from ckpt_cli.core.operations.restore_arguments import ArgumentCheck
from ckpt_cli.core.runs.levels import Level


def restoration_view(result: Restoration, is_dry_run: bool) -> Document:
    choice = result.choice
    facts = [("Level", f"{choice.level}: {choice.level.meaning}")]
    if choice.save.step is not None:
        facts.insert(0, ("Step", f"{choice.save.step:,}"))
    if result.world_size is not None:
        stage = "" if result.zero_stage is None else f"ZeRO stage {result.zero_stage}, "
        facts.append(("Layout", stage + counted(result.world_size, "rank")))
    checked = "complete, CRCs right, weights finite" if choice.health.is_intact else "all that this level loads"
    if result.unchecked:
        names = some_of((path.rpartition("/")[2] for path in result.unchecked), 3)
        checked = f"{checked.replace('CRCs right, ', '')}; not checkable, for lack of CRCs: {names}"
    yield Message("Resume from", result.path, Tone.GOOD if choice.level is Level.FULL else Tone.WARNING)
    yield Facts([*facts, ("Checked", checked)])
    if choice.skipped:
        yield Heading("Passed over")
    for each in choice.skipped:
        step = "" if each.global_steps is None else f" (step {each.global_steps:,})"
        yield Message("", f"{each.path}{step}", Tone.WARNING)
        yield Message(" ", each.reason)
    if result.args is not None:
        yield from _arguments(result.args)
    if result.actions:
        yield Heading("Done" if result.actions[0].done else "--apply would" if is_dry_run else "Not done")
        yield from (Message("", str(action)) for action in result.actions)
    elif result.arguments_fit and not choice.health.is_slimmed:
        yield Heading("Nothing needs to be changed")
    if call := result.call:
        yield Heading("Load it with")
        yield Code(call)


def aside(result: Restoration) -> list[str]:
    """What the report would have said, for stderr when stdout holds only the path."""
    notes = [f"Passed over {each.path}: {each.reason}" for each in result.skipped]
    notes += [f"Done: {action}" for action in result.actions if action.done]
    for each in result.args.changed if result.args else ():
        saved, new = before_and_after(each.saved, each.new)
        notes.append(f"The argument {each.name} was {saved}, and is now {new}.")
    return notes


def argument_warnings(result: Restoration, in_full: bool) -> list[Problem]:
    if result.args is None or result.arguments_fit:
        return []
    diff = result.args.diff
    sides = {"only in the saved run": diff.only_in_a, "only in the new run": diff.only_in_b}
    found = "; ".join(f"{side}: {some_of(names, 20 if in_full else 3)}" for side, names in sides.items() if names)
    hint = "Nothing was changed or written. --ignore-arg GLOB leaves keys out of the comparison."
    return [Problem("arguments-differ", f"the arguments have other keys ({found})", result.args.saved_in, hint)]


def _arguments(check: ArgumentCheck) -> Document:
    diff = check.diff
    rows = [(each.name, *before_and_after(each.a, each.b)) for each in diff.changed]
    rows += [(name, "set", "absent") for name in diff.only_in_a] + [(name, "absent", "set") for name in diff.only_in_b]
    yield Heading("Arguments")
    yield Message("", f"{len(diff.same):,} are the same as in {check.saved_in}")
    if rows:
        yield Table(["Argument", "Saved", "New"], rows)
