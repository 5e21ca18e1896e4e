"""The one judge of a save: by its listing, its headers, or its data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpt_cli.core.errors import (
    CkptError,
    DamagedError,
    Problem,
    UnreachableError,
    UnsupportedError,
    if_readable,
    some_of,
)
from ckpt_cli.core.health.finite import not_finite
from ckpt_cli.core.health.spot_check import mixed_saves, spot_check
from ckpt_cli.core.health.verify import verify
from ckpt_cli.core.health.zeroed import zeroed_files
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry as layouts
from ckpt_cli.core.layouts.files import ENTRY_POINTS
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.nested import EVERY_MODEL
from ckpt_cli.core.layouts.options import FOR_RESUME, ReadOptions
from ckpt_cli.core.layouts.sources import file_source
from ckpt_cli.core.runs import state_files
from ckpt_cli.core.runs.health import Depth, Health
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.stream.engine import StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.trainer import FileRole

_MODEL_FILE_ONLY = ReadOptions(merge_tensor_parallel=False, without_masters=True)
_NOT_A_CHECKPOINT = ("no-weights", "optimizer-file", "torchscript")
_DIFFERING = "masters-differ-from-copy"


def judge(save: Save, depth: Depth, stream: StreamOptions | None = None, table: Checkpoint | None = None) -> Health:
    """`stream` is for `Depth.DATA`. `table` is the main model, if the caller has opened all of its files."""
    return _Judge(save, depth, stream or StreamOptions()).verdict(table)


def judge_model(save: Save, table: Checkpoint, depth: Depth) -> Health:
    """One open model of a save, without what lies beside it."""
    return _Judge(save, depth, StreamOptions()).of_table(table)


def judge_for_list(save: Save, also: Sequence[Location] = (), table: Checkpoint | None = None) -> Health:
    """By its headers. A store that is out of reach raises, so that no list passes that off as the save's state."""
    health = judge(replace(save, also=tuple(also)) if also else save, Depth.HEADERS, table=table)
    if isinstance(health.error, UnreachableError):
        raise health.error
    return health


