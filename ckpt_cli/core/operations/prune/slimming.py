"""What slimming or deleting one checkpoint writes and removes. Nothing is touched here."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Role, Tensor
from ckpt_cli.core.containers.metadata import ORIGINAL, ROUNDED_TO, SLIMMED
from ckpt_cli.core.containers.nodes import Ordered, TorchTensor
from ckpt_cli.core.containers.safetensors_file import CRC, safetensors_file
from ckpt_cli.core.containers.sniff import Container, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.data.computed import Cast, cast
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem, if_readable
from ckpt_cli.core.frameworks import verl
from ckpt_cli.core.frameworks.names import (
    CLOSING_FILES,
    DATA_POSITION,
    LATEST_FILES,
    MAIN_ROLES,
    OPTIMIZER,
    OTHER_ROLES,
    RESUME_STATE,
    SCHEDULER,
    is_save_file,
)
from ckpt_cli.core.frameworks.optimizers import without_optimizers
from ckpt_cli.core.health.spot_check import spot_check
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts import registry, slimmed
from ckpt_cli.core.layouts.files import read_file
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.nested import find_weights
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.examine import examine
from ckpt_cli.core.runs.missing import missing_weights
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.series import Save, identity_of
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.transforms.hub_names.saving import kept_in_fp32

EXACTLY = ReadOptions(thorough=True)
# Any other warning leaves some doubt of the weights, which only the files that would go can settle.
_HARMLESS = ("weights-only", "frozen-not-saved", "router-alias", "fast-writer-names")
# What trainers copy into every checkpoint.
_IN_EVERY_CHECKPOINT = re.compile(
    r"(adapter_|generation_|tokenizer_|(video_)?preprocessor_|processor_)?config\.json|training_args\.bin|README\.md"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt|(tokenizer|spiece)\.model"
    r"|chat_template\.(jinja|json)|zero_to_(fp32|torch)\.py"
)


@dataclass(frozen=True)
class Rewrite:
    """One file of weights, to be written, read back and compared with `table`, and then put at `place`."""

    place: Location
    content: OutputFile
    table: Checkpoint
    source: Source | None
    """None for a plain file, which takes the place of the old."""


@dataclass
class Change:
    rewrites: list[Rewrite] = field(default_factory=list)
    removals: list[File] = field(default_factory=list)
    survivors: list[Source] = field(default_factory=list)
    """Those that a killed prune had slimmed already, and that must verify before the rest goes."""

    @property
    def freed_nbytes(self) -> int:
        """A file that has another name elsewhere frees nothing."""
        replaced = [each.place for each in self.rewrites if each.place.is_file()]
        found = [os.lstat(each.path) for each in (*(file.location for file in self.removals), *replaced)]
        names = Counter(status.st_ino for status in found)
        freed = {status.st_ino: status.st_size for status in found if names[status.st_ino] >= status.st_nlink}
        return sum(freed.values()) - self.needed_nbytes

    @property
    def needed_nbytes(self) -> int:
        return sum(each.content.nbytes for each in self.rewrites)


def deletion(candidate: Candidate) -> Change:
    """It goes by names, so that it can finish what a killed one began."""
    doomed = dict.fromkeys(_resume_files(candidate))
    for source in _sources(candidate):
        if source.location.is_folder():
            doomed |= dict.fromkeys(source.location / name for name in slimmed.files_of_layout(source))
            doomed[slimmed.file_of(source)] = None
        elif not candidate.is_wrapped:  # a name alone does not show that a file is a checkpoint
            open_source(source, ReadOptions())
        with if_readable():
            doomed |= dict.fromkeys(file.location for file in open_source(source, EXACTLY).files)
    if candidate.is_wrapped and not candidate.is_crowded:
        names = (name for name in candidate.names if is_save_file(name) or _IN_EVERY_CHECKPOINT.fullmatch(name))
        doomed |= dict.fromkeys(candidate.path / name for name in (*sorted(names), *LATEST_FILES))
        doomed |= dict.fromkeys(_around_roles(candidate)) if candidate.role else {}
    return Change(removals=_own_files([each for each in doomed if each.is_file()], candidate))


def slimming(save: Save, dtype: DType) -> Change:
    """Raises if its weights cannot be exported exactly."""
    candidate, change = save.candidate, Change()
    finding = examine(candidate, None)
    for source in _sources(candidate):
        checkpoint = open_source(source, EXACTLY)
        doubts = [each for each in (*checkpoint.warnings, *spot_check(checkpoint)) if each.kind not in _HARMLESS]
        doubts += checkpoint.problems
        if not all(each.is_untrained for each in checkpoint.absent.values()):
            doubts += missing_weights(checkpoint)
        if dtype is FLOAT32 and checkpoint.job and checkpoint.job.has_unread_masters:
            message = "holds fp32 masters that have no names, so slimming would leave only the model's 16-bit weights"
            doubts.append(Problem("no-masters", message, str(source.location), "--dtype bf16 accepts that."))
        if doubts:
            raise CkptError.of(doubts)
        _own_files([file.location for file in checkpoint.files], candidate)
        table = _rounded(checkpoint, dtype)
        metadata = {SLIMMED: str(slimmed.FORMAT), ORIGINAL: identity_of(source), **checkpoint.metadata}
        metadata |= {} if table is checkpoint else {ROUNDED_TO: dtype.name}
        left = slimmed.left_to_remove(source) if source.location.is_folder() else []
        change.removals += _own_files([source.location / name for name in left or ()], candidate)
        if checkpoint.is_slimmed and (table is checkpoint or left):
            change.survivors.append(source)
        elif source.location.is_folder():
            names = [os.path.relpath(file.location.path, source.location.path) for file in checkpoint.files]
            replaced = slimmed.files_of_layout(source, {Path(name).as_posix() for name in names})
            if left is None:
                _refuse_to_write_over_more(source, checkpoint)
                change.removals += _own_files([source.location / name for name in replaced], candidate)
            change.rewrites.append(_in_one_file(source, table, save.step, replaced, metadata))
        else:
            change.rewrites += _file_by_file(table, metadata)
    is_without_shards = finding.without_masters and all(each.kind == "missing-rank" for each in finding.problems)
    if finding.checkpoint is None or (
        finding.without_masters and not is_without_shards
    ):  # such as two saves in one tag
        raise CkptError.of([*finding.problems, *finding.limits])
    change.removals += _own_files(list(_resume_files(candidate)), candidate)
    return change


def _refuse_to_write_over_more(source: Source, checkpoint: Checkpoint) -> None:
    """A slimmed file that does not count may still hold masters, whose shards a killed prune had removed."""
    if slimmed.file_of(source).is_file() and any(each.kind == "weights-only" for each in checkpoint.warnings):
        message = "may hold better weights than the files beside it, which have changed since it was written"
        raise CkptError("exists", message, slimmed.file_of(source), "Delete either it or them.")


def _sources(candidate: Candidate) -> list[Source]:
    return [candidate.source, *candidate.other_models] if candidate.source else []


def _around_roles(candidate: Candidate) -> Iterator[Location]:
    """What verl and SkyRL save in a step beside the models' rank files."""
    yield candidate.path / DATA_POSITION
    for role in (candidate.path / name for name in (*MAIN_ROLES, *OTHER_ROLES) if name in candidate.names):
        for path in role.files():
            folder, _, name = path.rpartition("/")
            is_export = folder in verl.CONFIG_FOLDERS and (is_save_file(name) or _IN_EVERY_CHECKPOINT.fullmatch(name))
            if is_export or path in verl.RECORDS:
                yield role / path


