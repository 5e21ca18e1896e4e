"""A locked work folder on the target's disk. The next run clears one that a killed run left behind."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.retry import io_error

SUFFIX = ".ckpt-partial"
_LONGEST_NAME = 60  # characters, of up to 4 bytes each, within the usual 255


class Staging:
    """Files are written in `work`, and moved from there into place."""

    def __init__(self, target: Path, inside: bool = False) -> None:
        """`inside` is for a target folder that exists, whose parent may be read-only or on another disk."""
        self.target = target
        self.root = target / SUFFIX if inside else target.parent / f".{target.name[:_LONGEST_NAME]}{SUFFIX}"
        self.work = self.root / "new"
        self._lock = -1
        self._made: list[Path] = []

    def __enter__(self) -> Staging:
        try:
            self._made = [folder for folder in self.root.parents if not folder.exists()]
            self._acquire()
            self._clear()
            self.work.mkdir()
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                raise io_error(error, "write", self.target) from error
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock >= 0:
            with contextlib.suppress(OSError):
                self._clear()
            if sys.platform != "win32":  # there, an open file cannot be removed
                (self.root / "lock").unlink(missing_ok=True)
            os.close(self._lock)
            self._lock = -1
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    (self.root / "lock").unlink()
        for folder in (self.root, *self._made):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def will_add(self, names: Sequence[str], until_moved: str) -> None:
        """Note files about to appear beside `root`, which are litter while `until_moved` is still in `work`."""
        (self.root / "journal.new").write_text(json.dumps({"added": list(names), "until_moved": until_moved}))
        os.replace(self.root / "journal.new", self.root / "journal")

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
        path = self.root / "lock"
        while True:
            if self.root.is_symlink():
                raise CkptError("unsafe-path", "should be our own work folder, but is a link", self.root, "Remove it.")
            self.root.mkdir(parents=True, exist_ok=True)
            try:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            except FileNotFoundError:  # a run that was finishing removed the folder
                continue
            if not _try_lock(descriptor):
                os.close(descriptor)
                hint = f"Wait for it to finish, or choose another output. If none is running, remove {self.root}."
                raise CkptError("target-busy", "is being written by another run of ckpt", self.target, hint)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    self._lock = descriptor
                    return
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    """The operating system frees the lock when its holder dies, however that happens."""
    if sys.platform == "win32":
        import msvcrt

        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except OSError:
            return False
        return True
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP) and _claim(descriptor)
    return True


def _claim(descriptor: int) -> bool:
    """For mounts without locks, such as some Lustre ones: the file names its owner."""
    host, _, process = os.read(descriptor, 512).decode(errors="replace").rpartition(" ")
    if process.isdecimal():
        if host != socket.gethostname():
            return False
        try:
            os.kill(int(process), 0)  # signal 0 only asks whether it exists
        except ProcessLookupError:
            pass
        except PermissionError:
            return False
        else:
            return False
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, f"{socket.gethostname()} {os.getpid()}".encode(), 0)
    return True