@dataclass(frozen=True)
class _Judge:
    save: Save
    depth: Depth
    stream: StreamOptions

    def verdict(self, table: Checkpoint | None) -> Health:
        save = self.save
        if save.source is None:
            return Health(save, self.depth, problems=self._troubles, is_unread=save.is_unread)
        if self.depth is Depth.LISTING:
            listed = self._with_troubles(Health(save, self.depth, Level.FULL))
            return state_files.lowered_for_missing(listed, save.lacking(FileRole.CLOSING))
        try:
            health = self._with_troubles(self._main_model(save.source) if table is None else self.of_table(table))
            return health if health.checkpoint is None else self._with_the_rest(health, health.checkpoint)
        except CkptError as error:
            if error.kind in _NOT_A_CHECKPOINT and not save.is_wrapped:
                return Health(save, self.depth, limits=error.problems)
            return Health(save, self.depth, problems=error.problems, is_unread=True, error=error)

    def of_table(self, table: Checkpoint, has_masters: bool = True) -> Health:
        health = Health(self.save, self.depth, Level.FULL, table, warnings=table.warnings)
        if table.is_slimmed:
            limit = Problem("slimmed", "was slimmed to its weights", str(self.save.path))
            health = replace(health.lowered(Level.WEIGHTS, limits=[limit]), trainer_can_load=False)
        if table.problems:
            level = Level.NO_OPTIMIZER if table.run.has_lost_only_optimizer else Level.WEIGHTS
            can_load = table.run.is_torch and not table.run.has_lost_weight_files
            health = replace(health.lowered(level, table.problems), trainer_can_load=can_load)
        hollow = [name for name, entry in table.absent.items() if entry.is_hollow]
        if hollow and table.tag is None:
            message = f"holds empty placeholders in place of weights, as ZeRO-3 leaves them: {some_of(hollow)}"
            return self._lost([Problem("hollow", message, str(table.location))])
        if self.depth >= Depth.SAMPLES and (zeroed := zeroed_files(table)):
            return self._lost(zeroed)
        if self.depth is Depth.DATA:
            health, differing = self._verified(health, table)
        elif self.depth is Depth.SAMPLES or not layouts.layout_of(table).counts_agree(table):
            differing = spot_check(table)
        else:
            return health
        if health.checkpoint is None or not has_masters:
            return health
        mixed, doubts = mixed_saves(table, differing)
        return self._lost(mixed) if mixed else replace(health, warnings=[*health.warnings, *doubts])

    @property
    def _troubles(self) -> list[Problem]:
        return [self.save.trouble] if self.save.trouble else []

    def _with_troubles(self, health: Health) -> Health:
        """What the listing showed beside the main model: that another is damaged, or that its tag is gone."""
        troubles = self._troubles
        gone = [each for each in troubles if each.kind == "bad-latest"]
        problems = [*troubles, *health.problems]
        return replace(health, problems=problems, beside_weights=troubles, absences=[*gone, *health.absences])

    def _lost(self, problems: Sequence[Problem]) -> Health:
        return Health(self.save, self.depth, problems=problems)

    def _main_model(self, source: Source) -> Health:
        """The best of: all of it, its masters, its model file, and the weights that were exported beside it."""
        health = self._of_source(source, FOR_RESUME)
        if health.checkpoint is not None or not source.is_tag:
            return health
        is_partly_here = not self.save.also and any(each.kind.startswith("missing-") for each in health.problems)
        if is_partly_here and (reason := source.layout.why_unchecked(source)):
            raise UnsupportedError.of([reason])
        fallbacks = [(source, _MODEL_FILE_ONLY)]
        if exported := next((name for name in ENTRY_POINTS if name in self.save.names), None):
            fallbacks.append((file_source(self.save.path / exported), FOR_RESUME))
        for other, options in fallbacks:
            try:
                lesser = self._of_source(other, options)
            except CkptError as error:
                if error.kind != "usage":  # at stage 3, the model files hold no weights
                    raise
                continue
            if lesser.checkpoint is not None and not lesser.problems:
                return replace(
                    lesser,
                    level=Level.WEIGHTS,
                    problems=health.problems,
                    absences=health.problems if self._has_lost_every_shard(source, health.problems) else (),
                    without_masters=options.without_masters,
                )
        return health

    def _has_lost_every_shard(self, source: Source, problems: Sequence[Problem]) -> bool:
        """Only then does the layout give a reader the model file's weights unasked."""
        if all(each.kind == "missing-rank" for each in problems):
            with if_readable():
                open_source(source, replace(FOR_RESUME, also=self.save.also, for_resume=False))
                return True
        return False

    def _of_source(self, source: Source, options: ReadOptions) -> Health:
        try:
            table = _open(source, replace(options, also=self.save.also if source.is_tag else ()))
            return self.of_table(table, has_masters=not options.without_masters)
        except DamagedError as error:
            return self._lost(error.problems)

    def _verified(self, health: Health, table: Checkpoint) -> tuple[Health, list[Problem]]:
        """After reading every byte; and where the masters differ from the model's own copy."""
        checked = verify(table, self.stream, for_resume=True)
        damage = [each for each in checked.problems if each.kind != _DIFFERING]
        health = replace(health, unchecked=checked.not_checkable)
        if any(each.kind != "optimizer-nan" for each in damage):
            # Without its files, a table is checked only where its weights lie.
            checked = verify(replace(table, files=()), self.stream)
            if any(each.kind != _DIFFERING for each in checked.problems):
                return self._lost(damage), []
        if damage:
            # Without ZeRO, `load_optimizer_states=False` leaves stale masters; `load_module_only` does not.
            health = health.lowered(Level.NO_OPTIMIZER if table.run.zero_stage > 0 else Level.WEIGHTS, damage)
        if checked.non_finite:
            return self._lost([*damage, not_finite(checked.non_finite, table.location)]), []
        return health, [each for each in checked.problems if each.kind == _DIFFERING]

    def _with_the_rest(self, health: Health, table: Checkpoint) -> Health:
        """Lowers the level for whatever a resume needs besides the weights, and lacks."""
        save = self.save
        if not table.is_slimmed:
            health = state_files.lowered_for_missing(health, state_files.missing_files(save, table))
            health = state_files.lowered_for_damage(health, table, self.stream if self.depth is Depth.DATA else None)
            health = state_files.lowered_for_old_optimizer(health)
        for source in save.other_models:
            other = self._of_source(source, FOR_RESUME)
            health = health.lowered_beside(other.level or Level.PARTIAL, other.problems)
        if not state_files.has_optimizer(save, table):
            limit = Problem("no-optimizer-state", "was saved without an optimizer's state", str(save.path))
            if health.level is Level.FULL:
                return health.lowered(Level.WEIGHTS, limits=[limit])
            return health.lowered(Level.WEIGHTS) if health.has_optimizer else health
        if health.level is not Level.FULL:
            return health
        if state_files.lacks_scheduler(save, table):
            limit = Problem("no-scheduler-state", "holds no state of the run's scheduler", str(save.path))
            return health.lowered(Level.NO_SCHEDULER, limits=[limit])
        warnings = [each for trainer in save.trainers for each in trainer.file_warnings(save.path, save.names)]
        return replace(health, warnings=[*health.warnings, *warnings])


def _open(source: Source, options: ReadOptions) -> Checkpoint:
    try:
        return open_source(source, options)
    except CkptError as error:
        if error.kind == "not-a-checkpoint":  # its name says that it was meant to be one
            raise DamagedError("corrupt", error.message, error.path) from None
        if error.kind != "ambiguous-key" or source.layout is not layouts.FILES:
            raise
        # Several models, such as a generator and a critic, resume together.
        return open_source(source, replace(options, key=EVERY_MODEL))