def _resume_files(candidate: Candidate) -> Iterator[Location]:
    """accelerate's custom checkpoints stay, since they may be averaged weights."""
    for name in () if candidate.is_crowded else sorted(candidate.names):
        is_state = any(pattern.fullmatch(name) for pattern in (OPTIMIZER, SCHEDULER, RESUME_STATE))
        if is_state and name not in CLOSING_FILES and not name.startswith("custom"):
            files = (candidate.path / name).files()
            layout = registry.layout_in(files)
            yield from ([candidate.path / name] if "" in files else [])
            yield from (candidate.path / name / inner for inner in files if layout and layout.owns(inner))


def _own_files(locations: Sequence[Location], candidate: Candidate) -> list[File]:
    """Raises if one is reached through a link, since what lies there may be anyone's."""
    top = candidate.path.parent.real_path() / candidate.path.name
    for each in locations:
        if each.real_path() != Path(os.path.normpath(top / os.path.relpath(each.path, candidate.path.path))):
            raise CkptError("unsafe-path", "is reached through a link, and prune follows none", each)
        if not each.real_path().is_relative_to(top):
            raise CkptError("unsafe-path", f"lies outside {candidate.path.name}", each)
    return [each.open() for each in locations]


def _rounded(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    """The same table if nothing is rounded. Buffers are small, and some must stay in fp32.

    A plain file does not say what is a buffer, so there every vector stays.
    """
    kept = kept_in_fp32(checkpoint, dtype, None, None)
    wide = {
        name: replace(tensor, data=cast(tensor.data, dtype))
        for name, tensor in (checkpoint.tensors.items() if dtype is not FLOAT32 else ())
        if tensor.holds_numbers and tensor.dtype is FLOAT32 and not isinstance(tensor.data, Cast) and name not in kept
        if tensor.role is not Role.BUFFER and (tensor.role is not Role.UNKNOWN or len(tensor.shape) > 1)
    }
    return replace(checkpoint, entries={**checkpoint.entries, **wide}) if wide else checkpoint


def _in_one_file(
    source: Source, table: Checkpoint, step: int | None, replaced: Mapping[str, Any], metadata: Mapping[str, str]
) -> Rewrite:
    content = slimmed.slimmed_content(
        source, replace(table, client_state=without_optimizers(dict(table.client_state))), step, replaced
    )
    labels = {content["state_dict"][name].storage: name for name in _watched(table.tensors)}
    place = slimmed.file_of(source)
    return Rewrite(place, torch_file(place.name, content, labels, metadata=metadata), table, source)


def _file_by_file(table: Checkpoint, metadata: Mapping[str, str]) -> Iterator[Rewrite]:
    """Each keeps its name and its form, so whatever loaded its weights still does."""
    for file in table.files:
        container, place = sniff(file), file.location
        if container is Container.JSON:
            continue
        stored = read_file(place, None)
        own = {name: table.tensors[name] for name in stored.tensors if name in table.tensors}
        own = {name: each for name, each in own.items() if each.dtype is not stored.tensors[name].dtype}
        part = replace(stored, entries={**stored.entries, **own}, files=[file, *stored.files])
        if container is Container.SAFETENSORS:
            described = {name: (each.shape, each.data) for name, each in part.tensors.items()}
            watched = _watched({name: table.tensors[name] for name in described})
            yield Rewrite(place, safetensors_file(place.name, described, watched, {**metadata, CRC: ""}), part, None)
            continue
        root = read_torch(file)
        weights: dict[Any, Any] | Ordered = find_weights(root, None, place).weights
        for name, tensor in own.items():
            weights[name] = weights[tensor.tied_to] if tensor.tied_to else TorchTensor.of(tensor.data, tensor.shape)
        labels = {weights[name].storage: name for name in _watched(table.tensors) if _is_whole(weights.get(name))}
        yield Rewrite(place, torch_file(place.name, without_optimizers(root), labels, metadata=metadata), part, None)


def _is_whole(value: Any) -> bool:
    return isinstance(value, TorchTensor) and value.numel == value.storage.data.numel


def _watched(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if tensor.holds_numbers and not tensor.tied_to]
