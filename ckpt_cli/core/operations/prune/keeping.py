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
from ckpt_cli.core.kinds import UNSOUND
from ckpt_cli.core.operations.prune.lineage import Span, runs_among
from ckpt_cli.core.operations.prune.save_names import best_by_name, name_of
from ckpt_cli.core.runs.examine import Finding, examine
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.metrics import BEST, metrics_of
from ckpt_cli.core.runs.scan import named
from ckpt_cli.core.runs.series import Save
from ckpt_cli.core.stream.engine import StreamOptions

_FOLDERS_ABOVE = 2
_LONGEST_POINTER_NBYTES = 4096


@dataclass(frozen=True)
class Policy:
    last: int
    every: int | None = None
    tags: Sequence[str] = ()


@dataclass(frozen=True)
class Kept:
    reasons: dict[Save, list[str]]
    verified: Mapping[Save, Finding]
    """Those of the newest that were read in full, and are sound."""
    damaged: Sequence[Finding]
    spans: Mapping[Save, Span]


def keep(run: Location, saves: Sequence[Save], policy: Policy, stream: StreamOptions) -> Kept:
    """`saves` are oldest first."""
    if policy.every and all(save.step is None for save in saves):
        raise CkptError("usage", "records no steps, so --keep-every would keep nothing", run, "Use --keep instead.")
    wanted = {each for tag in policy.tags for each in named([save.candidate for save in saves], tag, run)}
    newest = _Newest({save: Span.of(save) for save in saves}, policy.last, stream)
    newest.keep_of(saves, "newest")
    by_series = defaultdict(list)
    for save in saves:
        by_series[name_of(save).series].append(save)
    for series in by_series.values() if len(by_series) > 1 else ():
        if any(name_of(save).is_counted for save in series):
            newest.keep_of(series, "newest of its series")
    findings = newest.findings
    verified = {save: each for save, each in findings.items() if each.is_intact and not each.is_slimmed}
    if not verified:
        causes = [problem for each in findings.values() for problem in (*each.problems, *each.limits)]
        message = "holds no whole checkpoint that verifies, so nothing is pruned"
        raise DamagedError("nothing-usable", message, run, more=causes)
    # Another model or run under the same names must still resume. Nothing is deleted on the word of these.
    for one_run in runs if len(runs := runs_among(saves)) > 1 else ():
        newest.keep_of(one_run, "newest of its model and run")
    reasons = defaultdict(list, {save: [reason] for save, reason in newest.reasons.items()})
    best = _recorded_best(saves, list(by_series.values()), list(newest.reasons))
    for save in saves:
        candidate = save.candidate
        is_pointed_at = candidate.is_latest and bool(
            not candidate.is_wrapped or candidate.is_crowded or candidate.tracker
        )
        reasons[save] += ["`latest` names it"] * is_pointed_at
        reasons[save] += [best[candidate.path]] if candidate.path in best else []
        reasons[save] += ["best"] * (BEST in save.name.lower())  # such as model_best.pth.tar
        reasons[save] += ["--keep"] * (candidate in wanted)
        reasons[save] += ["--keep-every"] * bool(
            policy.every and save.step is not None and not save.step % policy.every
        )
        reasons[save] += ["its step is not known"] * (save.point is None)
    for save, reason in (*_best_by_names(list(by_series.values())), *_noted_as_best(saves), *_linked_to(run, saves)):
        reasons[save].append(reason)
    damaged = [each for each in findings.values() if each.problems]
    kept = {save: list(dict.fromkeys(each)) for save, each in reasons.items() if each}
    return Kept(kept, verified, damaged, newest.spans)


