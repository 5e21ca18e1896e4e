"""A byte-for-byte copy of one checkpoint, with its CRCs and its values checked on the way through."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.containers.copies import checked_copy, files_below, has_crcs
from ckpt_cli.core.containers.nodes import TorchTensor, children
from ckpt_cli.core.containers.safetensors_file import read_safetensors
from ckpt_cli.core.containers.sniff import Container, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.errors import CkptError, DamagedError, some_of
from ckpt_cli.core.frameworks import lightning_progress
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts.deepspeed.read.records import MASTERS_KEY, STAGE_3_MASTERS_KEY
from ckpt_cli.core.layouts.deepspeed.tag_files import SWAP_FOLDER, holds_tag_files, is_tag_file
from ckpt_cli.core.publish.tree import publish_tree
from ckpt_cli.core.publish.write import Published, WriteOptions
from ckpt_cli.core.runs.examine import Finding
from ckpt_cli.core.runs.locate import LATEST_FILES, Kind
from ckpt_cli.core.runs.names import SET_ASIDE
from ckpt_cli.core.stream.output import OutputFile


@dataclass(frozen=True)
class Copied:
    path: Location
    """What a resume is given."""
    unchecked: list[str]
    left_out: list[str]


def can_check_while_copying(finding: Finding) -> bool:
    """Not where weights lie in swap files, in the chunks of torch.distributed.checkpoint, or in a second tag."""
    checkpoint = finding.checkpoint
    return (
        checkpoint is not None
        and checkpoint.layout != "dcp"
        and "pytorch_model_1" not in finding.candidate.names
        and not any(SWAP_FOLDER in file.location.path for file in checkpoint.files)
    )


def copy_checkpoint(
    finding: Finding, to: Location, write: WriteOptions, is_verified: bool, lag: lightning_progress.Lag | None
) -> Copied:
    """Unless `is_verified`, any value that is not finite raises `DamagedError`, though it may be a harmless one."""
    candidate, checkpoint = finding.candidate, finding.checkpoint
    assert checkpoint is not None
    sources, left_out = _sound_files(finding)
    weights = {str(file) for file in checkpoint.files}
    files = []
    for name, file in sources.items():
        is_watched = not is_verified and str(file) in weights
        if lag is not None and str(file) in weights and "optim_states" not in name:
            saved = read_torch(file)
            lightning_progress.correct(saved, lag)
            watched = {tensor.storage: name for tensor in _floating_tensors(saved)} if is_watched else None
            files.append(torch_file(name, saved, watched))
        else:
            files.append(checked_copy(name, file, _weight_storages(file) if is_watched else ()))
    tag = candidate.primary if candidate.tag and not candidate.is_wrapped else checkpoint.tag
    if tag is not None:
        pointer = "latest_universal" if checkpoint.layout == "universal" else "latest"
        files.append(OutputFile.of(pointer, os.fsencode(tag)))

    def approve(published: Published) -> None:
        if published.non_finite:
            raise DamagedError("non-finite", f"holds NaN or Inf in {some_of(published.non_finite)}", candidate.path)

    publish_tree(files, to, list(sources.values()), write, approve)
    unchecked = [str(file) for file in checkpoint.files if not has_crcs(file)] if not is_verified else []
    return Copied(to if candidate.is_wrapped else to / candidate.primary, [*finding.unchecked, *unchecked], left_out)


def _sound_files(finding: Finding) -> tuple[dict[str, File], list[str]]:
    """By their names in the copy; and the names of those that are damaged, or are of no use without those."""
    candidate, checkpoint = finding.candidate, finding.checkpoint
    assert checkpoint is not None
    if candidate.is_wrapped:
        files: dict[str, File] = {}
        for name, listed in candidate.path.listing().items():
            is_other_tag = (
                listed.is_folder
                and name != checkpoint.tag
                and not (name.startswith("pytorch_model") and finding.is_intact)
                and holds_tag_files((candidate.path / name).listing())
            )
            if name not in (*LATEST_FILES, SET_ASIDE) and not is_other_tag:
                files |= _opened_below(candidate.path / name, name)
    else:
        files = _opened_below(candidate.path, candidate.primary)
    for file in checkpoint.files if candidate.also and candidate.tag else ():
        if is_tag_file(file.location.name):
            files[f"{candidate.tag if candidate.is_wrapped else candidate.primary}/{file.location.name}"] = file
    needed = {str(file) for file in checkpoint.files}
    damaged = {problem.path for problem in finding.problems}
    if damaged & needed or not finding.loads_in_deepspeed:
        hint = f"`ckpt convert-zero {checkpoint.location} OUT` saves its weights, which are sound."
        raise CkptError(
            "damaged-copy", "cannot be copied, since a file of its weights is damaged", candidate.path, hint
        )
    has_lost_shards = finding.without_masters and candidate.source is not None and candidate.source.kind is Kind.TAG
    left_out = [
        name
        for name, file in files.items()
        if str(file) in damaged or (has_lost_shards and is_tag_file(file.location.name) and str(file) not in needed)
    ]
    return {name: file for name, file in files.items() if name not in left_out}, left_out


def _opened_below(path: Location, name: str) -> dict[str, File]:
    return {inner: location.open() for inner, location in files_below(path, name)}


def _weight_storages(file: File) -> list[Piece]:
    return [tensor.typed for tensor in _floating_tensors(_weights_in(file)) if isinstance(tensor.typed, Piece)]


def _weights_in(file: File) -> Any:
    """At least every weight in the file."""
    container = sniff(file)
    if container is Container.JSON:
        return None
    saved = read_safetensors(file) if container is Container.SAFETENSORS else read_torch(file)
    shard = saved.get("optimizer_state_dict") if isinstance(saved, dict) and is_tag_file(file.location.name) else None
    masters = shard.get(MASTERS_KEY, shard.get(STAGE_3_MASTERS_KEY)) if isinstance(shard, dict) else None
    return saved if masters is None else masters


def _floating_tensors(root: Any) -> Iterator[TorchTensor]:
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if isinstance(value, TorchTensor) and value.dtype.is_floating:
            yield value
        elif id(value) not in seen and (inner := children(value)):
            seen.add(id(value))
            pending += inner
