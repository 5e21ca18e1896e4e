"""What deleting one checkpoint removes. Files that are not the checkpoint's stay. Nothing is touched here."""

from __future__ import annotations

import filecmp
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import slimmed
from ckpt_cli.core.layouts.files import ADAPTER_FILES, MODEL_FILES
from ckpt_cli.core.layouts.options import FOR_RESUME
from ckpt_cli.core.operations.prune.change import Change, entries_below, optimizers_of, own_files, path_from
from ckpt_cli.core.runs.adapters import MODEL_CARD
from ckpt_cli.core.runs.deleted import DELETED_FILE, Deletion, read_deletion
from ckpt_cli.core.runs.health import Health
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.trainers.registry import TRAINERS
from ckpt_cli.core.trainers.trainer import FileRole

_NOT_REPLACED = (FileRole.COPIED, FileRole.STATE, FileRole.NEEDED, FileRole.SCHEDULER)
"""The roles of the files that a later save's weights and optimizer do not stand in for."""
_CONFIGS = {MODEL_FILES: "config.json", ADAPTER_FILES: "adapter_config.json"}


def deletion(save: Save, successor: Health) -> Change:
    """`successor` is a checkpoint of the same run that stays."""
    top, later = save.own_path, successor.save
    assert successor.checkpoint is not None
    weights = list(_weights(save))
    # The weights go last, so that no other file is taken for them after a kill.
    doomed = dict.fromkeys([*(each for each in _beside_weights(save, later) if each not in weights), *weights])
    files = own_files((each for each in doomed if each.is_file()), save)
    paths = [path_from(top, file) for file in files]
    left = entries_below(top).difference(paths)
    if not left:
        return Change(removals=files, takes_all=True)
    needed = {
        place: text for each in TRAINERS for place, text in each.files_for_pruned(top, successor.checkpoint).items()
    }
    files = [file for file in files if file.location not in needed]
    stamps = slimmed.stamps(top.files())
    removed = {path: stamps[path] for path in (path_from(top, file) for file in files)}
    note = Deletion(removed, (left | {place.name for place in needed}) - {DELETED_FILE})
    notes = {place: text for place, text in needed.items() if not place.is_file()}
    return Change(notes={**notes, top / DELETED_FILE: note.content()}, removals=files)


def last_copies(save: Save, later: Save, newer: Sequence[Save]) -> list[str]:
    """Its files of a kind that `later` lacks, and that none of the `newer` saves has either.

    A config or a tokenizer must be the very same there. So the newest copy of each stays, and the older ones may go.
    """
    if not save.is_wrapped or save.shares_folder:
        return []
    added, kept = _added_weights(save, later), _kinds_in(later)
    own = (path for path in sorted(save.files()) if save.file_role(path) in _NOT_REPLACED and path not in added)
    lacking = [path for path in own if _kind_of(path) not in kept and (save.path / path).open().nbytes]

    def is_in(other: Save, path: str) -> bool:
        if save.file_role(path) is not FileRole.COPIED:
            return _kind_of(path) in _kinds_in(other)
        theirs = other.path / path
        return (
            other.is_wrapped and theirs.is_file() and filecmp.cmp((save.path / path).path, theirs.path, shallow=False)
        )

    return [path for path in lacking if not any(is_in(other, path) for other in newer)]


def _kind_of(path: str) -> str:
    """The numbers in a path are those of ranks and steps."""
    return re.sub(r"_?\d+", "", path)


def _kinds_in(save: Save) -> set[str]:
    return {_kind_of(path) for path, listed in save.files().items() if listed.nbytes}


def begun_deletion(save: Save) -> Change | None:
    """What a killed prune did not get to, unless a trainer has saved there since."""
    top = save.own_path
    begun = read_deletion(top) if top.is_folder() else None
    if begun is None:
        return None
    present = slimmed.stamps(top.files())
    paths = [path for path in begun.removed if path in present]
    if not paths or any(present[path] != begun.removed[path] for path in paths):
        return None
    return Change(removals=own_files((top / path for path in paths), save), is_begun=True)


def _weights(save: Save) -> Iterator[Location]:
    for source in reversed(save.sources):
        with if_readable():
            read = open_source(source, replace(FOR_RESUME, for_resume=False)).files
            yield from (file.location for file in reversed(read))
        if source.location.is_folder():
            yield from (source.location / name for name in slimmed.files_of_layout(source))
            yield slimmed.file_of(source)
        else:
            yield source.location


def _beside_weights(save: Save, later: Save) -> Iterator[Location]:
    if not save.is_wrapped or save.shares_folder:
        return
    yield from (file for _, files in optimizers_of(save) for file in files)
    added = _added_weights(save, later)
    paths = sorted(entries_below(save.path) - added)
    yield from (save.path / path for path in paths if save.file_role(path) is not None)
    # PEFT writes the same card into each checkpoint. Any other is someone's notes.
    own, other = save.path / MODEL_CARD, later.path / MODEL_CARD
    if own.is_file() and other.is_file() and filecmp.cmp(own.path, other.path, shallow=False):
        yield own


def _added_weights(save: Save, later: Save) -> set[str]:
    """A trainer writes the same kinds of file in each step. Weights of another kind are someone's export."""
    added: set[str] = set()
    if not later.is_wrapped:
        return added
    for kind, config in _CONFIGS.items():
        names = set(filter(kind.fullmatch, save.names))
        if not any(map(kind.fullmatch, later.names)) and not all(name.endswith(".json") for name in names):
            added |= {*names, config}
    return added
