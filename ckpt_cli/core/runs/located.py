"""What a path and `--tag` came to: the save that is meant, and those around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.runs.save import Save, Standing


@dataclass(frozen=True)
class Located:
    root: Location
    pick: Save | None = None
    """None if there is `trouble`, or if only opening the `rivals` can decide."""
    rivals: Sequence[Save] = ()
    trouble: Problem | None = None
    latest: str | None = None
    """The name that a pointer holds."""
    everything: Sequence[Save] = ()
    is_named: bool = False
    """The user named this one, by its path or with --tag."""
    is_model_named: bool = False
    """They named its very tag or file, and not only the folder around it."""
    final: Save | None = None
    """A model that lies beside the run's `checkpoint-N` folders, and that may be meant instead."""
    counted: Sequence[Save] = ()
    """The `step_N` or `epoch_N` folders that lie beside the final model which was picked."""
    notes: Sequence[str] = ()
    warnings: Sequence[Problem] = ()

    @property
    def source(self) -> Source | None:
        return self.pick.source if self.pick else None

    @property
    def choices(self) -> list[Save]:
        """The saves that lie side by side here. One file, or one model's folder, is no list."""
        listed = [save for save in self.everything if save.tag or save.standing is not Standing.LOOSE]
        if len(listed) == 1 and not listed[0].tag and (listed[0].path == self.root or not listed[0].is_wrapped):
            return []
        return [save for save in listed if save.source or save.is_wrapped]

    def noting(self, note: str) -> Located:
        """The note comes first, as it is about an outer folder than any that is there."""
        return replace(self, notes=[note, *self.notes])


def pointed_name(saves: Sequence[Save]) -> str | None:
    """What the first pointer among them holds. One among tags comes before a run's."""
    of_runs = (save.run_pointer.target for save in saves if save.run_pointer and save.run_pointer.target)
    return next((save.tag_pointer.target for save in saves if save.tag_pointer), next(of_runs, None))
