"""Which checkpoints of a run stay whole, and why."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from ckpt_cli.core.errors import CkptError, DamagedError, if_readable
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.operations.prune.save_names import best_by_name, name_of
from ckpt_cli.core.runs.health import Depth, Health
from ckpt_cli.core.runs.identity import Span, runs_among
from ckpt_cli.core.runs.judge import judge
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.metrics import metrics_of
from ckpt_cli.core.runs.order import Point, points_of
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.state_files import optimizer_counts
from ckpt_cli.core.runs.tag_flag import BEST, named
from ckpt_cli.core.stream.engine import StreamOptions
from ckpt_cli.core.trainers.pointers import LONGEST_POINTER_NBYTES

_FOLDERS_ABOVE = 2
_MOST_COMPARED = 4
_STEPS_TAKEN = 0.5
"""The least share of a run's steps that a loss scaler does not skip."""


@dataclass(frozen=True)
class Policy:
    last: int
    every: int | None = None
    tags: Sequence[str] = ()


@dataclass(frozen=True)
class Keeping:
    reasons: dict[Save, list[str]]
    verified: Mapping[Save, Health]
    """Those of the newest that were read in full, and are sound."""
    damaged: Sequence[Health]
    spans: Mapping[Save, Span]
    points: Mapping[Save, Point | None]


def keep(run: Location, saves: Sequence[Save], policy: Policy, stream: StreamOptions) -> Keeping:
    """`saves` are oldest first."""
    if policy.every and all(save.step is None for save in saves):
        raise CkptError("usage", "records no steps, so --keep-every would keep nothing", run, "Use --keep instead.")
    wanted = {each for tag in policy.tags for each in named(saves, tag, run)}
    points, all_series = points_of(saves), _by_series(saves)
    newest = _Newest({save: Span.of(save) for save in saves}, points, policy.last, stream)
    newest.keep_of(saves, "newest")
    for series in all_series:
        if len(all_series) > 1 and any(name_of(save).is_counted for save in series):
            newest.keep_of(series, "newest of its series")
    sound = {save: each for save, each in newest.healths.items() if each.is_intact and not each.is_slimmed}
    verified = {save: each for save, each in sound.items() if save not in newest.doubted}
    if not verified:
        causes = [problem for each in newest.healths.values() for problem in (*each.problems, *each.limits)]
        message = "holds no whole checkpoint that verifies, so nothing is pruned"
        raise DamagedError("nothing-usable", message, run, more=causes)
    # Another model or run under the same names must still resume. Nothing is deleted on the word of these.
    if len(runs := runs_among(saves)) > 1:
        for one_run in runs:
            newest.keep_of(one_run, "newest of its model and run")
    reasons = defaultdict(list, {save: [reason] for save, reason in newest.reasons.items()})
    best = _recorded_best(saves, all_series, list(newest.reasons))
    for save in saves:
        reasons[save] += _own_reasons(save, best.get(save.path), save in wanted, policy.every)
        if points[save] is None:
            reasons[save].append("its step is not known")
    for save, reason in (*_best_by_names(all_series), *_noted_as_best(saves), *_linked_to(run, saves)):
        reasons[save].append(reason)
    damaged = [each for each in newest.healths.values() if each.problems]
    kept = {save: list(dict.fromkeys(each)) for save, each in reasons.items() if each}
    return Keeping(kept, verified, damaged, newest.spans, points)


def _by_series(saves: Sequence[Save]) -> list[list[Save]]:
    groups = defaultdict(list)
    for save in saves:
        groups[name_of(save).series].append(save)
    return list(groups.values())


def _own_reasons(save: Save, recorded_as: str | None, is_wanted: bool, every: int | None) -> Iterator[str]:
    if save.is_chosen_by_pointer:
        yield "`latest` names it"
    if recorded_as is not None:
        yield recorded_as
    if BEST in save.name.lower():  # such as model_best.pth.tar
        yield "best"
    if is_wanted:
        yield "--keep"
    if every and save.step is not None and save.step % every == 0:
        yield "--keep-every"


