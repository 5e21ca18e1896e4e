"""Why a resume from the chosen checkpoint may go wrong, although that checkpoint is whole."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import Problem, some_of
from ckpt_cli.core.health.spot_check import spot_check
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.kinds import UNSOUND
from ckpt_cli.core.runs.choose import ResumeChoice
from ckpt_cli.core.runs.experiments import other_experiments
from ckpt_cli.core.runs.save import Save

_OF_EXPORTS = ("assumed-tie", "frozen-not-saved")


def for_a_resume(findings: Iterable[Problem]) -> list[Problem]:
    """A running model makes its own ties, and has its own frozen weights. An export's flags are of no use to it."""
    hint = "If its files are not all of one save, choose another checkpoint with --tag."
    found = (each for each in findings if each.kind not in _OF_EXPORTS)
    return [replace(each, hint=hint) if each.kind in UNSOUND else each for each in found]


def doubts_about(choice: ResumeChoice, saves: Sequence[Save], run: Location | None = None) -> list[Problem]:
    """For the gate. `saves` are all that it was chosen from, and `run` is given if they are all that it holds."""
    chosen, checkpoint = choice.save, choice.health.checkpoint
    assert checkpoint is not None
    found = for_a_resume(choice.health.warnings)
    # A few odd values are what clamping leaves, and the run goes on as it would have. A foreign shard shows in samples.
    if any(each.kind == "masters-differ-from-copy" for each in found) and not spot_check(checkpoint):
        found = [each for each in found if each.kind != "masters-differ-from-copy"]
    unread = [each for each in choice.skipped if each.health.is_unread and each.is_in_the_way]
    others = other_experiments(choice, saves, run)
    if not unread and not others:
        return found
    is_unique = sum(each.name == chosen.name for each in saves) == 1
    flag = hints.arguments("--tag", chosen.name if is_unique else chosen.own_path)
    hint = f"To go on from {chosen.name}, add {flag}"
    for each in unread:
        ways = dict.fromkeys(problem.hint for problem in each.health.problems if problem.hint)
        found.append(
            Problem("unread-candidate", f"may be newer, but {each.reason}", each.path, "\n".join([*ways, hint]))
        )
    if others:
        message = f"is the best checkpoint, but may be of another experiment than {some_of(others)}"
        found.append(Problem("several-runs", message, str(chosen.path), f"Name the one that is meant. {hint}"))
    return found
