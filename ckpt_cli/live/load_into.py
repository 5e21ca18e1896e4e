"""Loads any checkpoint into a module, one tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.models import quantized
from ckpt_cli.core.runs.opening import PathLike
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.live.gating import Kinds, gate_of
from ckpt_cli.live.loading import opened, read_entry, read_state_dict
from ckpt_cli.live.masters import Masters, engine_around, is_engine
from ckpt_cli.live.planning import LoadOptions, plan_load
from ckpt_cli.live.tables import IN_MEMORY, table_of_state_dict
from ckpt_cli.live.targets import Targets
from ckpt_cli.live.tensors import import_torch
from ckpt_cli.live.usage import require_flags, require_having

Renames = str | Sequence[str] | Mapping[str, str]
Transform = Callable[[Any], Any]


def load_into(
    model: Any,
    path_or_dict: PathLike | Checkpoint | Mapping[str, Any],
    strict: bool | None = None,
    rename: Renames = (),
    post_process: Transform | None = None,
    *,
    tag: str | None = None,
    key: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    auto_rename: bool = False,
    min_coverage: float = 0.0,
    allow_missing: bool = False,
    trusted: bool = False,
    accept: Kinds = (),
) -> Match:
    """Load the whole of `model`, or raise and leave it untouched. The report is that of `ckpt load-mismatch`.

    `strict=False` or a `min_coverage` asks for a partial load, of what fits.
    For a sharded model or an engine, call it on every rank.
    """
    import_torch("load_into")
    require_having("model", model, "state_dict")
    require_flags("tag", strict=strict)  # where DeepSpeed's function has its tag
    require_flags(auto_rename=auto_rename, trusted=trusted)
    if post_process is not None:
        require_having("post_process", post_process, "__call__")
    if not 0 <= min_coverage <= 1:
        raise CkptError("usage", f"min_coverage={min_coverage} is not a share", hint="For 95%, give 0.95.")
    keys = KeyRules(_listed(include), _listed(exclude), rename=_rules(rename))
    options = LoadOptions(gate_of(accept, allow_missing), trusted, keys, auto_rename, strict, min_coverage)
    module = model.module if is_engine(model) else model  # an engine's own keys begin with `module.`
    if isinstance(path_or_dict, Mapping):
        inner = path_or_dict.get("state_dict")
        table = table_of_state_dict(inner if isinstance(inner, Mapping) else path_or_dict, "the state dict")
        checkpoint = opened(quantized.recognise(table), tag, None if key == "state_dict" and inner is not None else key)
    else:
        checkpoint = opened(path_or_dict, tag, key)
    if post_process is not None:
        checkpoint = post_processed(checkpoint, post_process, trusted)
    load = plan_load(module, checkpoint, options)

    report, engine = load.report, engine_around(model)
    targets = Targets(module, load.state, None if engine is None else Masters(engine))
    try:
        with Stream(remote=checkpoint.is_remote) as stream:
            for name in report.loaded:
                if name not in load.extra_state:
                    targets.put(name, read_entry(report.checkpoint.entries[report.sources[name]], stream, trusted))
        for name, value in load.extra_state.items():
            targets.put_extra_state(name, value)
    except CkptError as error:
        hint = "The model now holds only a part of the checkpoint. Do not use it until it has been loaded again."
        raise type(error).of([replace(error.problems[0], hint=hint), *error.problems[1:]]) from None
    targets.finish()
    return report


def post_processed(checkpoint: Checkpoint, transform: Transform, trusted: bool = False) -> Checkpoint:
    """`transform` gets the whole state dict, and returns another or changes that one."""
    state = read_state_dict(checkpoint, None, trusted)
    result = transform(state)
    entries = table_of_state_dict(state if result is None else result, "the result of the post-process").entries
    absent = {name: entry for name, entry in checkpoint.absent.items() if name not in entries}
    table = replace(checkpoint, entries={**entries, **absent}, layout=IN_MEMORY, module_versions=None)
    return quantized.recognise(table)


def _listed(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _rules(rename: Renames | None) -> list[str]:
    return [f"{old}={new}" for old, new in rename.items()] if isinstance(rename, Mapping) else _listed(rename or ())
