"""The one gate between what a job found and what it gives out, for the commands and for Python.

Readers and transforms only record findings. The class of each finding's kind, in `kinds.py`, decides what follows.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ckpt_cli.core.errors import CkptError, Problem, RefusedError, StrictError
from ckpt_cli.core.kinds import NOTES, REFUSALS, WARNINGS, RefusalKind


@dataclass(frozen=True)
class Remarks:
    """What is left to say of a job that goes on."""

    notes: Sequence[str]
    warnings: Sequence[Problem]


@dataclass(frozen=True)
class Gate:
    accepted: frozenset[str] = frozenset()
    """The kinds of refusal that the user has passed."""
    strict: bool = False
    spelling: str = "--accept {}"
    """How the user accepts a kind."""

    @classmethod
    def of(cls, accept: str | Iterable[str] | None = (), strict: bool = False) -> Gate:
        """From `--accept` and `--strict`, as they are typed."""
        typed = [accept] if isinstance(accept, str) else list(accept or ())
        kinds = [word.strip().lower().replace("_", "-") for each in typed for word in str(each).split(",")]
        for kind in kinds:
            if kind not in REFUSALS:
                hint = f"A refusal prints its kind. These can be accepted: {', '.join(sorted(REFUSALS))}."
                raise CkptError("usage", f"--accept {kind} is not a kind of refusal", hint=hint)
        return cls(frozenset(kinds), strict)

    def accepting(self, kinds: Iterable[RefusalKind]) -> Gate:
        """For a flag that settles these kinds, such as `--allow-missing`."""
        return replace(self, accepted=self.accepted.union(kinds))

    def check(self, findings: Iterable[Problem], unneeded_damage: Iterable[Problem] = ()) -> Remarks:
        """Raises unless the job may go on. An accepted refusal is still shown, as a warning.

        `unneeded_damage` lies in files that this job does not use, such as a lost replica, and is a warning too.
        """
        found = [self.marked(each) for each in dict.fromkeys(findings)]
        if errors := [each for each in found if each.kind not in NOTES | WARNINGS | REFUSALS]:
            raise CkptError.of(errors)
        remarks = sort_findings([*found, *unneeded_damage])
        refusals = [each for each in found if each.kind in REFUSALS and not each.is_accepted]
        if self.strict and (unaccepted := [each for each in remarks.warnings if not each.is_accepted]):
            raise StrictError.of([self._with_way_past(each) if each in refusals else each for each in unaccepted])
        if refusals:
            raise RefusedError.of([self._with_way_past(each) for each in refusals])
        return remarks

    def marked(self, finding: Problem) -> Problem:
        """The mark stays with an open checkpoint, so a later call on it need not accept the same thing again."""
        return replace(finding, hint=None, is_accepted=True) if finding.kind in self.accepted else finding

    def _with_way_past(self, refusal: Problem) -> Problem:
        advice = f"{refusal.hint}\n" if refusal.hint else ""
        return replace(refusal, hint=f"{advice}To go on all the same: {self.spelling.format(refusal.kind)}")


def sort_findings(findings: Iterable[Problem]) -> Remarks:
    """For a job that only describes, and so has nothing to refuse: all but the notes are warnings."""
    found = list(dict.fromkeys(findings))
    notes = [as_note(each) for each in found if each.kind in NOTES]
    return Remarks(notes, [each for each in found if each.kind not in NOTES])


def as_note(finding: Problem) -> str:
    return " ".join(f"{each.rstrip('.')}." for each in (str(finding), finding.hint) if each)
