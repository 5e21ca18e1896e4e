"""A DeepSpeed tag folder, as the registry sees it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ckpt_cli.core import hints
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, some_of
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts.deepspeed.mixed_saves import counts_agree, mixed_save_findings
from ckpt_cli.core.layouts.deepspeed.read.records import DEEPSPEED_KEYS, MASTERS_KEY, STAGE_3_MASTERS_KEY, ModelFile
from ckpt_cli.core.layouts.deepspeed.read.tag import read_tag
from ckpt_cli.core.layouts.deepspeed.tag_files import SWAP_FOLDER, UNIVERSAL_FOLDER, TagFiles, is_tag_file, scan_tag
from ckpt_cli.core.layouts.files import read_file, table_of
from ckpt_cli.core.layouts.layout import Layout, Resized, Source
from ckpt_cli.core.layouts.one_rank import one_rank_warnings
from ckpt_cli.core.layouts.options import ReadOptions, ResizeOptions
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.optimizer_state import state_tensors


class DeepSpeed(Layout):
    titles: ClassVar = {
        "zero0": "DeepSpeed without ZeRO",
        **{f"zero{stage}": f"ZeRO stage {stage}" for stage in (1, 2, 3)},
        "bf16-optimizer": "BF16_Optimizer",
        "universal": "universal checkpoint",
    }
    has_tags = True
    slimmed_name = "slimmed_tag.pt"  # so that its folder is still known for a tag
    inner_folders = (UNIVERSAL_FOLDER, SWAP_FOLDER)
    optimizer_keys = ("optimizer", "optimizer_state_dict")

    def owns(self, name: str) -> bool:
        return is_tag_file(name) or name == self.slimmed_name

    def left_out_of(self, checkpoint: Checkpoint, path: str) -> Mapping[str, Any] | None:
        return {} if self.is_inner(path.partition("/")[0]) else None  # those hold masters and moments

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        files = self._files(source, options)
        if not files.sizes:
            raise DamagedError(
                "empty-tag", "holds none of a tag's files", source.location, "Its save died as it began."
            )
        if options.key is not None:
            return _in_client_state(_model_file(source), options.key)
        try:
            return read_tag(files, options)
        except DamagedError as error:
            has_lost_only_shards = all(problem.kind == "missing-rank" for problem in error.problems)
            has_some = any(files.shards.values()) or files.expert_optimizers
            if options.for_resume or has_some or not files.models or not has_lost_only_shards:
                raise
            if self.why_unchecked(source):
                raise
        # People delete the shards to free the disk. Below stage 3 the model file still holds every weight.
        checkpoint = read_tag(files, replace(options, without_masters=True))
        message = "has no optimizer shards, so the weights are the model file's own, and not the fp32 masters"
        hint = f"If the shards are elsewhere, add {hints.arguments('--also', 'FOLDER')}."
        warning = Problem("weights-only", message, str(source.location), hint)
        return replace(checkpoint, warnings=[*checkpoint.warnings, warning])

    def counters(self, source: Source) -> Any:
        saved = _model_file(source).saved
        # Lightning's `global_step` is the framework's count; any other key of client state may mean anything.
        keys = (
            ("global_step", "global_steps", "callbacks") if "pytorch-lightning_version" in saved else ("global_steps",)
        )
        return {key: saved.get(key) for key in keys}

    def optimizer_state(self, checkpoint: Checkpoint) -> Iterator[Data]:
        """Swap files and a universal checkpoint's hold bare values, which only the table knows for moments."""
        if checkpoint.layout != "universal" and not _has_swap_files(checkpoint):
            return super().optimizer_state(checkpoint)
        states = (state for each in checkpoint.tensors.values() if not each.tied_to for state in each.states.values())
        return (state for state in states if state.dtype.is_floating)

    def weights_in(self, checkpoint: Checkpoint) -> Callable[[File], Any] | None:
        return None if _has_swap_files(checkpoint) else _weights_in

    def why_unchecked(self, source: Source) -> Problem | None:
        with contextlib.suppress(DamagedError):
            if _model_file(source).setting("checkpoint", "use_node_local_storage") is True:
                message = "holds only one node's ranks, as it was saved with use_node_local_storage"
                hint = f"Add {hints.arguments('--also', 'FOLDER')} for each other node."
                return Problem("node-local", message, str(source.location), hint)
        return None

    def counts_agree(self, checkpoint: Checkpoint) -> bool:
        return counts_agree(checkpoint)

    def mixed_saves(self, checkpoint: Checkpoint, differing: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
        return mixed_save_findings(checkpoint, differing)

    def resize(self, source: Source, checkpoint: Checkpoint, read: ReadOptions, options: ResizeOptions) -> Resized:
        from ckpt_cli.core.layouts.deepspeed.write.tag import resized_tag  # few runs need it

        return resized_tag(self._files(source, read), source.name, checkpoint, options)

    def _files(self, source: Source, options: ReadOptions) -> TagFiles:
        return scan_tag(source.location, [self._same_tag_in(folder, source) for folder in options.also])

    def _same_tag_in(self, folder: Location, source: Source) -> Location:
        """Another node's folder may be given at any level: the tag, its save folder, or Trainer's output."""
        if not folder.is_folder():
            raise CkptError("not-found", "no such folder (given with --also)", folder)
        for each in (folder / source.name, folder / source.save_folder.name / source.name, folder):
            if each.is_folder() and self.holds(each.listing()):
                return each
        raise DamagedError("missing-rank", f"holds no files of the tag {source.name} (given with --also)", folder)


def _model_file(source: Source) -> ModelFile:
    """That of the lowest rank here."""
    files = scan_tag(source.location)
    models = files.models or files.rank_models[0]
    if not models:
        raise DamagedError("missing-model-file", "has no model file", source.location)
    return ModelFile.read(models[min(models)])


def _in_client_state(model: ModelFile, key: str) -> Checkpoint:
    """Weights that training code saved beside the engine's, such as an average."""
    saved = {name: value for name, value in model.saved.items() if name not in DEEPSPEED_KEYS}
    if key.strip(".").partition(".")[0] not in map(str, saved):
        message = f"is a DeepSpeed tag, where --key chooses weights in the client state, and that has no '{key}'"
        prefix = f"{key.strip('.')}."
        flags = hints.arguments("--include", f"{prefix}*", "--strip-prefix", prefix)
        hint = f"It has: {some_of(saved) or 'nothing'}. To take that part of the model, give instead: {flags}"
        raise CkptError("usage", message, model.file.location.parent, hint)
    checkpoint = table_of(saved, model.file.location, "torch", [model.file], key)
    return replace(checkpoint, warnings=one_rank_warnings(checkpoint, model.saved, lambda other: read_file(other, key)))


def _has_swap_files(checkpoint: Checkpoint) -> bool:
    return any(SWAP_FOLDER in file.location.path for file in checkpoint.files)


def _weights_in(file: File) -> Any:
    saved = read_torch(file)
    shard = saved.get("optimizer_state_dict") if isinstance(saved, dict) and is_tag_file(file.location.name) else None
    masters = shard.get(MASTERS_KEY, shard.get(STAGE_3_MASTERS_KEY)) if isinstance(shard, dict) else None
    return saved if masters is None else [masters, *state_tensors(shard)]
