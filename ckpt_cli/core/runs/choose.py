"""Which candidate to resume from, and why not the ones that looked better."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.runs.examine import Finding, examine
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.steps import newest_first, position_of
from ckpt_cli.core.stream.engine import StreamOptions

_MOST_REASONS = 3


@json_fields("path", "reason", "tag", "global_steps", "level", "damaged", "problems")
@dataclass(frozen=True)
class Skipped:
    finding: Finding = field(repr=False)
    step: int | None
    reason: str
    is_in_the_way: bool = True
    """False for a tag that is only newer than an intact `latest`."""

    tag = Alias[str | None]("finding.candidate.tag")
    global_steps = Alias[int | None]("step")
    level = Alias[Level | None]("finding.level")
    damaged = Alias[bool]("finding.is_damaged")

    @property
    def path(self) -> str:
        return str(self.finding.candidate.path)

    @property
    def problems(self) -> list[Problem]:
        return [*self.finding.problems, *self.finding.limits]


@dataclass(frozen=True)
class Choice:
    finding: Finding
    level: Level
    step: int | None
    skipped: Sequence[Skipped]

    @property
    def candidate(self) -> Candidate:
        return self.finding.candidate

    def refuse_to_pass_unread(self) -> None:
        """Going on from an older checkpoint would in time overwrite a newer one that may be healthy."""
        for each in self.skipped:
            if each.finding.is_unread and each.is_in_the_way:
                raise UnsupportedError(
                    "unread-candidate",
                    "could not be checked, and may be healthy, so it is not passed over unasked",
                    each.finding.candidate.path,
                    f"To go on from {self.candidate.path.name} all the same, name it as the tag.",
                    each.finding.problems,
                )


class Chooser:
    """Reads a candidate's data only when its structure is good enough for it to win."""

    def __init__(
        self,
        run: Location,
        candidates: Sequence[Candidate],
        stream: StreamOptions,
        reads_data: bool = True,
        adjust: Callable[[Finding], Finding] = lambda finding: finding,
    ) -> None:
        """Without `reads_data`, a sound structure is trusted until `doubt` is called. `adjust` may lower a level."""
        self._run, self._stream, self._reads_data, self._adjust = run, stream, reads_data, adjust
        self._positions = {candidate: position_of(candidate) for candidate in candidates}
        self._ordered = newest_first(self._positions)
        self._latest = {each.pointer_folder: each for each in candidates if each.is_latest}
        self._findings: dict[Candidate, Finding] = {}
        self._read: set[Candidate] = set()

    def choose(self) -> Choice:
        for level, must_be_intact in ((Level.FULL, True), *((level, False) for level in Level)):
            for candidate in self._in_turn():
                if not self._meets(self._glance(candidate), level, must_be_intact) or self._is_overruled(candidate):
                    continue
                if self._meets(finding := self._proof(candidate), level, must_be_intact):
                    return Choice(finding, level, self._positions[candidate].step, self._skipped(finding))
        raise self._nothing_usable()

    def has_read(self, candidate: Candidate) -> bool:
        return candidate in self._read

    def doubt(self, candidate: Candidate) -> Finding:
        """Read all of it, once."""
        if candidate not in self._read:
            self._read.add(candidate)
            self._findings[candidate] = self._adjust(examine(candidate, self._stream))
        return self._findings[candidate]

    @staticmethod
    def _meets(finding: Finding, level: Level, must_be_intact: bool) -> bool:
        return finding.level is not None and finding.level.reaches(level) and (finding.is_intact or not must_be_intact)

    def _glance(self, candidate: Candidate) -> Finding:
        if candidate not in self._findings:
            self._findings[candidate] = self._adjust(examine(candidate, None))
        return self._findings[candidate]

    def _proof(self, candidate: Candidate) -> Finding:
        finding = self._glance(candidate)
        is_trusted = not self._reads_data and finding.is_intact
        return finding if finding.level is None or is_trusted else self.doubt(candidate)

    def _latest_beside(self, candidate: Candidate) -> Candidate | None:
        return self._latest.get(candidate.pointer_folder) if candidate.pointer_folder else None

    def _in_turn(self) -> list[Candidate]:
        """Newest first; but among the tags of one folder, what `latest` names goes first."""
        order: dict[Candidate, None] = {}
        for candidate in self._ordered:
            latest = self._latest_beside(candidate)
            if latest is not None and (latest.tracker or not latest.is_wrapped):
                order.setdefault(latest)
            order.setdefault(candidate)
        return list(order)

    def _is_overruled(self, candidate: Candidate) -> bool:
        latest = self._latest_beside(candidate)
        return latest is not None and latest is not candidate and self._proof(latest).is_intact

    def _skipped(self, chosen: Finding) -> list[Skipped]:
        place = self._ordered.index(chosen.candidate)
        better = self._ordered[:place]
        latest = self._latest_beside(chosen.candidate)
        # What a resume would take by itself needs explaining, even where it is older.
        better += [
            each
            for each in self._ordered[place + 1 :]
            if each is latest
            or (each.path.name == chosen.candidate.primary and each.path.parent == chosen.candidate.path.parent)
            if each.path != chosen.candidate.path or each is latest
        ]
        return [self._explained(each, chosen) for each in better]

    def _explained(self, candidate: Candidate, chosen: Finding) -> Skipped:
        step, finding = self._positions[candidate].step, self._glance(candidate)
        is_overruled = self._is_overruled(candidate)
        if finding.problems:
            finding = self._proof(candidate)  # so that the level that it is said to have is true
        if finding.is_intact and is_overruled:
            flag = hints.arguments("--tag", candidate.tag or candidate.path.name)
            pointer = candidate.tracker.file.name if candidate.tracker else "latest"
            reason = f"is newer and complete, but `{pointer}` names an intact tag; {flag} takes this one"
        elif finding.is_intact and finding.level is chosen.level:
            reason = "is older"
        else:
            reason = reason_against(finding)
            if finding.level is not None and finding.level is not Level.FULL:
                flag = hints.arguments("--tag", candidate.path.name)
                reason += f"; it could still resume at level `{finding.level}`, with {flag}"
        return Skipped(finding, step, reason, is_in_the_way=not is_overruled)

    def _nothing_usable(self) -> CkptError:
        findings = [self._glance(candidate) for candidate in self._ordered]
        causes = [replace(each, hint=None) for finding in findings for each in (*finding.problems, *finding.limits)]
        kind = DamagedError if any(finding.is_damaged for finding in findings) else CkptError
        inspect = hints.command(
            "inspect", self._ordered[0].path if findings[0].candidate.source else self._run, "--verify"
        )
        hint = f"{inspect} tells more of the newest, and what can still be saved from it."
        return kind("nothing-usable", "holds no checkpoint that can be resumed from", self._run, hint, causes)


def reason_against(finding: Finding) -> str:
    causes = [*finding.problems, *finding.limits]
    said = [_within(problem, finding.candidate.path) for problem in causes[:_MOST_REASONS]]
    if len(causes) > len(said):
        said.append(f"and {len(causes) - len(said):,} more")
    return ("could not be checked: " if finding.is_unread else "") + "; ".join(said)


def _within(problem: Problem, path: Location) -> str:
    inner = (problem.path or "").removeprefix(str(path)).lstrip("/")
    return f"{inner}: {problem.message}" if inner else problem.message
