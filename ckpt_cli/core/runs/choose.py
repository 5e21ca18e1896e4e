"""Which save to resume from, and why not the ones that looked better."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.records import json_fields
from ckpt_cli.core.runs.health import Depth, Health
from ckpt_cli.core.runs.judge import judge
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.order import newest_first, recorded
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.stream.engine import StreamOptions

_MOST_REASONS = 3


@json_fields("path", "reason", "tag", "global_steps", "level", "damaged", "problems")
@dataclass(frozen=True)
class Skipped:
    health: Health = field(repr=False)
    reason: str
    is_in_the_way: bool = True
    """False for a tag that is only newer than an intact `latest`."""

    @property
    def save(self) -> Save:
        return self.health.save

    @property
    def path(self) -> str:
        return str(self.save.path)

    @property
    def tag(self) -> str | None:
        return self.save.tag

    @property
    def global_steps(self) -> int | None:
        return self.save.step

    @property
    def level(self) -> Level | None:
        return self.health.level

    @property
    def damaged(self) -> bool:
        return self.health.is_damaged

    @property
    def problems(self) -> list[Problem]:
        return [*self.health.problems, *self.health.limits]


@dataclass(frozen=True)
class ResumeChoice:
    health: Health
    level: Level
    skipped: Sequence[Skipped]

    @property
    def save(self) -> Save:
        return self.health.save

    def refuse_to_pass_unread(self) -> None:
        """Going on from an older checkpoint would in time overwrite a newer one that may be healthy."""
        for each in self.skipped:
            if each.health.is_unread and each.is_in_the_way:
                raise UnsupportedError(
                    "unread-candidate",
                    "could not be checked, and may be healthy, so it is not passed over unasked",
                    each.save.path,
                    f"To go on from {self.save.path.name} all the same, name it as the tag.",
                    each.health.problems,
                )


class Chooser:
    """Reads a save's data only when its structure is good enough for it to win."""

    def __init__(
        self,
        run: Location,
        saves: Sequence[Save],
        stream: StreamOptions,
        reads_data: bool = True,
        adjust: Callable[[Health], Health] = lambda health: health,
    ) -> None:
        """Without `reads_data`, sound headers are trusted until `verify_data` is called.

        `adjust` may lower a level.
        """
        self._run, self._stream, self._reads_data, self._adjust = run, stream, reads_data, adjust
        self._ordered = newest_first(recorded(saves))
        self._latest = {each.pointer_folder: each for each in saves if each.is_latest}
        self._healths: dict[Save, Health] = {}

    def choose(self) -> ResumeChoice:
        for level, must_be_intact in ((Level.FULL, True), *((level, False) for level in Level)):
            for save in self._in_turn():
                if not self._meets(self._check_headers(save), level, must_be_intact) or self._is_overruled(save):
                    continue
                if self._meets(health := self._verified(save), level, must_be_intact):
                    return ResumeChoice(health, level, self._skipped(health))
        raise self._nothing_usable()

    def has_read(self, save: Save) -> bool:
        return self._check_headers(save).depth is Depth.DATA

    def verify_data(self, save: Save) -> Health:
        """Reads all of it, once."""
        if not self.has_read(save):
            self._healths[save] = self._adjust(judge(save, Depth.DATA, self._stream))
        return self._healths[save]

    @staticmethod
    def _meets(health: Health, level: Level, must_be_intact: bool) -> bool:
        return health.level is not None and health.level.reaches(level) and (health.is_intact or not must_be_intact)

    def _check_headers(self, save: Save) -> Health:
        if save not in self._healths:
            self._healths[save] = self._adjust(judge(save, Depth.SAMPLES))
        return self._healths[save]

    def _verified(self, save: Save) -> Health:
        health = self._check_headers(save)
        is_trusted = not self._reads_data and health.is_intact
        return health if health.level is None or is_trusted else self.verify_data(save)

    def _latest_beside(self, save: Save) -> Save | None:
        return self._latest.get(save.pointer_folder) if save.pointer_folder else None

    def _in_turn(self) -> list[Save]:
        """Newest first; but among the tags of one folder, what `latest` names goes first."""
        order: dict[Save, None] = {}
        for save in self._ordered:
            latest = self._latest_beside(save)
            if latest is not None and (latest.run is not None or not latest.is_wrapped):
                order.setdefault(latest)
            order.setdefault(save)
        return list(order)

    def _is_overruled(self, save: Save) -> bool:
        latest = self._latest_beside(save)
        return latest is not None and latest is not save and self._verified(latest).is_intact

    def _skipped(self, chosen: Health) -> list[Skipped]:
        place = self._ordered.index(chosen.save)
        better = self._ordered[:place]
        latest = self._latest_beside(chosen.save)
        # What a resume would take by itself needs explaining, even where it is older.
        for each in self._ordered[place + 1 :]:
            has_its_name = each.path.name == chosen.save.primary and each.path.parent == chosen.save.path.parent
            if each is latest or (has_its_name and each.path != chosen.save.path):
                better.append(each)
        return [self._explained(each, chosen) for each in better]

    def _explained(self, save: Save, chosen: Health) -> Skipped:
        health = self._check_headers(save)
        is_overruled = self._is_overruled(save)
        if health.problems:
            health = self._verified(save)  # so that the level that it is said to have is true
        if health.is_intact and is_overruled:
            flag = hints.arguments("--tag", save.tag or save.path.name)
            pointer = save.run_pointer.file.name if save.run_pointer else "latest"
            reason = f"is newer and complete, but `{pointer}` names an intact tag; {flag} takes this one"
        elif health.is_intact and health.level is chosen.level:
            reason = "is older"
        else:
            reason = reason_against(health)
            if health.level is not None and health.level is not Level.FULL:
                flag = hints.arguments("--tag", save.path.name)
                reason += f"; it could still resume at level `{health.level}`, with {flag}"
        return Skipped(health, reason, is_in_the_way=not is_overruled)

    def _nothing_usable(self) -> CkptError:
        healths = [self._check_headers(save) for save in self._ordered]
        causes = [replace(each, hint=None) for health in healths for each in (*health.problems, *health.limits)]
        kind = DamagedError if any(health.is_damaged for health in healths) else CkptError
        inspect = hints.command("inspect", self._ordered[0].path if healths[0].save.source else self._run, "--verify")
        hint = f"{inspect} tells more of the newest, and what can still be saved from it."
        return kind("nothing-usable", "holds no checkpoint that can be resumed from", self._run, hint, causes)


def reason_against(health: Health) -> str:
    causes = [*health.problems, *health.limits]
    said = [_within(problem, health.save.path) for problem in causes[:_MOST_REASONS]]
    if len(causes) > len(said):
        said.append(f"and {len(causes) - len(said):,} more")
    return ("could not be checked: " if health.is_unread else "") + "; ".join(said)


def _within(problem: Problem, path: Location) -> str:
    inner = (problem.path or "").removeprefix(str(path)).lstrip("/")
    return f"{inner}: {problem.message}" if inner else problem.message
