"""NVMe offload: flat tensors that were swapped out lie in headerless files of their own."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.errors import DamagedError, Problem, UnsupportedError
from ckpt_cli.core.io.location import File, Location, truncated
from ckpt_cli.core.layouts.deepspeed.read.records import Shard
from ckpt_cli.core.layouts.deepspeed.tag_files import SWAP_FOLDER, TagFiles


class SwapFiles:
    def __init__(self, files: TagFiles, shards: Sequence[Shard], is_model_parallel: bool) -> None:
        self.used: list[File] = []
        self.problems: list[Problem] = []
        self._ranks = {shard.file: rank for rank, shard in enumerate(shards)}
        self._is_ambiguous = is_model_parallel or len(files.folders) > 1

    def find(self, shard: Shard, stand_in: TorchTensor, numel: int, is_needed: bool) -> Data | None:
        """What an empty tensor stands for. Damage to a file that is not needed goes into `problems`."""
        swap_id = stand_in.state.get("ds_id") if isinstance(stand_in.state, dict) else None
        if not isinstance(swap_id, str | int):
            return None
        try:
            file = self._open(shard, f"{swap_id}.tensor.swp")
            nbytes = numel * stand_in.dtype.itemsize
            if file.nbytes < nbytes:
                raise truncated(file, f"expected at least {nbytes:,} bytes, found {file.nbytes:,}")
        except DamagedError as error:
            if is_needed:
                raise
            self.problems += error.problems
            return None
        self.used.append(file)
        return Piece(Blob(file, 0, nbytes), 0, stand_in.dtype, numel)

    def _open(self, shard: Shard, name: str) -> File:
        root = shard.file.location.parent / SWAP_FOLDER
        if self._is_ambiguous:
            raise UnsupportedError(
                "nvme-swap",
                "has NVMe swap files under model parallelism or node-local saving, "
                "where nothing records which folder belongs to which shard",
                root,
                "Load it with DeepSpeed, and save it again without NVMe offload.",
            )
        rank = self._ranks[shard.file]
        folders: list[Location] = [root / f"rank{rank:02d}"]
        if len(self._ranks) == 1:  # before 0.18.0 there was no folder for each rank
            folders.append(root)
        for folder in folders:
            if (location := folder.inside(name, shard.file)).is_file():
                return location.open()
        raise DamagedError(
            "missing-swap-file",
            f"is missing; rank {rank} swapped part of its optimizer out to it",
            folders[0] / name,
            f"Copy the whole tag folder, `{SWAP_FOLDER}` included.",
        )