class _Newest:
    """Reads each checkpoint at most once."""

    def __init__(
        self, spans: Mapping[Save, Span], points: Mapping[Save, Point | None], count: int, stream: StreamOptions
    ) -> None:
        self.spans, self._points, self._count, self._stream = spans, points, count, stream
        self.healths: dict[Save, Health] = {}
        self.reasons: dict[Save, str] = {}
        self.doubted: set[Save] = set()
        """They verify, but their optimizer may be of an earlier step."""
        self._counts: dict[Save, list[int | None]] = {}

    def keep_of(self, saves: Sequence[Save], why: str) -> None:
        """A higher step that an abandoned run left must not outrank the run that came after it, nor that the next."""
        while saves and (highest := self._keep_last(saves, why)):
            lower = saves[: saves.index(highest)]
            saves, why = [save for save in lower if self.spans[save].may_follow(self.spans[highest])], "written last"

    def _keep_last(self, saves: Sequence[Save], why: str) -> Save | None:
        """Keeps all that are at least as new as the last of the newest steps that verify, and gives the first.

        Only those count that resume as fully as any does, so a final save of the weights alone pushes out no other.
        """
        glances = (judge(save, Depth.SAMPLES) for save in reversed(saves))
        can_resume = any(each.is_intact and each.level is Level.FULL for each in glances)
        counted: dict[Point | None, Save] = {}
        for save in reversed(saves):
            if len(counted) >= self._count and self._points[save] not in counted:
                break
            if save not in self.healths:
                self.healths[save] = self._verified(save)
            found = self.healths[save]
            if found.is_intact and (ahead := self._counted_further(save, saves)):
                self.doubted.add(save)
                self.reasons.setdefault(save, f"{why}, but its optimizer has got no further than that of {ahead.name}")
            elif found.is_intact and not found.is_slimmed and (found.level is Level.FULL or not can_resume):
                if self._points[save] is not None:
                    counted.setdefault(self._points[save], save)
                self.reasons.setdefault(save, why)
            else:
                flaw = "it does not verify" if found.problems else "holds only weights"
                self.reasons.setdefault(save, f"{why}, but {flaw}")
        return next(iter(counted.values()), None)

    def _counted_further(self, save: Save, saves: Sequence[Save]) -> Save | None:
        """The save before it, if an optimizer there has counted as many steps; or an earlier one with the same count.

        An optimizer that began anew looks the same, so this is no damage. It shows nothing in a run whose counts
        neither grow nor follow its steps.
        """
        point, own = self._points[save], self._counts_of(save)
        if point is None or not any(own):
            return None
        series = (each for each in saves if name_of(each).series == name_of(save).series)
        earlier = [each for each in series if (self._points[each] or point) < point][-_MOST_COMPARED:]
        for index, count in enumerate(own):
            known = {each: counts[index] for each in earlier if len(counts := self._counts_of(each)) == len(own)}
            before = None
            for other, theirs in known.items():
                if count is None or theirs is None:
                    continue
                follows_steps = theirs > 1 and _STEPS_TAKEN * (other.step or 0) <= theirs <= (other.step or 0)
                is_as_far = theirs == count or (theirs > count and other is earlier[-1])
                if is_as_far and (follows_steps or (before is not None and theirs > before)):
                    return other
                before = theirs
        return None

    def _counts_of(self, save: Save) -> list[int | None]:
        if save not in self._counts:
            table = (self.healths.get(save) or judge(save, Depth.HEADERS)).checkpoint
            self._counts[save] = optimizer_counts(save, table) if table and not table.is_slimmed else []
        return self._counts[save]

    def _verified(self, save: Save) -> Health:
        """What a reader may accept at its own risk is damage here, since others go on the word of this one."""
        found = judge(save, Depth.DATA, self._stream)
        return replace(found, problems=found.flaws)


def _recorded_best(
    saves: Sequence[Save], by_series: Sequence[Sequence[Save]], newest: Sequence[Save]
) -> dict[Location, str]:
    """Also keeps each checkpoint that a kept one records as best, since a resume from the kept one looks for it."""
    best = {
        path: f"best when {save.name} was saved"
        for save in newest
        for path in metrics_of([save]).best
        if path != save.path
    }
    groups = [saves, *by_series] if len(by_series) > 1 else [saves]
    for group in groups:
        best |= dict.fromkeys(metrics_of(group).best, "best")
    return best


def _best_by_names(by_series: Sequence[Sequence[Save]]) -> Iterator[tuple[Save, str]]:
    for series in by_series:
        if any(name_of(save).scores for save in series):
            metrics = metrics_of(series)
            yield from best_by_name(series, metrics.name if metrics.best else None)


def _noted_as_best(saves: Sequence[Save]) -> Iterator[tuple[Save, str]]:
    """A loop may write the name of its best checkpoint into a file such as `best.txt`."""
    home = saves[-1].path.parent
    for name, listed in home.listing().items():
        if BEST in name.lower() and not listed.is_folder and listed.nbytes <= LONGEST_POINTER_NBYTES:
            with if_readable():
                words = set(re.split(r"""[\s/\\"',]+""", (home / name).read_whole().decode("utf-8-sig", "replace")))
                yield from ((save, f"{name} names it") for save in saves if save.name in words)


def _linked_to(run: Location, saves: Sequence[Save]) -> Iterator[tuple[Save, str]]:
    """A link keeps what it leads to, if it lies anywhere in the run or in a folder just above the checkpoints."""
    paths = {save: save.own_path for save in saves}
    places = {path.real_path(): save for save, path in paths.items() if not os.path.islink(path.path)}
    home, top = saves[-1].path.parent.real_path(), run.real_path()
    inside = chain(os.walk(top), () if home.is_relative_to(top) else os.walk(home))
    above = (each for folder in home.parents[:_FOLDERS_ABOVE] for each in islice(os.walk(folder), 1))
    for folder, folders, files in chain(inside, above):
        for link in filter(os.path.islink, (Path(folder, name) for name in (*folders, *files))):
            target = Path(os.path.realpath(link))
            for place in (target, *target.parents):
                if place in places and not link.is_relative_to(place):
                    yield places[place], f"{link.name} links to it"