class _Newest:
    """Reads each checkpoint at most once."""

    def __init__(self, spans: Mapping[Save, Span], count: int, stream: StreamOptions) -> None:
        self.spans, self._count, self._stream = spans, count, stream
        self.findings: dict[Save, Finding] = {}
        self.reasons: dict[Save, str] = {}

    def keep_of(self, saves: Sequence[Save], why: str) -> None:
        """A higher step that an abandoned run left must not outrank the run that came after it, nor that the next."""
        while saves and (highest := self._keep_last(saves, why)):
            lower = saves[: saves.index(highest)]
            saves, why = [save for save in lower if self.spans[save].may_follow(self.spans[highest])], "written last"

    def _keep_last(self, saves: Sequence[Save], why: str) -> Save | None:
        """Keeps all that are at least as new as the last of the newest steps that verify, and gives the first.

        Only those count that resume as fully as any does, so a final save of the weights alone pushes out no other.
        """
        glances = (examine(save.candidate, None) for save in reversed(saves))
        can_resume = any(each.is_intact and each.level is Level.FULL for each in glances)
        counted: dict[tuple[int, int] | None, Save] = {}
        for save in reversed(saves):
            if len(counted) >= self._count and save.point not in counted:
                break
            if save not in self.findings:
                self.findings[save] = self._verified(save)
            found = self.findings[save]
            if found.is_intact and not found.is_slimmed and (found.level is Level.FULL or not can_resume):
                if save.point is not None:
                    counted.setdefault(save.point, save)
                self.reasons.setdefault(save, why)
            else:
                flaw = "it does not verify" if found.problems else "holds only weights"
                self.reasons.setdefault(save, f"{why}, but {flaw}")
        return next(iter(counted.values()), None)

    def _verified(self, save: Save) -> Finding:
        """What a reader may accept at its own risk is damage here, since others go on the word of this one."""
        found = examine(save.candidate, self._stream)
        return replace(found, problems=[*found.problems, *(each for each in found.warnings if each.kind in UNSOUND)])


def _recorded_best(
    saves: Sequence[Save], by_series: Sequence[Sequence[Save]], newest: Sequence[Save]
) -> dict[Location, str]:
    """Also by the word of each kept checkpoint, since a resume from that one will look for its best."""
    best = {
        path: f"best when {save.name} was saved"
        for save in newest
        for path in metrics_of([save.candidate]).best
        if path != save.candidate.path
    }
    for group in (saves, *(by_series if len(by_series) > 1 else ())):
        best |= dict.fromkeys(metrics_of([save.candidate for save in group]).best, "best")
    return best


def _best_by_names(by_series: Sequence[Sequence[Save]]) -> Iterator[tuple[Save, str]]:
    for series in by_series:
        if any(name_of(save).scores for save in series):
            metrics = metrics_of([save.candidate for save in series])
            yield from best_by_name(series, metrics.name if metrics.best else None)


def _noted_as_best(saves: Sequence[Save]) -> Iterator[tuple[Save, str]]:
    """A loop may write the name of its best checkpoint into a file such as `best.txt`."""
    home = saves[-1].candidate.path.parent
    for name, listed in home.listing().items():
        if BEST in name.lower() and not listed.is_folder and listed.nbytes <= _LONGEST_POINTER_NBYTES:
            with if_readable():
                words = set(re.split(r"""[\s/\\"',]+""", (home / name).read_whole().decode("utf-8-sig", "replace")))
                yield from ((save, f"{name} names it") for save in saves if save.name in words)


def _linked_to(run: Location, saves: Sequence[Save]) -> Iterator[tuple[Save, str]]:
    """A link keeps what it leads to, if it lies anywhere in the run or in a folder just above the checkpoints."""
    paths = {save: save.candidate.own_path for save in saves}
    places = {path.real_path(): save for save, path in paths.items() if not os.path.islink(path.path)}
    home, top = saves[-1].candidate.path.parent.real_path(), run.real_path()
    inside = chain(os.walk(top), () if home.is_relative_to(top) else os.walk(home))
    above = (each for folder in home.parents[:_FOLDERS_ABOVE] for each in islice(os.walk(folder), 1))
    for folder, folders, files in chain(inside, above):
        for link in filter(os.path.islink, (Path(folder, name) for name in (*folders, *files))):
            target = Path(os.path.realpath(link))
            for place in (target, *target.parents):
                if place in places and not link.is_relative_to(place):
                    yield places[place], f"{link.name} links to it"
