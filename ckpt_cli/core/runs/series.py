"""A run as its checkpoints in order, for the commands that work on all of them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_cli.core.containers.metadata import ORIGINAL, read_metadata
from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import slimmed
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.in_progress import looks_unfinished
from ckpt_cli.core.runs.pick import no_checkpoint
from ckpt_cli.core.runs.scan import Candidate, Standing, find_candidates
from ckpt_cli.core.runs.status import State, files_of, status_of
from ckpt_cli.core.runs.steps import Position, goes_by_epoch, newest_first, position_of
from ckpt_cli.core.trainers.names import LIGHTNING_LAST, Generation, step_in_name

_NUMBER = re.compile(r"\d+(\.\d+)?(e-?\d+)?")
_ALIAS = re.compile(r"best|last|latest|final", re.IGNORECASE)


@dataclass(frozen=True)
class Save:
    candidate: Candidate
    step: int | None
    epoch: int | None
    point: tuple[int, int] | None
    """Its place in the run: equal for two saves of one moment, and None if nothing records it."""

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def repeat_note(self) -> str:
        return f"Passed over {self.name}, which repeats step {self.step}."


def saves_of(run: Location) -> list[Save]:
    """Oldest first. Backups and leftovers, such as `restore_backup.pt`, are not among them."""
    found = [each for each in find_candidates(run) if each.generation is Generation.PRIMARY]
    found = [each for each in found if each.source or each.is_wrapped]  # not a `latest` that leads nowhere
    if not found:
        absent = Problem("not-found", "no such file or folder", str(run))
        raise CkptError.of([no_checkpoint(run) if run.is_folder() else absent])
    homes = dict.fromkeys(
        each.source.save_folder if each.source and not each.is_wrapped else each.path.parent for each in found
    )
    if len(homes) > 1:
        message = f"holds checkpoints in several folders, which may be different experiments: {some_of(homes)}"
        raise CkptError("several-runs", message, run, "Give the folder of one.")
    _refuse_several_series(found, run)
    positions = {each: position_of(each) for each in found}
    by_epoch = goes_by_epoch(positions)
    return [_save(each, positions[each], by_epoch) for each in reversed(newest_first(positions))]


def _save(candidate: Candidate, position: Position, by_epoch: bool) -> Save:
    step, epoch = position.step, position.epoch
    first, second = (epoch, step or 0) if by_epoch else (step, 0)
    return Save(candidate, step, epoch, None if first is None else (first, second))


def _refuse_several_series(found: Sequence[Candidate], run: Location) -> None:
    """Such as `model_100.pt` beside `ema_100.pt`. Only their names tell that they are not one model's steps."""
    names = [each.name for each in found if each.standing is Standing.LOOSE and not _ALIAS.search(each.name)]
    series = dict.fromkeys(_NUMBER.sub("*", name) for name in names)
    if len(series) > 1:
        message = f"holds files of several series, which may be different models: {some_of(series)}"
        raise CkptError("several-runs", message, run, "Move each series into a folder of its own.")


def one_for_each_step(saves: Sequence[Save]) -> list[Save]:
    """`last.ckpt`, a tag called `best` and Trainer's final tag repeat a step. The one that is named after it stands."""

    def preference(save: Save) -> tuple[bool, bool, bool]:
        return step_in_name(save.name) == save.step, save.candidate.is_wrapped, save.name != LIGHTNING_LAST

    standing = {save.point: save for save in sorted(saves, key=preference)}
    return [save for save in saves if save.step is None or standing[save.point] is save]


def unfinished_among(some: Sequence[Save], saves: Sequence[Save], options: ReadOptions) -> list[Save]:
    """Those that a trainer seems to be writing."""
    files = {save.candidate: files_of(save.candidate) for save in saves}
    doubtful = (save for save in some if looks_unfinished(save.candidate, True, files))
    return [
        save
        for save in doubtful
        if looks_unfinished(save.candidate, status_of(save.candidate, options).state is State.DAMAGED, files)
    ]


def identity_of(source: Source) -> str:
    """Changes when a trainer saves there again, and not when `prune` slims it."""
    is_slimmed = source.location.is_folder() and slimmed.left_to_remove(source) is not None
    file = slimmed.file_of(source) if is_slimmed else source.location
    if file.is_file() and (original := read_metadata(file.open()).get(ORIGINAL)):
        return original
    files = slimmed.files_of_layout(source) if source.location.is_folder() else source.location.files()
    return hashlib.sha256(repr(sorted(slimmed.stamps(files).items())).encode()).hexdigest()[:32]
