"""Loads any checkpoint into a module, one tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Tensor, is_extra_state
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.keys import KeyRules
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.runs.opening import PathLike
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.transforms.select import with_rules
from ckpt_cli.live.loading import check_crcs, opened, read_entry, read_state_dict, require_chosen, warn
from ckpt_cli.live.masters import Masters, engine_around, is_engine
from ckpt_cli.live.objects import holds_inert
from ckpt_cli.live.tables import IN_MEMORY, table_of_module, table_of_state_dict
from ckpt_cli.live.targets import Targets
from ckpt_cli.live.tensors import import_torch
from ckpt_cli.live.usage import require_flags, require_having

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
    module = model.module if is_engine(model) else model  # an engine's own keys begin with `module.`
    if isinstance(path_or_dict, Mapping):
        inner = path_or_dict.get("state_dict")
        checkpoint = table_of_state_dict(inner if isinstance(inner, Mapping) else path_or_dict, "the state dict")
        require_chosen(checkpoint, tag, None if key == "state_dict" and inner is not None else key)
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
    _refuse_other_ranks_experts(module, report)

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
    tensors = [*module.named_parameters(), *module.named_buffers()]
    if on_meta := [name for name, tensor in tensors if tensor.is_meta]:
        message = f"has no values for {folded_text(on_meta)}, which are still on the meta device."
        warn([Problem("no-values", message, str(checkpoint.location), "Give them values before the model runs.")])
    return report


def _refuse_other_ranks_experts(module: Any, report: Match) -> None:
    """Every rank numbers its own experts from 0, so by name all ranks would get the first ones."""
    is_split = any(getattr(each, "ep_size", 1) > 1 for each in module.modules() if hasattr(each, "deepspeed_moe"))
    sides = (report.loaded, report.unexpected_keys)
    if is_split and all(any("deepspeed_experts." in name for name in names) for names in sides):
        message = "holds all the experts, and each rank of this model has only some of them"
        hint = 'Use `ckpt_cli.resume`, or load the rest with exclude="*deepspeed_experts*".'
        raise UnsupportedError("expert-parallel", message, report.checkpoint.location, hint)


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
    check_crcs(checkpoint, tensors.values())
    with Stream(remote=checkpoint.is_remote) as stream:
        extra_state = {name: read_entry(entry, stream, trusted) for name, entry in saved.items() if name not in tensors}
    if inert := [name for name, value in extra_state.items() if holds_inert(value)]:
        message = f"the extra state {', '.join(inert)} holds objects, which were left inert."
        warn([Problem("inert", message, str(checkpoint.location), "If you trust the file, pass trusted=True.")])
    return extra_state
