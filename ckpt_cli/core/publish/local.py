"""Takes the steps of a commit plan on a mounted file system, by renames out of a work folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from ckpt_cli.core.containers.safetensors_file import validate
from ckpt_cli.core.data.pieces import InMemory
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.audience import PUBLIC, Audience, restrict
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.retry import io_error
from ckpt_cli.core.publish.bundle import Bundle, Workers, by_leader
from ckpt_cli.core.publish.guards import exists_error, require_room, require_same_kind
from ckpt_cli.core.publish.plan import WHOLE, CommitPlan, commit, plan_bundle
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.stream.output import NonFinite, OutputFile
from ckpt_cli.core.stream.write_local import write_files

_BRIDGE_INDEX = "bridge.index"
# The memory that the plans of the files in flight may take.
_BATCH_NBYTES = 16 << 20
_NBYTES_PER_PART = 600
# From about 40,000 tensors in one file, the library needs more memory for the header than the whole stream does.
# From its own limit on, it refuses the file at once.
_UNVALIDATED_HEADER_NBYTES = range(4 << 20, 100_000_000)


class LocalTarget(Protocol):
    """What lies where an output is to go. It only looks, and changes nothing."""

    path: Path
    nbytes: int
    is_folder: bool
    """Of the output."""

    def holds_work(self) -> bool:
        """Whether the folder that is there stays, so that the work folder lies inside it."""

    def require_place(self) -> None:
        """Raises if something lies there that may not be replaced."""

    def plan(self, work: Path) -> CommitPlan:
        """For the output that has been written in `work`."""


class BundleTarget:
    """The place of one file, or of the weight files of a model folder."""

    def __init__(self, location: Location, bundle: Bundle, force: bool) -> None:
        self._location, self._bundle, self._force = location, bundle, force
        self.path = Path(os.path.abspath(location.path))
        self.nbytes = sum(file.nbytes for file in bundle.files)
        self.is_folder = bundle.replaces is not None

    def holds_work(self) -> bool:
        return self.is_folder and self.path.is_dir()

    def _old_names(self) -> list[str]:
        pattern = self._bundle.replaces
        return sorted(filter(pattern.fullmatch, os.listdir(self.path))) if pattern and self.path.is_dir() else []

    def require_place(self) -> None:
        if not self._force and (self._old_names() or (not self.is_folder and os.path.lexists(self.path))):
            raise exists_error(self._location, self._old_names())

    def plan(self, work: Path) -> CommitPlan:
        if self.is_folder and not self.path.is_dir():
            return CommitPlan(switched=[WHOLE])
        old_side_files = [file.name for file in self._bundle.side_files if os.path.lexists(self.path / file.name)]
        return plan_bundle(self._bundle, self._old_names(), old_side_files)


class LocalExecutor:
    def __init__(self, location: Location, target: LocalTarget, audience: Audience, fsync: bool) -> None:
        """`audience` is that of the files that have none of their own."""
        self._location, self._target, self._audience = location, target, audience
        self._transaction = Transaction(target.path, target.holds_work(), fsync)
        self._path, self._work = target.path, self._transaction.work

    def _place(self, name: str) -> Path:
        return self._path / name if self._target.is_folder else self._path

    def _require_place(self) -> None:
        if os.path.exists(self._path):
            require_same_kind(self._location, self._path.is_dir(), self._target.is_folder)
        self._target.require_place()

    def check(self) -> int | None:
        self._require_place()
        return require_room(self._path, self._target.nbytes)

    @contextmanager
    def staged(self, workers: Workers) -> Iterator[None]:
        with ExitStack() as stack:

            def begin() -> None:
                stack.enter_context(self._transaction)
                self.check()

            by_leader(workers, begin)
            yield

    def write(self, stream: Stream, files: Iterable[OutputFile]) -> dict[str, NonFinite]:
        if not self._work.is_dir():
            hint = "With --distributed, the output must be on a file system that all workers share, or a URL."
            raise CkptError("not-shared", "the work folder that rank 0 made is not visible here", self._work, hint)
        non_finite: dict[str, NonFinite] = {}
        for batch in _batches(file if file.audience else replace(file, audience=self._audience) for file in files):
            non_finite |= write_files(stream, batch, self._work, self._transaction.fsync)
            for file in batch:
                if file.is_safetensors and file.parts[0].nbytes not in _UNVALIDATED_HEADER_NBYTES:
                    validate(str(self._work / file.name), self._location)
        return non_finite

    def publish(self, workers: Workers) -> None:
        def conclude() -> None:
            try:
                self._require_place()  # it may have changed since we began
                _close_private_folders(self._work)
                commit(self._target.plan(self._work), self)
            except OSError as error:
                raise io_error(error, "write", self._location) from error

        by_leader(workers, conclude)

    def add(self, plan: CommitPlan) -> None:
        transaction = self._transaction
        for name in plan.kept:
            self._keep(self._path / name, self._work / name)
        if plan.bridge_index is not None:
            transaction.write(_BRIDGE_INDEX, plan.bridge_index)
        if litter := [*plan.added, *plan.bridges.values()]:
            transaction.will_add(litter, until_moved=_BRIDGE_INDEX if plan.bridges else plan.switched[0])
        self.replace(plan.added)
        for name, bridge in plan.bridges.items():
            transaction.link(self._work / name, self._path / bridge)
        transaction.sync_folders((self._path / bridge).parent for bridge in plan.bridges.values())

    def _keep(self, source: Path, target: Path) -> None:
        if source.is_symlink():
            target.symlink_to(os.readlink(source))
        elif source.is_dir():
            target.mkdir()
            for inner in source.iterdir():
                self._keep(inner, target / inner.name)
            shutil.copymode(source, target)
        else:
            self._transaction.link(source, target)

    def switch(self, plan: CommitPlan) -> None:
        transaction = self._transaction
        sources = {self._work / (_BRIDGE_INDEX if plan.bridges else name): name for name in plan.switched}
        # The files are on the disk, but their names in a folder that moves whole are not yet.
        transaction.sync_folders(Path(folder) for source in sources for folder, _, _ in os.walk(source))
        if WHOLE in plan.switched and self._path.exists():
            shutil.copymode(self._path, self._work)
        if plan.set_aside:
            transaction.replace_in_turn(self._path, plan.set_aside, sources)
            return
        put = transaction.swap if plan.replaces_folders else transaction.move
        for source, name in sources.items():
            put(source, self._place(name))

    def leave_bridge(self, plan: CommitPlan) -> None:
        self.replace(list(plan.bridges))

    def replace(self, names: Sequence[str]) -> None:
        self._transaction.move_all({self._work / name: self._place(name) for name in names})

    def remove(self, names: Sequence[str]) -> None:
        self._transaction.discard(map(self._place, names))


def _close_private_folders(path: Path) -> Audience:
    """A folder that holds only private files is private too."""
    if not path.is_dir():
        return Audience.of(path.stat())
    inner = {_close_private_folders(each) for each in path.iterdir()}
    widest = max(inner, key=lambda each: (each.is_public, each.group is not None), default=PUBLIC)
    restrict(path, widest)
    return widest


def _batches(files: Iterable[OutputFile]) -> Iterator[list[OutputFile]]:
    batch, held = [], 0
    for file in files:
        batch.append(file)
        held += sum(_NBYTES_PER_PART + (part.nbytes if isinstance(part, InMemory) else 0) for part in file.parts)
        if held >= _BATCH_NBYTES:
            yield batch
            batch, held = [], 0
    yield batch
