"""A run as its saves in order, for the commands that work on all of them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence

from ckpt_cli.core.containers.metadata import ORIGINAL, read_metadata
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import slimmed
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.numbering import step_in_name, without_numbers
from ckpt_cli.core.runs.in_progress import is_being_written, may_be_open
from ckpt_cli.core.runs.judge import judge_for_list
from ckpt_cli.core.runs.order import is_alias, oldest_first, points_of, recorded
from ckpt_cli.core.runs.save import Save, Standing
from ckpt_cli.core.runs.scan import no_checkpoint, resume_points
from ckpt_cli.core.trainers.registry import TRAINERS
from ckpt_cli.core.trainers.trainer import Generation

_ALIAS = re.compile(r"best|last|latest|final", re.IGNORECASE)


def saves_of(run: Location) -> list[Save]:
    """Oldest first. Backups and leftovers, such as `restore_backup.pt`, are not among them."""
    saves = [save for save in resume_points(run) if save.generation is Generation.PRIMARY]
    saves = [save for save in saves if save.source or save.is_wrapped]  # not a pointer that leads nowhere
    saves = [save for save in saves if not any(each.is_interim(save.name) for each in TRAINERS)] or saves
    if not saves:
        raise CkptError.of([no_checkpoint(run)])
    if len(homes := dict.fromkeys(save.home for save in saves)) > 1:
        message = f"holds checkpoints in several folders, which may be different experiments: {some_of(homes)}"
        raise CkptError("several-runs", message, run, "Give the folder of one.")
    _refuse_several_series(saves, run)
    return oldest_first(recorded(saves))


def _refuse_several_series(saves: Sequence[Save], run: Location) -> None:
    """Such as `model_100.pt` beside `ema_100.pt`. Only their names tell that they are not one model's steps."""
    names = [save.name for save in saves if save.standing is Standing.LOOSE and not _ALIAS.search(save.name)]
    series = dict.fromkeys(map(without_numbers, names))
    if len(series) > 1:
        message = f"holds files of several series, which may be different models: {some_of(series)}"
        raise CkptError("several-runs", message, run, "Move each series into a folder of its own.")


def one_for_each_step(saves: Sequence[Save]) -> list[Save]:
    """`last.ckpt`, a tag called `best` and a trainer's final tag repeat a step. The one named after the step stands."""

    def preference(save: Save) -> tuple[bool, bool, bool]:
        return step_in_name(save.name) == save.step, save.is_wrapped, not is_alias(save)

    points = points_of(saves)
    standing = {points[save]: save for save in sorted(saves, key=preference)}
    return [save for save in saves if save.step is None or standing[points[save]] is save]


def repeat_note(save: Save) -> str:
    return f"Passed over {save.name}, which repeats step {save.step}."


def unfinished_among(some: Sequence[Save], saves: Sequence[Save], options: ReadOptions) -> list[Save]:
    """Those that a trainer seems to be writing."""
    files = {save: save.files() for save in saves}
    doubtful = (save for save in some if may_be_open(save, files))
    return [save for save in doubtful if is_being_written(save, judge_for_list(save, options.also).state, files)]


def killed_among(saves: Sequence[Save], options: ReadOptions) -> list[Save]:
    """`saves` are in order. A trainer moves its pointer last, so a save after that one which is not whole has died."""
    pointed = [place for place, save in enumerate(saves) if save.is_latest and save.run_pointer]
    later = saves[pointed[-1] + 1 :] if pointed else []
    return [save for save in later if judge_for_list(save, options.also).is_damaged]


def identity_of(source: Source) -> str:
    """Changes when a trainer saves there again, and not when `prune` slims it."""
    is_slimmed = source.location.is_folder() and slimmed.left_to_remove(source) is not None
    file = slimmed.file_of(source) if is_slimmed else source.location
    if file.is_file() and (original := read_metadata(file.open()).get(ORIGINAL)):
        return original
    files = slimmed.files_of_layout(source) if source.location.is_folder() else source.location.files()
    return hashlib.sha256(repr(sorted(slimmed.stamps(files).items())).encode()).hexdigest()[:32]
