"""From a source to its table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.adapters.layers import with_frozen_inferred
from ckpt_cli.core.containers.metadata import ROUNDED_TO
from ckpt_cli.core.containers.rebuild import PastLimitError
from ckpt_cli.core.errors import CkptError, UnsupportedError
from ckpt_cli.core.layouts import registry, slimmed
from ckpt_cli.core.layouts.layout import Layout, Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.models import quantized
from ckpt_cli.core.models.folders import Surroundings
from ckpt_cli.core.models.model import Model
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.trainers import huggingface, lightning, torchtitan, verl
from ckpt_cli.core.trainers.names import step_in_name

# What goes wrong when a file parses, but holds other things than its layout promises.
_SURPRISES = (AttributeError, ArithmeticError, LookupError, RecursionError, StopIteration, TypeError, ValueError)


def open_source(source: Source, options: ReadOptions) -> Checkpoint:
    if options.also and not source.is_tag:
        raise CkptError("usage", "--also is for DeepSpeed tags, and this is not one", source.location)
    with expecting_layout(source):
        checkpoint = _layout_now(source).read(source, options)
    slimmed.require_known_format(checkpoint.metadata, source.location)
    if dtype := checkpoint.metadata.get(ROUNDED_TO):
        checkpoint = amended(checkpoint, notes=[f"{source.name} was rounded to {dtype} when it was slimmed."])
    checkpoint = replace(checkpoint, tag=source.name if source.is_tag else None, save_folder=source.save_folder)
    for framework in (lightning, huggingface, torchtitan, verl, quantized):
        checkpoint = framework.recognise(checkpoint)
    checkpoint = with_frozen_inferred(checkpoint)
    if checkpoint.run.is_torch and checkpoint.run.step is None:
        steps = (step for name in (source.name, source.save_folder.name) if (step := step_in_name(name)) is not None)
        checkpoint = replace(checkpoint, run=replace(checkpoint.run, step=next(steps, None)))
    return replace(checkpoint, model=Model.found_in(Surroundings(partial(huggingface.folders_around, checkpoint))))


def counters_of(source: Source) -> Any:
    with expecting_layout(source):
        return _layout_now(source).counters(source)


def _layout_now(source: Source) -> Layout:
    is_slimmed = source.layout is not registry.FILES and slimmed.left_to_remove(source) is not None
    return registry.SLIMMED if is_slimmed else source.layout


@contextmanager
def expecting_layout(source: Source) -> Iterator[None]:
    """Puts into words what a layout's code meets in a file that is not as it should be."""
    try:
        yield
    except PastLimitError as error:
        raise limits.exceeded(error.args[0], error.args[1], source.location) from None
    except _SURPRISES as error:
        raise UnsupportedError(
            "unexpected-structure",
            f"does not have the structure that its kind of checkpoint has ({type(error).__name__}: {error!s:.200})",
            source.location,
            "It is corrupt, or was written by modified code. If it loads in its framework, "
            "please report this with the output of --debug.",
        ) from error
