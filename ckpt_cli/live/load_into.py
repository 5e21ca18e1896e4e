"""Loads any checkpoint into a module, one tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Tensor, is_extra_state
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.keys import KeyRules
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.runs.opening import PathLike
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.transforms.select import with_rules
from ckpt_cli.live.loading import opened, read_entry, read_state_dict, warn
from ckpt_cli.live.masters import Masters, engine_around, is_engine
from ckpt_cli.live.objects import holds_inert
from ckpt_cli.live.tables import IN_MEMORY, table_of_module, table_of_state_dict
from ckpt_cli.live.targets import Targets
from ckpt_cli.live.tensors import import_torch

Renames = str | Sequence[str] | Mapping[str, str]
Transform = Callable[[Any], Any]


def load_into(
    model: Any,
    path_or_dict: PathLike | Checkpoint | Mapping[str, Any],
    strict: bool = False,
    rename: Renames = (),
    post_process: Transform | None = None,
    *,
    tag: str | None = None,
    key: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    auto_rename: bool = False,
    min_coverage: float = 0.0,
    trusted: bool = False,
) -> Match:
    """Copy what fits into `model`, and report the rest as `ckpt load-mismatch` does.

    The model is left untouched if nothing matches, if a CRC fails, or if `strict` or `min_coverage` is not met.
    Under ZeRO-3, call it on every rank.
    """
    import_torch("load_into")
    module = model.module if is_engine(model) else model  # an engine's own keys begin with `module.`
    if isinstance(path_or_dict, Mapping):
        inner = path_or_dict.get("state_dict")
        checkpoint = table_of_state_dict(inner if isinstance(inner, Mapping) else path_or_dict, "the state dict")
    else:
        checkpoint = opened(path_or_dict, tag, key)
    if post_process is not None:
        checkpoint = post_processed(checkpoint, post_process, trusted)
    rules = KeyRules(_listed(include), _listed(exclude), rename=_rules(rename))
    warn(rules.unused(checkpoint.entries))
    state = module.state_dict(keep_vars=True)
    report = match(with_rules(checkpoint, rules), table_of_module(module, type(module).__name__, state), auto_rename)
    if not report.loaded or (strict and not report.loads) or report.coverage < min_coverage:
        raise CkptError("mismatch" if report.loaded else "nothing-matched", str(report), checkpoint.location)

    saved = {name: report.checkpoint.entries[report.sources[name]] for name in report.loaded}
    extra_state = _checked(saved, report.checkpoint, trusted)
    engine = engine_around(model)
    targets = Targets(module, state, None if engine is None else Masters(engine))
    try:
        with Stream(remote=checkpoint.is_remote) as stream:
            for name, entry in saved.items():
                if name not in extra_state:
                    targets.put(name, read_entry(entry, stream, trusted))
    except CkptError as error:
        hint = "The model now holds only a part of the checkpoint. Do not use it until it has been loaded again."
        raise type(error).of([replace(error.problems[0], hint=hint), *error.problems[1:]]) from None
    for name, value in extra_state.items():
        targets.put_extra_state(name, value)
    targets.finish()
    return report


def post_processed(checkpoint: Checkpoint, transform: Transform, trusted: bool = False) -> Checkpoint:
    """`transform` gets the whole state dict, and returns another or changes that one."""
    state = read_state_dict(checkpoint, None, trusted)
    result = transform(state)
    entries = table_of_state_dict(state if result is None else result, "the result of the post-process").entries
    absent = {name: entry for name, entry in checkpoint.absent.items() if name not in entries}
    return replace(checkpoint, entries={**entries, **absent}, layout=IN_MEMORY, module_versions=None)


def _listed(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _rules(rename: Renames | None) -> list[str]:
    return [f"{old}={new}" for old, new in rename.items()] if isinstance(rename, Mapping) else _listed(rename or ())


def _checked(saved: Mapping[str, Any], checkpoint: Checkpoint, trusted: bool) -> dict[str, Any]:
    """Compares the CRCs of all that will be loaded, before the model is touched. Returns the extra state."""
    tensors = {name: entry for name, entry in saved.items() if isinstance(entry, Tensor) and not is_extra_state(name)}
    has_crcs = checkpoint.layout != IN_MEMORY and not all(
        file.location.name.endswith((".safetensors", ".json")) for file in checkpoint.files
    )
    with Stream(remote=checkpoint.is_remote) as stream:
        if has_crcs:
            stream.scan("Checking", [[tensor.data] for tensor in tensors.values()], lambda *_: None)
        extra_state = {name: read_entry(entry, stream, trusted) for name, entry in saved.items() if name not in tensors}
    if inert := [name for name, value in extra_state.items() if holds_inert(value)]:
        message = f"the extra state {', '.join(inert)} holds objects, which were left inert."
        warn([Problem("inert", message, str(checkpoint.location), "If you trust the file, pass trusted=True.")])
    return extra_state
