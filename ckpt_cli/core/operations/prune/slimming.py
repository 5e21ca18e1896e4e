"""What slimming one checkpoint writes and removes. Nothing is touched here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core.containers.metadata import ORIGINAL, ROUNDED_TO, SLIMMED
from ckpt_cli.core.containers.nodes import Ordered, TorchTensor
from ckpt_cli.core.containers.safetensors_file import CRC, read_with_metadata
from ckpt_cli.core.containers.sniff import Container, sniff
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.layouts import slimmed
from ckpt_cli.core.layouts.dcp.stored import METADATA
from ckpt_cli.core.layouts.files import read_file
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.nested import find_weights
from ckpt_cli.core.models.hub_names.saving import kept_in_fp32
from ckpt_cli.core.operations.prune.accounting import read_all_of, require_only_optimizer, rest_in
from ckpt_cli.core.operations.prune.change import EXACTLY, Change, Rewrite, optimizers_of, own_files, path_from
from ckpt_cli.core.runs.health import Depth, Health
from ckpt_cli.core.runs.judge import judge, judge_model
from ckpt_cli.core.runs.missing import missing_weights
from ckpt_cli.core.runs.optimizers import without_optimizers
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.series import identity_of
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.table.checkpoint import Checkpoint, Role
from ckpt_cli.core.trainers.registry import TRAINERS
from ckpt_cli.core.transforms.cast import in_dtype
from ckpt_cli.core.writers.rewriting import RewritingWriter
from ckpt_cli.core.writers.safetensors import SafetensorsWriter
from ckpt_cli.core.writers.writer import Content

# Any other finding leaves some doubt of the weights, which only the files that would go can settle.
_HARMLESS = (
    "weights-only",
    "frozen-not-saved",
    "router-alias",
    "fast-writer-names",
    "named-by-order",
    "step-counts-differ",
)


def slimming(save: Save, dtype: DType) -> Change:
    """Raises if anything but the optimizer's state would be lost."""
    change = Change()
    for source in save.sources:
        checkpoint = open_source(source, EXACTLY)
        _require_exact(judge_model(save, checkpoint, Depth.SAMPLES), checkpoint, dtype)
        own_files((file.location for file in checkpoint.files), save)
        table = _rounded(checkpoint, dtype)
        metadata = {SLIMMED: str(slimmed.FORMAT), ORIGINAL: identity_of(source), **checkpoint.metadata}
        metadata |= {} if table is checkpoint else {ROUNDED_TO: dtype.name}
        left = slimmed.left_to_remove(source) if source.location.is_folder() else []
        change.removals += own_files((source.location / name for name in left or ()), save)
        if checkpoint.is_slimmed and (table is checkpoint or left):
            change.to_verify.append(checkpoint)
            change.is_begun = True
        elif not source.location.is_folder():
            change.rewrites += _file_by_file(table, metadata)
        elif left is not None:  # it is rounded now
            change.rewrites.append(_in_one_file(source, table, save.step, {}, slimmed.rest_of(source), metadata))
        else:
            _refuse_to_write_over_more(source, checkpoint)
            paths = (path_from(source.location, file) for file in checkpoint.files)
            read = dict.fromkeys(path for path in paths if not path.startswith("../"))  # not the optimizer's folder
            replaced = slimmed.files_of_layout(source, read)
            files = own_files((source.location / path for path in read | replaced), save)
            rest = rest_in(checkpoint, {path_from(source.location, file): file for file in files})
            change.removals += files
            change.rewrites.append(_in_one_file(source, table, save.step, replaced, rest, metadata))
            for trainer in TRAINERS:
                notes = trainer.files_for_pruned(source.location, checkpoint)
                change.notes |= {place: content for place, content in notes.items() if not place.is_file()}
            # The model's own copy goes too, so it must hold nothing that the masters do not.
            copied = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.copy}
            change.to_verify.append(replace(checkpoint, entries=copied, files=()))
    if (health := judge(save, Depth.SAMPLES)).checkpoint is None:
        raise CkptError.of([*health.problems, *health.limits])
    for place, parts in optimizers_of(save):
        change.removals += own_files(parts, save)
        # A killed prune had looked already, and may have removed the index of what is left.
        if not (change.is_begun and place.is_folder() and not (place / METADATA).is_file()):
            require_only_optimizer(place)
    return change


def _require_exact(health: Health, checkpoint: Checkpoint, dtype: DType) -> None:
    """A warning is enough to stop a slimming, since the files that could settle it would go."""
    doubts = [*(each for each in health.warnings if each.kind not in _HARMLESS), *health.problems]
    if not all(each.is_untrained for each in checkpoint.absent.values()):
        doubts += missing_weights(checkpoint)
    if dtype is FLOAT32 and checkpoint.run.has_unread_masters:
        message = "holds fp32 masters that are not read, so slimming would leave only the model's 16-bit weights"
        doubts.append(Problem("no-masters", message, checkpoint.path, "--dtype bf16 accepts that."))
    if doubts:
        raise CkptError.of(doubts)


def _refuse_to_write_over_more(source: Source, checkpoint: Checkpoint) -> None:
    """A slimmed file that does not count may still hold masters, whose shards a killed prune had removed."""
    if slimmed.file_of(source).is_file() and any(each.kind == "weights-only" for each in checkpoint.warnings):
        message = "may hold better weights than the files beside it, which have changed since it was written"
        raise CkptError("exists", message, slimmed.file_of(source), "Delete either it or them.")


def _rounded(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    """The same table if nothing is rounded. Buffers are small, and some must stay in fp32.

    A plain file does not say what is a buffer, so there every vector stays.
    """
    if dtype is FLOAT32:
        return checkpoint
    wide = {
        name
        for name, tensor in checkpoint.tensors.items()
        if tensor.holds_numbers and tensor.dtype is tensor.stored_dtype is FLOAT32
        if tensor.role is not Role.BUFFER and (tensor.role is not Role.UNKNOWN or len(tensor.shape) > 1)
    }.difference(kept_in_fp32(checkpoint, dtype, None, None))
    return in_dtype(checkpoint, dtype, kept=checkpoint.entries.keys() - wide) if wide else checkpoint


def _in_one_file(
    source: Source,
    table: Checkpoint,
    step: int | None,
    replaced: Mapping[str, Any],
    rest: slimmed.Rest | None,
    metadata: Mapping[str, str],
) -> Rewrite:
    client_state = without_optimizers(dict(table.client_state))
    saved = slimmed.slimmed_content(source, replace(table, client_state=client_state), step, replaced, rest)
    place, writer = slimmed.file_of(source), RewritingWriter(saved, saved["state_dict"])
    return Rewrite(place, writer.file(place.name, Content(table.tensors, metadata)), table, source)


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
            # Ours come first, where a reader finds them. The trainer's may be all that records a LoRA's alpha.
            noted = {**metadata, **(read_with_metadata(file)[1] or {}), **metadata, CRC: ""}
            content = Content(
                {name: replace(table.tensors[name], data=each.data) for name, each in part.tensors.items()}, noted
            )
            yield Rewrite(place, SafetensorsWriter().file(place.name, content), part, None)
            continue
        root = read_all_of(file)
        weights: dict[Any, Any] | Ordered = find_weights(root, None, place).weights
        for name, tensor in own.items():
            weights[name] = weights[tensor.tied_to] if tensor.tied_to else TorchTensor.of(tensor.data, tensor.shape)
        writer = RewritingWriter(without_optimizers(root), weights)
        yield Rewrite(place, writer.file(place.name, Content(table.tensors, metadata)), part, None)
