"""Reads a source through its layout, or through what `prune` left in its place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.rebuild import PastLimitError
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry, slimmed
from ckpt_cli.core.layouts.layout import Layout, Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.table.checkpoint import Checkpoint

# What goes wrong when a file parses, but holds other things than its layout promises.
_SURPRISES = (AttributeError, ArithmeticError, LookupError, RecursionError, StopIteration, TypeError, ValueError)


def file_source(file: Location) -> Source:
    return Source(registry.FILES, file, file.name, file.parent)


def tag_source(folder: Location) -> Source:
    return Source(registry.TAGS, folder, folder.name, folder.parent)


def read_source(source: Source, options: ReadOptions) -> Checkpoint:
    with _expecting_layout(source):
        return _layout_now(source).read(source, options)


def counters_of(source: Source) -> Any:
    with _expecting_layout(source):
        return _layout_now(source).counters(source)


def _layout_now(source: Source) -> Layout:
    is_slimmed = source.layout is not registry.FILES and slimmed.left_to_remove(source) is not None
    return registry.SLIMMED if is_slimmed else source.layout


@contextmanager
def _expecting_layout(source: Source) -> Iterator[None]:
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
