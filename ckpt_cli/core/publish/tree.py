"""Publishes a whole checkpoint folder. A loader finds the old checkpoint or the new, never a mix of them."""

from __future__ import annotations

import filecmp
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.publish.guards import exists_error
from ckpt_cli.core.publish.local import LocalTarget
from ckpt_cli.core.publish.transaction import SUFFIX, Transaction
from ckpt_cli.core.trainers.registry import TAGGED, is_random_state, is_save_file, role_of
from ckpt_cli.core.trainers.trainer import FileRole

MayReplace = Callable[[Collection[str], Collection[str]], object]
"""Is given the paths of the output's files, and of the old ones that would go without a successor. May raise."""

_INDEXES = re.compile(r".*\.index\.json|\.metadata")
_COMPARED_NBYTES = 64 << 20


def turn(name: str) -> int:
    """What a loader opens first appears last."""
    return (
        2 if name in TAGGED.tag_pointers else 1 if _INDEXES.fullmatch(name) or role_of(name) is FileRole.CLOSING else 0
    )


class TreeTarget(LocalTarget):
    """With `force`, old files of the same name or of the same save are replaced, and everything else stays."""

    def __init__(
        self, location: Location, sizes: Sequence[tuple[str, int]], force: bool, fsync: bool, may_replace: MayReplace
    ) -> None:
        self._path, self._force, self._may_replace = location.real_path(), force, may_replace
        self._new: defaultdict[Path, set[str]] = defaultdict(set)
        """The names in each folder of the output."""
        for name in (Path(name) for name, _ in sizes):
            for each in (name, *list(name.parents)[:-1]):
                self._new[each.parent].add(each.name)
        self._top, self._files = self._new[Path()], [name for name, _ in sizes]
        transaction = Transaction(self._path, self._path.is_dir() and not self._is_replaceable(), fsync)
        super().__init__(location, transaction, sum(nbytes for _, nbytes in sizes), is_folder=True)

    def _require_place(self) -> None:
        super()._require_place()
        if not (old := self._old(Path())):
            return
        if not self._force:
            raise exists_error(self._location, old)
        for folder, names in self._new.items():
            old = self._old(folder)
            for name in names.intersection(old):
                place, is_folder = self._path / folder / name, folder / name in self._new
                if place.is_dir() != is_folder or (is_folder and place.is_symlink()):
                    message = f"is in the way of the output's {'folder' if is_folder else 'file'} of that name"
                    raise CkptError("exists", message, place, "Move it away, or choose another output.")
            # A tag and the framework's state beside it are one save, so neither may be changed without the other.
            states = [name for name in old if role_of(name) is FileRole.CLOSING]
            others = [name for name in old if name not in names and registry.TAGS.holds(self._old(folder / name))]
            if states and (others or not any(map(is_save_file, names))):
                held = some_of(others or [name for name in old if is_save_file(name)])
                message = f"holds another checkpoint, {held}, which needs the {states[0]} that is here"
                raise CkptError("exists", message, self._path / folder, "Remove it first, or choose another output.")
        self._may_replace(
            self._files, [str(folder / name) for folder in self._new for name in self._left_over(folder)[0]]
        )

    def _old(self, folder: Path) -> list[str]:
        path = self._path / folder
        return sorted(set(os.listdir(path)) - {SUFFIX}) if os.path.isdir(path) and os.access(path, os.R_OK) else []

    def _left_over(self, folder: Path) -> tuple[list[str], list[str]]:
        """Of the old names that the output lacks: those that must go with their save, and those that stay."""
        new = self._new[folder]
        layout, is_save = registry.layout_in(new), any(map(is_save_file, new))

        def is_stale(name: str) -> bool:
            is_layouts = layout is not None and (layout.owns(name) or layout.is_inner(name))
            return is_layouts or (is_save and (is_save_file(name) or name in TAGGED.tag_pointers))

        lacking = [name for name in self._old(folder) if name not in new]
        return list(filter(is_stale, lacking)), [name for name in lacking if not is_stale(name)]

    def _is_replaceable(self) -> bool:
        """Whether the folder itself can be swapped: nothing in it stays, and nobody is known to stand in it."""
        path = self._path
        return not path.exists() or not (
            self._left_over(Path())[1]
            or os.path.ismount(path)
            or not os.access(path.parent, os.W_OK)
            or Path.cwd().is_relative_to(path)
        )

    def _move_in(self) -> None:
        work, transaction = self._work, self._transaction
        for folder in self._new:
            for name in self._left_over(folder)[1] if folder != Path() else ():
                self._keep(self._path / folder / name, work / folder / name)
        transaction.sync_folders(work / folder for folder in self._new)
        if not work.is_relative_to(self._path) and self._is_replaceable():
            if self._path.exists():
                shutil.copymode(self._path, work)
            transaction.swap(work, self._path)
            return
        names = sorted((name for name in self._top if not _is_same(work / name, self._path / name)), key=turn)
        replaced = [name for name in names if os.path.lexists(self._path / name) and name not in TAGGED.tag_pointers]
        stale = self._left_over(Path())[0]
        if len(replaced) + sum(not is_random_state(name) for name in stale) > 1:
            old = [name for name in (*stale, *names) if os.path.lexists(self._path / name)]
            transaction.replace_in_turn(self._path, old[::-1], {work / name: name for name in names})
            return
        for name in names:
            transaction.swap(work / name, self._path / name)
        transaction.discard(self._path / name for name in stale)

    def _keep(self, source: Path, target: Path) -> None:
        """Give the new folder something of the user's that lies in the folder that it replaces."""
        if source.is_symlink():
            target.symlink_to(os.readlink(source))
        elif source.is_dir():
            target.mkdir()
            for inner in source.iterdir():
                self._keep(inner, target / inner.name)
            shutil.copymode(source, target)
        else:
            self._transaction.link(source, target)


def _is_same(new: Path, old: Path) -> bool:
    """A link is no copy: what it leads to may be removed."""
    is_small_file = new.is_file() and old.is_file() and new.stat().st_size <= _COMPARED_NBYTES
    return is_small_file and not old.is_symlink() and filecmp.cmp(new, old, shallow=False)
