"""Plans how a whole checkpoint folder replaces what lies on a disk. A loader never finds a mix of the two."""

from __future__ import annotations

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.numbering import without_numbers
from ckpt_cli.core.publish.guards import exists_error
from ckpt_cli.core.publish.plan import WHOLE, CommitPlan
from ckpt_cli.core.publish.transaction import SUFFIX
from ckpt_cli.core.trainers.registry import (
    POINTER_FILES,
    TAGGED,
    claiming,
    is_random_state,
    is_save_file,
    role_by,
    role_of,
)
from ckpt_cli.core.trainers.trainer import FileRole

MayReplace = Callable[[Collection[str], Collection[str]], object]
"""Is given the paths of the output's files, and of the old ones that would go without a successor. May raise."""

_INDEXES = re.compile(r".*\.index\.json|\.metadata")
_COMPARED_NBYTES = 64 << 20


def publish_order(name: str) -> int:
    """A sort key by which the files that a loader opens first appear last."""
    if name in POINTER_FILES:
        return 2
    return 1 if _INDEXES.fullmatch(name) or role_of(name) is FileRole.CLOSING else 0


class _LeftOver(NamedTuple):
    """The old names in one folder that the output lacks."""

    stale: list[str]
    """They must go with their save."""
    staying: list[str]


class TreeTarget:
    """With `force`, old files of the same name or of the same save are replaced, and everything else stays."""

    is_folder = True

    def __init__(
        self, location: Location, sizes: Sequence[tuple[str, int]], force: bool, may_replace: MayReplace
    ) -> None:
        self._location, self._force, self._may_replace = location, force, may_replace
        self.path, self.nbytes = location.real_path(), sum(nbytes for _, nbytes in sizes)
        self._new: defaultdict[Path, set[str]] = defaultdict(set)
        """The names in each folder of the output."""
        for name in (Path(name) for name, _ in sizes):
            for each in (name, *list(name.parents)[:-1]):
                self._new[each.parent].add(each.name)
        self._top, self._files = self._new[Path()], [name for name, _ in sizes]

    def holds_work(self) -> bool:
        return self.path.is_dir() and not self._is_replaceable()

    def require_place(self) -> None:
        if not (old := self._old(Path())):
            return
        if not self._force:
            raise exists_error(self._location, old)
        for folder, names in self._new.items():
            old = self._old(folder)
            for name in names.intersection(old):
                place, is_folder = self.path / folder / name, folder / name in self._new
                if place.is_dir() != is_folder or (is_folder and place.is_symlink()):
                    message = f"is in the way of the output's {'folder' if is_folder else 'file'} of that name"
                    raise CkptError("exists", message, place, "Move it away, or choose another output.")
            # A tag and the framework's state beside it are one save, so neither may be changed without the other.
            states = [name for name in old if role_of(name) is FileRole.CLOSING]
            staying = self._left_over(folder).staying
            others = [name for name in staying if registry.TAGS.holds(self._old(folder / name))]
            if states and (others or not any(map(is_save_file, names))):
                held = some_of(others or [name for name in old if is_save_file(name)])
                message = f"holds another checkpoint, {held}, which needs the {states[0]} that is here"
                raise CkptError("exists", message, self.path / folder, "Remove it first, or choose another output.")
        self._may_replace(
            self._files, [str(folder / name) for folder in self._new for name in self._left_over(folder).stale]
        )

    def _old(self, folder: Path) -> list[str]:
        path = self.path / folder
        return sorted(set(os.listdir(path)) - {SUFFIX}) if os.path.isdir(path) and os.access(path, os.R_OK) else []

    def _left_over(self, folder: Path) -> _LeftOver:
        new = self._new[folder]
        layout, is_save = registry.layout_in(new), any(map(is_save_file, new))
        renamed, trainers = self._renamed_part(folder), claiming(folder.name, True, new)

        def is_stale(name: str) -> bool:
            if role_by(trainers, name) is FileRole.STATE and layout is not None:  # that of a rank that is gone
                return True
            is_layouts = layout is not None and (layout.owns(name) or layout.is_inner(name))
            return is_layouts or name == renamed or (is_save and (is_save_file(name) or name in TAGGED.tag_pointers))

        lacking = [name for name in self._old(folder) if name not in new]
        return _LeftOver(list(filter(is_stale, lacking)), [name for name in lacking if not is_stale(name)])

    def _renamed_part(self, folder: Path) -> str | None:
        """The old save's one folder that is named by its step, as a tag is, if the new save has its successor."""
        new = self._new[folder]
        inner = {without_numbers(name) for name in new if folder / name in self._new}
        if all(name in TAGGED.tag_pointers or folder / name in self._new for name in new):
            return None  # tags with no trainer's files around them lie side by side
        alike = [name for name in self._old(folder) if without_numbers(name) in inner]
        if len(alike) != 1 or alike[0] in new or (self.path / folder / alike[0]).is_symlink():
            return None
        is_closed = any(role_of(name) is FileRole.CLOSING for name in self._old(folder))
        if not is_closed and registry.TAGS.holds(self._old(folder / alike[0])):
            return None  # without a trainer's state beside it, a tag is a save of its own
        files = Location(str(self.path / folder / alike[0])).files()
        layout = registry.layout_in(files)
        return alike[0] if layout is not None and all(map(layout.owns_below, files)) else None

    def _is_replaceable(self) -> bool:
        """Whether the folder itself can be swapped: nothing in it stays, and nobody is known to stand in it."""
        path = self.path
        return not path.exists() or not (
            self._left_over(Path()).staying
            or os.path.ismount(path)
            or not os.access(path.parent, os.W_OK)
            or Path.cwd().is_relative_to(path)
        )

    def plan(self, work: Path) -> CommitPlan:
        inner = [folder for folder in self._new if folder != Path()]
        kept = [str(folder / name) for folder in inner for name in self._left_over(folder).staying]
        if not work.is_relative_to(self.path) and self._is_replaceable():
            return CommitPlan(kept=kept, switched=[WHOLE], replaces_folders=True)
        changed = [name for name in self._top if not _is_same(work / name, self.path / name)]
        changed.sort(key=publish_order)
        old = [name for name in changed if os.path.lexists(self.path / name)]
        stale = self._left_over(Path()).stale
        # A pointer to a tag, and the random state of a rank that is gone, make no mix of two saves.
        steps = sum(name not in TAGGED.tag_pointers for name in old) + sum(not is_random_state(name) for name in stale)
        if steps > 1:
            return CommitPlan(kept=kept, set_aside=[*stale, *old][::-1], switched=changed)
        return CommitPlan(kept=kept, switched=changed, replaces_folders=True, stale=stale)


def _is_same(new: Path, old: Path) -> bool:
    """A link is no copy: what it leads to may be removed."""
    is_small_file = new.is_file() and old.is_file() and new.stat().st_size <= _COMPARED_NBYTES
    return is_small_file and not old.is_symlink() and filecmp.cmp(new, old, shallow=False)
