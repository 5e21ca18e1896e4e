"""A byte-for-byte copy of one checkpoint, with its CRCs and its values checked on the way through."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor, children
from ckpt_cli.core.containers.safetensors_file import read_safetensors
from ckpt_cli.core.containers.sniff import Container, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.containers.zip_reader import LOCAL_MAGIC, read_directory
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.errors import CkptError, DamagedError, some_of
from ckpt_cli.core.frameworks import lightning_progress
from ckpt_cli.core.io.location import File, Location, corrupt
from ckpt_cli.core.layouts.deepspeed.records import MASTERS_KEY, STAGE_3_MASTERS_KEY
from ckpt_cli.core.layouts.deepspeed.tag_files import SWAP_FOLDER, holds_tag_files, is_tag_file
from ckpt_cli.core.locate import LATEST_FILES, Kind
from ckpt_cli.core.publish.deliver import Delivery, WriteOptions
from ckpt_cli.core.publish.tree import publish_tree
from ckpt_cli.core.restore.examine import Finding
from ckpt_cli.core.restore.names import SET_ASIDE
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
            files.append(checked_copy(name, file, is_watched))
    tag = candidate.primary if candidate.tag and not candidate.is_wrapped else checkpoint.tag
    if tag is not None:
        pointer = "latest_universal" if checkpoint.layout == "universal" else "latest"
        files.append(OutputFile.of(pointer, os.fsencode(tag)))

    def approve(delivery: Delivery) -> None:
        if delivery.non_finite:
            raise DamagedError("non-finite", f"holds NaN or Inf in {some_of(delivery.non_finite)}", candidate.path)

    publish_tree(files, to, list(sources.values()), write, approve)
    unchecked = [str(file) for file in checkpoint.files if not _has_crcs(file)] if not is_verified else []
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
                files |= _under(name, files_below(candidate.path / name))
    else:
        files = _under(candidate.primary, files_below(candidate.path))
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


def _under(top: str, files: Mapping[str, File]) -> dict[str, File]:
    return {f"{top}/{name}".rstrip("/"): file for name, file in files.items()}


def files_below(path: Location) -> dict[str, File]:
    """By relative name, which is empty if `path` is itself a file."""
    if not path.is_folder():
        return {"": path.open()}
    return {name: file for top in path.listing() for name, file in _under(top, files_below(path / top)).items()}


def checked_copy(name: str, file: File, is_watched: bool = False) -> OutputFile:
    """The file cut at its zip entries, so that each is read against its CRC. `is_watched` adds the NaN check."""
    pieces: dict[int, Piece] = {}
    if _has_crcs(file):
        directory = read_directory(file)
        entries = map(directory.entry, directory.records.keys() - directory.compressed)
        pieces = {entry.start(): Piece(entry, 0, UINT8, entry.nbytes) for entry in entries if entry.nbytes}
    if is_watched:
        stored = (tensor.typed for tensor in _floating_tensors(_weights_in(file)))
        pieces |= {each.blob.start() + each.offset: each for each in stored if isinstance(each, Piece) and each.numel}
    whole = Blob(file, 0, file.nbytes)
    parts: list[Data] = []
    watched, position = {}, 0
    for start in sorted(pieces):
        if start < position:
            raise corrupt(file, "its entries overlap")
        parts += [Piece(whole, position, UINT8, start - position), pieces[start]]
        if pieces[start].dtype.is_floating:
            watched[len(parts) - 1] = name
        position = start + pieces[start].nbytes
    return OutputFile(name, [*parts, Piece(whole, position, UINT8, file.nbytes - position)], watched)


def _has_crcs(file: File) -> bool:
    is_one_zip = not file.location.name.endswith(".distcp") and file.read(0, min(file.nbytes, 4)) == LOCAL_MAGIC
    return is_one_zip and read_directory(file).has_crcs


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
