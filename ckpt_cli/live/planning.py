"""Decides what of a checkpoint goes into a module, and refuses a wrong load while the module is still untouched."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.matching.codes import as_model_takes
from ckpt_cli.core.matching.comparing import renaming_is_not_enough
from ckpt_cli.core.matching.report import Key, Match, OtherShape
from ckpt_cli.core.names import without_wrappers
from ckpt_cli.core.runs.missing import diagnose_hollow
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules
from ckpt_cli.live.adapters import LiveKeys, live_keys, scale_findings
from ckpt_cli.live.gating import pass_gate
from ckpt_cli.live.naming import match_module, without_trainers_names
from ckpt_cli.live.tables import IN_MEMORY, table_of_module
from ckpt_cli.live.values import read_extra_state, value_findings

_WITHOUT_VALUES = ("not-saved", "hollow")


@dataclass(frozen=True)
class LoadOptions:
    gate: Gate
    trusted: bool = False
    keys: KeyRules = field(default_factory=KeyRules)
    auto_rename: bool = False
    strict: bool | None = None
    """None wants all of the model that `keys` do not leave out; True all of it; False whatever fits."""
    min_coverage: float = 0.0
    partial_hint: str = "To load only what fits, pass strict=False, or a bar such as min_coverage=0.9."

    @property
    def is_partial(self) -> bool:
        return bool(self.min_coverage) if self.strict is None else not self.strict


@dataclass(frozen=True)
class Load:
    report: Match
    state: dict[str, Any]
    """The module's own tensors."""
    extra_state: dict[str, Any]
    """The saved values that are no plain tensors, which have been read already."""


def plan_load(module: Any, checkpoint: Checkpoint, options: LoadOptions) -> Load:
    """Reads all that will be loaded, so a CRC that fails does so here."""
    state, gate = module.state_dict(keep_vars=True), options.gate
    model = table_of_module(module, type(module).__name__, state)
    if checkpoint.layout != IN_MEMORY:  # else a post-process has taken that on itself
        checkpoint = without_trainers_names(checkpoint, model)
        if options.auto_rename and (nonsense := renaming_is_not_enough(checkpoint, model)):
            raise CkptError.of(nonsense)
    chosen, _ = as_model_takes(with_rules(checkpoint, options.keys), model)
    # The model shows which frozen weights are lacking, if any.
    pass_gate(gate, [each for each in chosen.warnings if each.kind != "frozen-not-saved"], chosen.problems)
    live = live_keys(module, state, chosen)
    report = match_module(live.applied_to(chosen), model, options.auto_rename)
    if not report.loaded:
        raise CkptError("nothing-matched", str(report), checkpoint.location)
    _refuse_other_ranks_experts(module, report)
    if report.coverage < options.min_coverage:
        raise CkptError("mismatch", str(report), checkpoint.location, f"The bar is {options.min_coverage:.1%}.")
    findings = list(scale_findings(module, report.loaded, checkpoint))
    if options.is_partial:
        gate = gate.accepting(["no-values"])
    else:
        left_out = () if options.strict else _left_out(checkpoint, options.keys, state, live)
        findings += _lacking(report, left_out, options, is_adapters_file=bool(live.by_saved))
    findings += _left_on_meta(module, state, report)
    gate.check(findings)  # before the whole checkpoint is read
    extra_state, inert = read_extra_state(report, options.trusted)
    pass_gate(gate, [*findings, *inert, *value_findings(report, report.loaded)])
    return Load(report, state, extra_state)


def _left_out(checkpoint: Checkpoint, keys: KeyRules, names: Collection[str], live: LiveKeys) -> set[str]:
    """Those of the model's `names` that the caller has asked not to load."""
    unwanted = [live.key_for(keys.new_name(name)) for name in checkpoint.entries if not keys.keeps(name)]
    dropped = set(map(without_wrappers, [*unwanted, *live.of_others]))
    excluding = KeyRules(exclude=keys.exclude)
    return {name for name in names if without_wrappers(name) in dropped or not excluding.keeps(name)}


def _lacking(
    report: Match, left_out: Collection[str], options: LoadOptions, is_adapters_file: bool
) -> Iterator[Problem]:
    """Raises if the checkpoint is of another model. One of this model that lacks values can be accepted."""
    path = str(report.checkpoint.location)
    differing: list[Key | OtherShape] = [key for key in report.missing if key.name not in left_out]
    differing += [*report.unexpected, *report.shape_mismatch]
    differing = [key for key in differing if not key.cause.is_harmless]
    # An adapter's file lacks its base, as a save without frozen parameters does.
    plain = (key for key in report.missing if not is_adapter_key(key.name))
    base = {key.name for key in plain if is_adapters_file or key.cause.kind == "adapter"}
    if any(key.cause.kind not in _WITHOUT_VALUES and key.name not in base for key in differing):
        raise CkptError("mismatch", str(report), path, options.partial_hint)
    hollow = diagnose_hollow(report.checkpoint)
    for cause in dict.fromkeys(key.cause for key in differing):
        names = tuple(key.name for key in differing if key.cause == cause)
        if cause.kind == "hollow" and hollow is not None:
            yield replace(hollow, tensors=names)
            continue
        is_listed = names[0] in report.sources
        message = f"has no values for {folded_text(names)}, which would keep the model's own. {cause.message}"
        hint = "If the model holds the right ones already, as a pretrained base does, pass allow_missing=True."
        yield Problem("missing-weights" if is_listed else "frozen-not-saved", message, path, hint, names)


def _left_on_meta(module: Any, state: dict[str, Any], report: Match) -> list[Problem]:
    filled = {id(state[name]) for name in report.loaded}
    tensors = [*module.named_parameters(), *module.named_buffers()]
    if not (names := [name for name, tensor in tensors if tensor.is_meta and id(tensor) not in filled]):
        return []
    message = f"has no values for {folded_text(names)}, which would stay on the meta device"
    hint = "Give them values first. A buffer that is not persistent is in no checkpoint."
    return [Problem("no-values", message, str(report.checkpoint.location), hint, tuple(names))]


def _refuse_other_ranks_experts(module: Any, report: Match) -> None:
    """Every rank numbers its own experts from 0, so by name all ranks would get the first ones."""
    is_split = any(getattr(each, "ep_size", 1) > 1 for each in module.modules() if hasattr(each, "deepspeed_moe"))
    sides = (report.loaded, report.unexpected_keys)
    if is_split and all(any("deepspeed_experts." in name for name in names) for names in sides):
        message = "holds all the experts, and each rank of this model has only some of them"
        hint = 'Use `ckpt_cli.resume`, or load the rest with exclude="*deepspeed_experts*".'
        raise UnsupportedError("expert-parallel", message, report.checkpoint.location, hint)
