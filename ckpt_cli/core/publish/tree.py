"""Publishes a whole checkpoint folder. A loader finds the old checkpoint or the new, never a mix of them."""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path, PurePosixPath

from ckpt_cli.core.data.pieces import InMemory
from ckpt_cli.core.errors import CkptError, UnsupportedError, some_of
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.io.remote import RemoteLocation
from ckpt_cli.core.io.retry import io_error
from ckpt_cli.core.io.system import exchange, sync_folder
from ckpt_cli.core.layouts.deepspeed.tag_files import SWAP_FOLDER, UNIVERSAL_FOLDER, holds_tag_files, is_tag_file
from ckpt_cli.core.publish.bundle import ADAPTER_FILES, MODEL_FILES, Bundle
from ckpt_cli.core.publish.guards import exists_error, refuse_tag_folder, require_room
from ckpt_cli.core.publish.local import move
from ckpt_cli.core.publish.staging import SUFFIX, Staging
from ckpt_cli.core.publish.write import Published, WriteOptions, publish
from ckpt_cli.core.runs.locate import LATEST_FILES
from ckpt_cli.core.stream.engine import Progress, Stream
from ckpt_cli.core.stream.output import NonFinite, OutputFile
from ckpt_cli.core.stream.write_local import write_files

SET_ASIDE = "replaced-by-ckpt"
_INDEXES = re.compile(r".*\.index\.json|\.metadata")
_RANDOM_STATES = re.compile(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl")
# Files that only make sense as a set: a new set replaces all of an old one in the same folder.
_SETS: Sequence[Callable[[str], object]] = (
    is_tag_file,
    MODEL_FILES.fullmatch,
    ADAPTER_FILES.fullmatch,
    _RANDOM_STATES.fullmatch,
    re.compile(r"__\d+_\d+\.distcp").fullmatch,
)
_FRAMEWORK_STATES = ("trainer_state.json", "random_states_0.pkl")
# The memory that the plans of the files in flight may take.
_BATCH_NBYTES = 16 << 20
_NBYTES_PER_PART = 600
_COMPARED_NBYTES = 64 << 20


def publish_tree(
    files: Sequence[OutputFile],
    to: Location,
    inputs: Sequence[File],
    options: WriteOptions,
    approve: Callable[[Published], object] = lambda _: None,
) -> Published:
    """Write `files` as the folder `to`. `approve` sees the outcome before anything is published, and may raise.

    `files` is walked twice and never held whole, so it may make each file when asked for it.
    With `force`, files of the same name or set are replaced, and everything else in `to` stays.
    """
    sizes = [(file.name, file.nbytes) for file in files]
    for name, _ in sizes:
        to.inside(name, to)
    _protect_inputs(to, inputs)
    if isinstance(to, RemoteLocation):
        return _upload(files, to, inputs, options, approve)
    nbytes = sum(size for _, size in sizes)
    target = _Target(to, [name for name, _ in sizes], options)
    try:
        target.check()
        if options.dry_run:
            return Published(require_room(target.path, nbytes))
        with target.staged() as work:
            free_nbytes = require_room(target.path, nbytes)
            non_finite: dict[str, NonFinite] = {}
            # Every byte goes to some file. One that is read twice would have its whole range checked again.
            with Stream(options.stream, any(file.location.is_remote for file in inputs), bridges_gaps=False) as stream:
                stream.progress = _OneTotal(options.stream.progress, nbytes)
                for batch in _batches(files):
                    non_finite |= write_files(stream, batch, work, options.fsync)
                stream.progress = options.stream.progress
            for file in set(inputs) - stream.files:
                file.ensure_unchanged()
            published = Published(free_nbytes, non_finite, sorted({str(file) for file in stream.unchecked}))
            approve(published)
            target.publish(work)
    except OSError as error:
        raise io_error(error, "write", to) from error
    return published


def _protect_inputs(to: Location, inputs: Sequence[File]) -> None:
    def paths(location: Location) -> set[PurePosixPath | Path]:
        """A link in the target is as much an input as the file that it leads to."""
        if location.is_remote:
            return {PurePosixPath(str(location))}
        return {location.real_path(), location.parent.real_path() / location.name}

    refuse_tag_folder(to)
    targets = paths(to)
    for file in inputs:
        if any(path.is_relative_to(target) for path in paths(file.location) for target in targets):
            message = f"holds {file}, which is being read, so the output may not replace it"
            raise CkptError("output-is-input", message, to, "Choose another output.")


def _upload(
    files: Sequence[OutputFile],
    to: RemoteLocation,
    inputs: Sequence[File],
    options: WriteOptions,
    approve: Callable[[Published], object],
) -> Published:
    to.filesystem.invalidate_cache()
    if to.describe() and (to.is_file() or to.listing()):
        message = "is not empty, and a checkpoint at a URL cannot be replaced in one step"
        raise UnsupportedError("exists", message, to, "Choose a new URL, or write to a local folder.")
    # A bundle's first file is published last.
    ordered = sorted(files, key=lambda file: _turn(file.name), reverse=True)
    return publish(Bundle(ordered, replaces=re.compile("|".join(LATEST_FILES))), to, inputs, options, approve)


def _turn(name: str) -> int:
    """What a loader opens first appears last."""
    return 2 if name in LATEST_FILES else 1 if _INDEXES.fullmatch(name) or name in _FRAMEWORK_STATES else 0


def _batches(files: Sequence[OutputFile]) -> Iterator[list[OutputFile]]:
    batch, held = [], 0
    for file in files:
        batch.append(file)
        held += sum(_NBYTES_PER_PART + (part.nbytes if isinstance(part, InMemory) else 0) for part in file.parts)
        if held >= _BATCH_NBYTES:
            yield batch
            batch, held = [], 0
    yield batch


class _OneTotal:
    """Shows the batches as one pass."""

    def __init__(self, progress: Progress, total_nbytes: int) -> None:
        self._progress = progress
        progress.begin("Writing", total_nbytes)

    def begin(self, label: str, total_nbytes: int) -> None:
        pass

    def advance(self, nbytes: int) -> None:
        self._progress.advance(nbytes)


class _Target:
    def __init__(self, location: Location, names: Sequence[str], options: WriteOptions) -> None:
        self.path = location.real_path()
        self._location, self._force, self._fsync = location, options.force, options.fsync
        self._new: defaultdict[Path, set[str]] = defaultdict(set)
        """The names in each folder of the output."""
        for name in map(Path, names):
            for each in (name, *list(name.parents)[:-1]):
                self._new[each.parent].add(each.name)
        self._top = self._new[Path()]

    def check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise CkptError("exists", "is a file, and the output is a folder", self._location, "Choose another output.")
        if (old := self._old(Path())) and not self._force:
            raise exists_error(self._location, old)
        for folder, names in self._new.items():
            old = self._old(folder)
            for name in names.intersection(old):
                place, is_folder = self.path / folder / name, folder / name in self._new
                if place.is_dir() != is_folder or (is_folder and place.is_symlink()):
                    message = f"is in the way of the output's {'folder' if is_folder else 'file'} of that name"
                    raise CkptError("exists", message, place, "Move it away, or choose another output.")
            states = sorted(names.intersection(old, _FRAMEWORK_STATES))
            others = [name for name in old if name not in names and holds_tag_files(self._old(folder / name))]
            if states and others:
                message = f"holds another checkpoint, {some_of(others)}, which needs the {states[0]} that is here"
                raise CkptError("exists", message, self.path / folder, "Remove it first, or choose another output.")

    def _old(self, folder: Path) -> list[str]:
        path = self.path / folder
        return sorted(set(os.listdir(path)) - {SUFFIX}) if os.path.isdir(path) and os.access(path, os.R_OK) else []

    def _left_over(self, folder: Path) -> tuple[list[str], list[str]]:
        """Of the old names that the output lacks: those that must go with their set, and those that stay."""
        new = self._new[folder]
        sets = [is_member for is_member in _SETS if any(map(is_member, new))]
        if is_tag_file in sets:
            sets.append(lambda name: name in (SWAP_FOLDER, UNIVERSAL_FOLDER))
        lacking = [name for name in self._old(folder) if name not in new]
        stale = {name for name in lacking if any(is_member(name) for is_member in sets)}
        return sorted(stale), [name for name in lacking if name not in stale]

    def _is_replaceable(self) -> bool:
        """Whether the folder itself can be swapped: nothing in it stays, and nobody is known to stand in it."""
        path = self.path
        return not path.exists() or not (
            self._left_over(Path())[1]
            or os.path.ismount(path)
            or not os.access(path.parent, os.W_OK)
            or Path.cwd().is_relative_to(path)
        )

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        inside = not self._is_replaceable()
        other = Staging(self.path, inside=not inside)
        if other.root.exists():
            with other:  # left by a killed run, or held by a running one
                pass
        with Staging(self.path, inside) as staging:
            yield staging.work

    def publish(self, work: Path) -> None:
        self.check()  # it may have changed since we began
        for folder in self._new:
            for name in self._left_over(folder)[1] if folder != Path() else ():
                _keep(self.path / folder / name, work / folder / name)
        for folder in self._new:
            self._sync(work / folder)
        if not work.is_relative_to(self.path) and self._is_replaceable():
            if self.path.exists():
                shutil.copymode(self.path, work)
            self._swap(work, self.path, work.parent)
        else:
            self._publish_into_folder(work)

    def _publish_into_folder(self, work: Path) -> None:
        names = sorted((name for name in self._top if not _is_same(work / name, self.path / name)), key=_turn)
        replaced = [name for name in names if os.path.lexists(self.path / name) and name not in LATEST_FILES]
        stale = self._left_over(Path())[0]
        if len(replaced) + sum(not _RANDOM_STATES.fullmatch(name) for name in stale) > 1:
            old = [name for name in (*stale, *names) if os.path.lexists(self.path / name)]
            self._replace_in_turn(self.path, old[::-1], {work / name: name for name in names}, work.parent)
            return
        for name in names:
            self._swap(work / name, self.path / name, work.parent)
        for name in stale:
            move(self.path / name, work / name)
        self._sync(self.path)

    def _swap(self, new: Path, place: Path, trash: Path) -> None:
        if not (place.is_dir() and os.listdir(place)):
            if place.is_dir() and os.name == "nt":  # there, a rename replaces no folder
                place.rmdir()
            move(new, place)
        elif not exchange(new, place):
            self._replace_in_turn(place.parent, [place.name], {new: place.name}, trash)
        self._sync(place.parent)

    def _replace_in_turn(self, folder: Path, old: Sequence[str], new: dict[Path, str], trash: Path) -> None:
        """All that is old leaves before anything new comes. A kill leaves the old in a folder that no run clears."""
        aside = next(path for n in count(1) if not os.path.lexists(path := folder / f"{SET_ASIDE}-{n}"))
        moves = [(folder / name, aside / name) for name in old] + [(path, folder / name) for path, name in new.items()]
        begun = []
        try:
            aside.mkdir()
            for source, target in moves:
                begun.append((source, target))
                move(source, target)
                self._sync(folder)
        except BaseException:
            with contextlib.suppress(OSError, CkptError):
                for source, target in reversed(begun):
                    if not os.path.lexists(source):
                        move(target, source)
                aside.rmdir()
            raise
        move(aside, trash / aside.name)

    def _sync(self, folder: Path) -> None:
        if self._fsync:
            sync_folder(folder)


def _is_same(new: Path, old: Path) -> bool:
    is_small_file = new.is_file() and old.is_file() and new.stat().st_size <= _COMPARED_NBYTES
    return is_small_file and filecmp.cmp(new, old, shallow=False)


def _keep(source: Path, target: Path) -> None:
    """Give the new folder something of the user's that lies in the folder that it replaces."""
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
    elif source.is_dir():
        target.mkdir()
        for inner in source.iterdir():
            _keep(inner, target / inner.name)
        shutil.copymode(source, target)
    else:
        try:
            os.link(source, target)
        except OSError:  # a mount without hard links
            shutil.copy2(source, target)
