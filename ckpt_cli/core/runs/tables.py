"""From a source to its table."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ckpt_cli.core.adapters.layers import with_frozen_inferred
from ckpt_cli.core.containers.metadata import ROUNDED_TO
from ckpt_cli.core.errors import CkptError, DamagedError
from ckpt_cli.core.layouts import slimmed
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.layouts.sources import read_source
from ckpt_cli.core.models import quantized
from ckpt_cli.core.models.folders import Surroundings
from ckpt_cli.core.models.model import Model
from ckpt_cli.core.numbering import step_in_name
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.trainers import registry


def open_source(source: Source, options: ReadOptions) -> Checkpoint:
    if options.also and not source.is_tag:
        raise CkptError("usage", "--also is for tags, and this is not one", source.location)
    if source.adapter and not source.location.is_file():
        raise DamagedError("missing-file", "is missing", source.location, "The save died before it was whole.")
    checkpoint = read_source(source, replace(options, optimizer_folder=registry.optimizer_folder(source.location)))
    if options.key is None and not options.without_averages and (key := registry.averaged_key(checkpoint)):
        checkpoint = read_source(source, replace(options, key=key))
    slimmed.require_known_format(checkpoint.metadata, source.location)
    if dtype := checkpoint.metadata.get(ROUNDED_TO):
        checkpoint = amended(checkpoint, notes=[f"{source.name} was rounded to {dtype} when it was slimmed."])
    checkpoint = replace(
        checkpoint, tag=source.name if source.is_tag else None, save_folder=source.save_folder, adapter=source.adapter
    )
    checkpoint = with_frozen_inferred(quantized.recognise(registry.recognise(checkpoint)))
    if checkpoint.run.is_torch and checkpoint.run.step is None:
        step = step_in_name(source.name, source.save_folder.name)
        checkpoint = replace(checkpoint, run=replace(checkpoint.run, step=step))
    return replace(checkpoint, model=Model.found_in(Surroundings(partial(registry.config_folders, checkpoint))))
