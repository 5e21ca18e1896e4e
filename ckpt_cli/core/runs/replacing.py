"""`--to --force`: an old copy may be the only sound one by now, so it gives way only to something as good."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

from ckpt_cli.core.checkpoint import count_parameters
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.frameworks.names import LATEST_FILES
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.publish.tree import MayReplace
from ckpt_cli.core.runs.choose import Choice
from ckpt_cli.core.runs.examine import examine
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.scan import Candidate, Standing, scan
from ckpt_cli.core.runs.steps import position_of


def only_if_superseded(to: Location, new: Choice) -> MayReplace:
    @cache  # publishing asks again just before the renames, when only other names are worth a second look
    def check(names: frozenset[str], dropped: frozenset[str]) -> None:
        for old in scan(to):
            is_replaced = old.path == to or (old.path.parent == to and old.path.name in names | dropped)
            is_demoted = old.is_latest and old.path.parent == to and not names.isdisjoint(LATEST_FILES)
            if (is_replaced or is_demoted) and old.source and old.standing is not Standing.SHADOWED:
                reason = _why_better(old, new, dropped if is_replaced else ())
                if reason is not None:
                    message = f"{reason}, so --force does not replace it"
                    hint = "Nothing was changed. Write to another folder, or move this one away first."
                    raise CkptError("would-lose", message, old.path, hint)

    return lambda names, dropped: check(frozenset(names), frozenset(dropped))


def _why_better(old: Candidate, new: Choice, dropped: Collection[str]) -> str | None:
    """Only the old one's structure is read, so it gets the benefit of any doubt."""
    position, finding, source = position_of(old), examine(old, None), new.candidate.path
    # `Restorer` may count its steps anew, but then nothing shows which of two saves is the later.
    if position.step is not None and (new.step is None or new.step < position.step):
        theirs = "records no step" if new.step is None else f"is of step {new.step:,}"
        return f"is of step {position.step:,}, and {source} {theirs}"
    if finding.level is not None and not new.level.reaches(finding.level) and new.level is not Level.PARTIAL:
        return f"resumes at level `{finding.level}`, and {source} only at `{new.level}`"
    is_whole = new.finding.is_intact and not new.finding.limits
    if dropped and not (is_whole and position.step is not None):
        return f"holds files that {source} has nothing to put in the place of: {some_of(sorted(dropped))}"
    if finding.checkpoint and new.finding.checkpoint:
        held, offered = (count_parameters(each.entries) for each in (finding.checkpoint, new.finding.checkpoint))
        if held > offered:
            return f"holds {held:,} parameters, and {source} only {offered:,}"
    return None
