"""What deleting one checkpoint removes. Files that are not the checkpoint's stay. Nothing is touched here."""

from __future__ import annotations

import filecmp
import re
from collections.abc import Iterator
from dataclasses import replace

from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import slimmed
from ckpt_cli.core.layouts.options import FOR_RESUME
from ckpt_cli.core.operations.prune.change import Change, entries_below, optimizers_of, own_files, path_from, sources_of
from ckpt_cli.core.runs.deleted import DELETED_FILE, Deletion, read_deletion
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.trainers import verl
from ckpt_cli.core.trainers.names import (
    ADAPTER_FILES,
    DATA_POSITION,
    LATEST_FILES,
    MAIN_ROLES,
    MODEL_FILES,
    OTHER_ROLES,
    is_save_file,
)

# What trainers copy into every checkpoint.
_IN_EVERY_CHECKPOINT = re.compile(
    r"(adapter_|generation_|tokenizer_|(video_)?preprocessor_|processor_)?config\.json|training_args\.bin|meta\.pt"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.(jinja|json)|zero_to_(fp32|torch)\.py"
)
_MODEL_CARD = "README.md"
_CONFIGS = {MODEL_FILES: "config.json", ADAPTER_FILES: "adapter_config.json"}


def deletion(candidate: Candidate, later: Candidate) -> Change:
    """`later` is a checkpoint of the same run that stays."""
    top = candidate.own_path
    weights = list(_weights(candidate))
    # The weights go last, so that no other file is taken for them after a kill.
    doomed = dict.fromkeys([*(each for each in _beside_weights(candidate, later) if each not in weights), *weights])
    files = own_files((each for each in doomed if each.is_file()), candidate)
    paths = [path_from(top, file) for file in files]
    left = entries_below(top).difference(paths)
    if not left:
        return Change(removals=files, takes_all=True)
    stamps = slimmed.stamps(top.files())
    note = Deletion({path: stamps[path] for path in paths}, left - {DELETED_FILE})
    return Change(notes={top / DELETED_FILE: note.content()}, removals=files)


def begun_deletion(candidate: Candidate) -> Change | None:
    """What a killed prune did not get to, unless a trainer has saved there since."""
    top = candidate.own_path
    begun = read_deletion(top) if top.is_folder() else None
    if begun is None:
        return None
    present = slimmed.stamps(top.files())
    paths = [path for path in begun.removed if path in present]
    if not paths or any(present[path] != begun.removed[path] for path in paths):
        return None
    return Change(removals=own_files((top / path for path in paths), candidate), is_begun=True)


def _weights(candidate: Candidate) -> Iterator[Location]:
    for source in reversed(sources_of(candidate)):
        with if_readable():
            read = open_source(source, replace(FOR_RESUME, for_resume=False)).files
            yield from (file.location for file in reversed(read))
        if source.location.is_folder():
            yield from (source.location / name for name in slimmed.files_of_layout(source))
            yield slimmed.file_of(source)
        else:
            yield source.location


def _beside_weights(candidate: Candidate, later: Candidate) -> Iterator[Location]:
    if not candidate.is_wrapped or candidate.is_crowded:
        return
    yield from (file for _, files in optimizers_of(candidate) for file in files)
    names = sorted(name for name in candidate.names if is_save_file(name) or _IN_EVERY_CHECKPOINT.fullmatch(name))
    added = _added_weights(candidate, later)
    yield from (candidate.path / name for name in (*names, *LATEST_FILES) if name not in added)
    # PEFT writes the same card into each checkpoint. Any other is someone's notes.
    own, other = candidate.path / _MODEL_CARD, later.path / _MODEL_CARD
    if own.is_file() and other.is_file() and filecmp.cmp(own.path, other.path, shallow=False):
        yield own
    if candidate.role:
        yield from _around_roles(candidate)


def _added_weights(candidate: Candidate, later: Candidate) -> set[str]:
    """A trainer writes the same kinds of file in each step. Weights of another kind are someone's export."""
    added: set[str] = set()
    for kind, config in _CONFIGS.items() if later.is_wrapped else ():
        names = set(filter(kind.fullmatch, candidate.names))
        if not any(map(kind.fullmatch, later.names)) and not all(name.endswith(".json") for name in names):
            added |= {*names, config}
    return added


def _around_roles(candidate: Candidate) -> Iterator[Location]:
    """What verl and SkyRL save in a step beside the models' rank files."""
    yield candidate.path / DATA_POSITION
    for role in (candidate.path / name for name in (*MAIN_ROLES, *OTHER_ROLES) if name in candidate.names):
        for path in role.files():
            folder, _, name = path.rpartition("/")
            is_export = folder in verl.CONFIG_FOLDERS and (is_save_file(name) or _IN_EVERY_CHECKPOINT.fullmatch(name))
            if is_export or path in verl.RECORDS:
                yield role / path
