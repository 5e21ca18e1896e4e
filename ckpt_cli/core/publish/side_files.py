"""The files that go beside the weights in a folder output."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.copies import checked_copy
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.frameworks.huggingface import CONFIG, TEMPLATES, TOKENIZER, config_with_dtype, without_dtypes
from ckpt_cli.core.frameworks.model_files import is_settings
from ckpt_cli.core.io.audience import audience_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.publish.private import Redaction
from ckpt_cli.core.stream.output import OutputFile

_BLOCK_NBYTES = 8 << 20
_OVERRIDING = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")


def side_files_for(
    sources: Mapping[str, Location],
    dtype: DType,
    settings: Mapping[str, object],
    out: Location,
    force: bool,
    redaction: Redaction,
) -> tuple[list[OutputFile], list[Problem]]:
    """A file that the output folder already has is replaced only with `force`, and never if it is the source."""
    files, warnings = [], []
    own: list[str] = []
    others: list[str] = []
    for name, source in sources.items():
        existing, is_large = out / name, source.open().nbytes > limits.TEXT_NBYTES
        is_there = existing.is_file()
        is_source = is_there and _is_same_place(existing, source)
        content = None
        if not is_large:
            content = config_with_dtype(source, dtype, settings) if name == CONFIG else source.read_whole()
            content = content if is_source else redaction.of_file(name, content)
        if is_there and _holds(existing, source, content):
            continue
        if not is_there or (force and not is_source):
            file = checked_copy(name, source.open()) if content is None else OutputFile.of(name, content)
            files.append(replace(file, audience=audience_of([source])))
            continue
        old, new = (_parsed(name, each) for each in (_small_content(existing), content))
        if old is None or without_dtypes(old) != without_dtypes(new):
            (own if is_source else others).append(name)
        elif old != new:
            message = f"keeps its own {name}, which gives another dtype than the {dtype.name} of these weights"
            hint = "Write to a new folder. --force replaces that file too, unless it is the checkpoint's own."
            warnings.append(Problem("companion-kept", message, str(out), hint))
    if own:
        message = f"is the checkpoint's own folder, and these weights need another {some_of(own)}"
        raise CkptError("exists", message, out, "Choose another output.")
    if others:
        message = f"already holds another {some_of(others)} than these weights need"
        raise CkptError("exists", message, out, "Pass --force to replace it, or choose another output.")
    _refuse_other_tokenizer(sources, out)
    return files, warnings


def _refuse_other_tokenizer(sources: Mapping[str, Location], out: Location) -> None:
    """Nothing of the output's would replace these files, yet a loader would prefer them to its own."""
    own = [source.parent for name, source in sources.items() if TOKENIZER.fullmatch(name)]
    if not own or not out.is_folder() or _is_same_place(own[0], out):
        return
    names = {name.partition("/")[0] for name in sources}
    if stale := [
        name for name in out.listing() if name not in names and (name in _OVERRIDING or TEMPLATES.fullmatch(name))
    ]:
        message = f"already holds {some_of(stale)}, which a loader would mix with this model's tokenizer"
        raise CkptError("exists", message, out, "Move it away, or choose another output.")


def _is_same_place(one: Location, other: Location) -> bool:
    return one == other if one.is_remote or other.is_remote else one.real_path() == other.real_path()


def _small_content(location: Location) -> bytes | None:
    return location.read_whole() if location.open().nbytes <= limits.TEXT_NBYTES else None


def _holds(existing: Location, source: Location, content: bytes | None) -> bool:
    """`content` is None for a file that is too large for memory, and is copied as it is."""
    if content is not None:
        return _small_content(existing) == content
    one, other = existing.open(), source.open()
    blocks = ((start, min(_BLOCK_NBYTES, one.nbytes - start)) for start in range(0, one.nbytes, _BLOCK_NBYTES))
    return one.nbytes == other.nbytes and all(one.read(*block) == other.read(*block) for block in blocks)


def _parsed(name: str, content: bytes | None) -> Any:
    """Settings are the same however they are laid out. None for any other file."""
    try:
        return json.loads(content) if content is not None and is_settings(name) else None
    except (ValueError, RecursionError):
        return None
