"""The files that go beside the weights in a folder output."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.copies import checked_copy
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.io.audience import audience_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models.config import CONFIG, config_with_dtype, dtypes_in, without_dtypes
from ckpt_cli.core.models.folders import TEMPLATES, TOKENIZER
from ckpt_cli.core.models.model_files import is_known, is_licence, is_settings
from ckpt_cli.core.models.rope import with_both_ropes
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.writers.private import Redaction

_BLOCK_NBYTES = 8 << 20
_OVER_THE_CONFIG = re.compile(r"generation_config\.json|modules\.json|\w*quant\w*_config\.json")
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
    replaced_config = False
    has_new_config = False
    for name, source in sources.items():
        existing, is_large = out / name, source.open().nbytes > limits.TEXT_NBYTES
        is_there = existing.is_file()
        is_source = is_there and _is_same_place(existing, source)
        whole = None
        if not is_large:
            whole = config_with_dtype(source, dtype, settings) if name == CONFIG else source.read_whole()
        is_kept = is_there and (is_source or not force)
        content = whole if whole is None or is_kept else redaction.of_file(name, whole)
        if is_there and _holds(existing, source, content):
            continue
        held = _small_content(existing) if is_there else None
        is_alike = is_there and _is_alike(name, held, whole, redaction)
        if not is_kept:
            has_new_config |= name == CONFIG and not is_alike
            file = checked_copy(name, source.open()) if content is None else OutputFile.of(name, content)
            files.append(replace(file, audience=audience_of([source])))
            replaced_config |= name == CONFIG and is_there and not _is_same_type(held, whole)
        elif not is_alike and not is_licence(name):
            (own if is_source else others).append(name)
        elif name == CONFIG and not dtypes_in(_parsed(name, held)) <= dtypes_in(_parsed(name, whole)):
            message = f"keeps its own {name}, which gives another dtype than the {dtype.name} of these weights"
            hint = "Write to a new folder. --force replaces that file too, unless it is the one that was read."
            warnings.append(Problem("config-kept", message, str(out), hint))
    if own:
        message = f"holds the only {some_of(own)} that there is, and these weights need another"
        raise CkptError("exists", message, out, "Choose another output.")
    if others:
        message = f"already holds another {some_of(others)} than these weights need"
        raise CkptError("exists", message, out, "Pass --force to replace it, or choose another output.")
    _refuse_leftovers(sources, out, replaced_config)
    if has_new_config and out.is_folder():
        _refuse_stale_settings(sources, out)
    return files, warnings


def _is_alike(name: str, held: bytes | None, due: bytes | None, redaction: Redaction) -> bool:
    """Whether the two differ only in their layout, their dtypes, and what an export takes out."""
    if held is None or due is None:
        return False
    one, other = (Redaction(redaction.run, redaction.added).of_file(name, each) for each in (held, due))
    old, new = _parsed(name, one), _parsed(name, other)
    return one == other or (old is not None and _essence(old) == _essence(new))


def _essence(settings: Any) -> Any:
    return without_dtypes(with_both_ropes(settings))


def _refuse_stale_settings(sources: Mapping[str, Location], out: Location) -> None:
    """These override a config, and were written for another than the one that the folder now gets."""
    if stale := [name for name in out.listing() if _OVER_THE_CONFIG.fullmatch(name) and name not in sources]:
        message = f"already holds {some_of(stale)}, which a loader would take for this model's"
        raise CkptError("exists", message, out, "Move it away, or choose another output.")


def _is_same_type(held: bytes | None, due: bytes | None) -> bool:
    configs = (_parsed(CONFIG, each) for each in (held, due))
    one, other = (each.get("model_type") if isinstance(each, dict) else None for each in configs)
    return one == other


def _refuse_leftovers(sources: Mapping[str, Location], out: Location, was_other_model: bool) -> None:
    """Nothing of the output's would replace these files, yet a loader would read them with it."""
    tokenizer = [source.parent for name, source in sources.items() if TOKENIZER.fullmatch(name)]
    has_tokenizer = bool(tokenizer) and out.is_folder() and not _is_same_place(tokenizer[0], out)
    if not has_tokenizer and not was_other_model:
        return

    def is_read(name: str) -> bool:
        if was_other_model:
            return is_known(name) and not is_licence(name)
        return name in _OVERRIDING or bool(TEMPLATES.fullmatch(name))

    names = {name.partition("/")[0] for name in sources}
    if stale := [name for name in out.listing() if name not in names and is_read(name)]:
        message = f"already holds {some_of(stale)}, which a loader would take for this model's"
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
