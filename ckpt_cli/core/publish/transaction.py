"""The one way in which files appear on a disk, or replace others: a lock, a work folder, and synced renames.

Everything is first made in `work`. What is still there at the end, or was left by a killed run, is cleared.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.audience import Audience, restrict
from ckpt_cli.core.io.retry import io_error, retrying
from ckpt_cli.core.io.system import exchange, sync_folder

if TYPE_CHECKING:
    from filelock import BaseFileLock

SUFFIX = ".ckpt-partial"
REPLACED = "replaced-by-ckpt"
_LONGEST_NAME = 55  # characters, of up to 4 bytes each, which leaves room for a digest within the usual 255


class Transaction:
    def __init__(
        self,
        target: Path,
        inside: bool = False,
        fsync: bool = True,
        retry: Callable[[Callable[[], object]], object] = retrying,
        shown_as: object = None,
    ) -> None:
        """`inside` is for a target folder that exists, whose parent may be read-only or on another disk.

        `retry` runs each step. Once begun, the methods raise `OSError` as it comes.
        """
        self.target, self.fsync, self._retry = target, fsync, retry
        self._shown_as = shown_as or target
        name = target.name
        if len(name) > _LONGEST_NAME:
            name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
        self.root = target / SUFFIX if inside else target.parent / f".{name}{SUFFIX}"
        self._other_root = target.parent / f".{name}{SUFFIX}" if inside else target / SUFFIX
        self._is_inside = inside
        self.work = self.root / "new"
        self._lock: BaseFileLock | None = None
        self._made: list[Path] = []

    def __enter__(self) -> Transaction:
        # A run that was killed, or is running, may have found the target otherwise, and chosen the other place.
        if os.path.isdir(self._other_root):
            Transaction(self.target, not self._is_inside)._begin().__exit__()
        return self._begin()

    def _begin(self) -> Transaction:
        try:
            self._made = [folder for folder in self.root.parents if not folder.exists()]
            # A run that is just ending removes the folder in which this one is making its lock.
            retrying(self._acquire, lambda error: isinstance(error, FileNotFoundError | FileExistsError), 3)
            self.clear()
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                raise io_error(error, "write", self.target) from error
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                self._clear()
                # While it is held, so that no other run can own the file that goes.
                (self.root / "lock").unlink()
            self._lock.release()
            self._lock = None
        for folder in (self.root, *self._made):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def clear(self) -> None:
        """Empty `work`, and free the space of what was discarded."""
        self._clear()
        self.work.mkdir()
        _keep_private(self.work, like=self.target)

    def write(self, name: str, content: bytes) -> Path:
        """A small file in `work`."""
        self._retry(lambda: self._synced(self.work / name, "wb", content))
        return self.work / name

    def sync(self, path: Path) -> None:
        """Make durable what other code wrote: a file, or a folder with all that it holds."""
        if not path.is_dir():
            self._synced(path, "rb+")
            return
        for inner in path.iterdir():
            self.sync(inner)
        self.sync_folders([path])

    def sync_folders(self, folders: Iterable[Path]) -> None:
        for folder in dict.fromkeys(folders) if self.fsync else ():
            self._retry(lambda folder=folder: sync_folder(folder))  # type: ignore[misc]

    def move(self, source: Path, target: Path, may_replace: bool = True) -> None:
        """One rename, which is on the disk before this returns."""
        if not may_replace and os.path.lexists(target):
            raise CkptError("exists", "appeared while ckpt was at work", target, "Run this again.")
        self.move_all({source: target})

    def move_all(self, moves: Mapping[Path, Path]) -> None:
        """Renames that need to reach the disk in no order."""
        for source, target in moves.items():
            if not target.parent.is_dir():
                target.parent.mkdir(parents=True)
            _keep_private(source, like=target)
            self._retry(lambda source=source, target=target: os.replace(source, target))  # type: ignore[misc]
        left = (source.parent for source in moves if not source.is_relative_to(self.root))
        self.sync_folders([*(each.parent for each in moves.values() if not each.is_relative_to(self.root)), *left])

    def discard(self, paths: Iterable[Path]) -> None:
        """Each goes in one step, in this order. Those that are absent are passed over."""
        trash = self.root / "old"
        first = len(os.listdir(trash)) if trash.is_dir() else 0
        self.move_all({path: trash / str(n) for n, path in enumerate(filter(os.path.lexists, paths), first)})

    def link(self, source: Path, target: Path) -> None:
        """A second name for a file, which leaves no moment without the first."""

        def link() -> None:
            target.unlink(missing_ok=True)
            try:
                os.link(os.path.realpath(source), target)
            except OSError:  # a mount without hard links
                target.touch(0o600)  # the source's mode comes only after its bytes
                shutil.copy2(source, target)
                self.sync(target)

        self._retry(link)

    def swap(self, new: Path, place: Path) -> None:
        """Put a file or a folder in the place of another: in one step, wherever the system can."""
        if not (place.is_dir() and os.listdir(place)):
            self.move(new, place)
        elif exchange(new, place):
            self.sync_folders([place.parent])
        else:
            self.replace_in_turn(place.parent, [place.name], {new: place.name})

    def replace_in_turn(self, folder: Path, old: Sequence[str], new: Mapping[Path, str]) -> None:
        """All that is old leaves before anything new comes. A kill leaves the old in a folder that no run clears."""
        aside = next(path for n in count(1) if not os.path.lexists(path := folder / f"{REPLACED}-{n}"))
        moves = [(folder / name, aside / name) for name in old] + [(path, folder / name) for path, name in new.items()]
        begun = []
        try:
            aside.mkdir()
            for source, target in moves:
                begun.append((source, target))
                self.move(source, target)
        except BaseException:
            with contextlib.suppress(OSError):
                for source, target in reversed(begun):
                    if not os.path.lexists(source):
                        os.replace(target, source)
                aside.rmdir()
            raise
        self.discard([aside])

    def will_add(self, names: Sequence[str], until_moved: str) -> None:
        """Note files about to appear in the target, which are litter while `until_moved` is still in `work`."""
        if self._is_inside:
            (self.root / "journal.new").write_text(json.dumps({"added": list(names), "until_moved": until_moved}))
            os.replace(self.root / "journal.new", self.root / "journal")

    def _synced(self, path: Path, mode: str, content: bytes = b"") -> None:
        with open(path, mode) as file:
            file.write(content)
            file.flush()
            if self.fsync:
                os.fsync(file.fileno())

    def _clear(self) -> None:
        journal = self.root / "journal"
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            noted = json.loads(journal.read_text())
            if (self.work / noted["until_moved"]).exists():
                for name in noted["added"]:
                    if ".." not in Path(name).parts and not Path(name).is_absolute():
                        (self.root.parent / name).unlink(missing_ok=True)
        journal.unlink(missing_ok=True)
        for left in self.root.iterdir():
            if left.is_dir() and not left.is_symlink():
                shutil.rmtree(left)
            elif left.name != "lock":
                left.unlink()

    def _acquire(self) -> None:
        from filelock import FileLock, Timeout  # only runs that write need it

        if self.root.is_symlink():
            raise CkptError("unsafe-path", "should be our own work folder, but is a link", self.root, "Remove it.")
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = FileLock(self.root / "lock", thread_local=False).acquire(blocking=False).lock
        except Timeout:
            hint = f"Wait for it to finish, or choose another output. If none is running, remove {self.root}."
            raise CkptError("target-busy", "is being written by another run of ckpt", self._shown_as, hint) from None


def _keep_private(new: Path, like: Path) -> None:
    """What replaces a private file is private, as it would be if it were written over that file."""
    if os.path.isfile(like) and not new.is_symlink():
        restrict(new, Audience.of(like.stat()))
