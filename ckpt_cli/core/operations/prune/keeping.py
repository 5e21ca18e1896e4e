"""Which checkpoints of a run stay whole, and why."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckpt_cli.core.errors import DamagedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.runs.examine import Finding, examine
from ckpt_cli.core.runs.in_progress import last_change
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.metrics import BEST, metrics_of
from ckpt_cli.core.runs.scan import named
from ckpt_cli.core.runs.series import Save
from ckpt_cli.core.runs.status import files_of
from ckpt_cli.core.stream.engine import StreamOptions

_COPYING_S = 60
"""A copy of a run gives its checkpoints new times in any order, so a small lead means nothing."""


@dataclass(frozen=True)
class Policy:
    last: int
    every: int | None = None
    tags: Sequence[str] = ()


@dataclass(frozen=True)
class Kept:
    reasons: dict[Save, list[str]]
    verified: Sequence[Finding]
    """Those of the newest that were read in full, and are sound."""
    damaged: Sequence[Finding]


def keep(run: Location, saves: Sequence[Save], policy: Policy, stream: StreamOptions) -> Kept:
    """`saves` are oldest first."""
    reasons: defaultdict[Save, list[str]] = defaultdict(list)
    candidates = [save.candidate for save in saves]
    wanted = {each for tag in policy.tags for each in named(candidates, tag, run)}
    findings: dict[Save, Finding] = {}
    # A higher step that an abandoned run left must not outrank the run that is going on.
    changed = {save: last_change(files_of(save.candidate)) or 0 for save in saves}
    later = [save for save in saves if changed[save] > changed[saves[-1]] + _COPYING_S]
    for group, why in ((saves, "newest"), (later, "written last")):
        for save, reason in _newest(group, policy.last, why, findings, stream):
            reasons[save].append(reason)
    verified = [each for each in findings.values() if each.is_intact and not each.is_slimmed]
    if not verified:
        causes = [problem for each in findings.values() for problem in (*each.problems, *each.limits)]
        message = "holds no whole checkpoint that verifies, so nothing is pruned"
        raise DamagedError("nothing-usable", message, run, more=causes)
    best = _best(saves, list(reasons))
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
        reasons[save] += ["its step is not known"] * (save.step is None)
    for save, link in _linked_to(saves, [save for save in saves if reasons[save]]):
        reasons[save].append(f"{link} links to it")
    damaged = [each for each in findings.values() if each.problems]
    return Kept({save: list(dict.fromkeys(each)) for save, each in reasons.items() if each}, verified, damaged)


def _newest(
    saves: Sequence[Save], count: int, why: str, findings: dict[Save, Finding], stream: StreamOptions
) -> Iterator[tuple[Save, str]]:
    """All that are at least as new as the last of the `count` newest steps that verify.

    Only those count that resume as fully as any does, so a final save of the weights alone pushes out no other.
    """
    glances = (examine(save.candidate, None) for save in reversed(saves))
    can_resume = any(each.is_intact and each.level is Level.FULL for each in glances)
    steps: set[int | None] = set()
    for save in reversed(saves):
        if len(steps) >= count and save.step not in steps:
            return
        if save not in findings:
            findings[save] = examine(save.candidate, stream)
        found = findings[save]
        if found.is_intact and not found.is_slimmed and (found.level is Level.FULL or not can_resume):
            steps |= {save.step} - {None}
            yield save, why
        else:
            yield save, f"{why}, but {'it does not verify' if found.problems else 'holds only weights'}"


def _best(saves: Sequence[Save], newest: Sequence[Save]) -> dict[Location, str]:
    """Also by the word of each kept checkpoint, since a resume from that one will look for its best."""
    earlier = {
        path: f"best when {save.name} was saved"
        for save in newest
        for path in metrics_of([save.candidate]).best
        if path != save.candidate.path
    }
    return earlier | dict.fromkeys(metrics_of([save.candidate for save in saves]).best, "best")


def _linked_to(saves: Sequence[Save], kept: Sequence[Save]) -> Iterator[tuple[Save, str]]:
    """A link in the run, or in a checkpoint that stays, keeps what it leads to."""
    home = saves[-1].candidate.path.parent
    links = [home / name for name, listed in home.listing().items() if listed.is_link]
    for save in kept:
        for folder, folders, files in os.walk(save.candidate.own_path.path):
            paths = (os.path.join(folder, name) for name in (*folders, *files))
            links += map(Location, filter(os.path.islink, paths))
    places = {save: save.candidate.own_path for save in saves}
    real = {save: place.real_path() for save, place in places.items() if not os.path.islink(place.path)}
    for link in links:
        target = link.real_path()
        for save, place in real.items():
            if target.is_relative_to(place) and not link.parent.real_path().is_relative_to(place):
                yield save, link.name
