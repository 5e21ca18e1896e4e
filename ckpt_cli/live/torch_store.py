"""`Restorer`'s files for plain torch: `restore.pt` and `restore_backup.pt`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.errors import CkptError, UnsupportedError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.kinds import PARTS
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.runs.choose import ResumeChoice, reason_against
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, is_extra_state
from ckpt_cli.core.trainers.restorer import RESTORE_FILE
from ckpt_cli.live import stored
from ckpt_cli.live.agreement import on_every_rank, on_first_rank
from ckpt_cli.live.fit import optimizer_misfit
from ckpt_cli.live.quantized import as_plain, as_quantized
from ckpt_cli.live.resume import Ladder, Resumed, Terms, keep_schedule, report_of
from ckpt_cli.live.save import replace_file, with_weights_as
from ckpt_cli.live.tables import hollow_names, table_of_module, with_values
from ckpt_cli.live.tensors import import_torch
from ckpt_cli.live.usage import require_having
from ckpt_cli.live.values import resume_findings


class TorchStore:
    name = RESTORE_FILE

    def __init__(self, folder: Path, model: Any, parts: stored.Parts, dtype: Any, retries: int) -> None:
        self._path, self._parts, self._dtype, self._retries = folder / self.name, parts, dtype, retries
        self.module, self.optimizer = _unwrapped(model), parts.optimizer
        if any(
            hasattr(each, "device_mesh") or hasattr(each, "ds_id") or hasattr(each, "_fsdp_flattened")
            for each in self.module.parameters()
        ):
            hint = "Under DeepSpeed, give the engine. Under FSDP, use torch.distributed.checkpoint."
            raise UnsupportedError("sharded-model", "this model is sharded, so one rank cannot save it", hint=hint)
        if parts.optimizer is not None:
            require_having("optimizer", parts.optimizer, "param_groups")

    def require_resumable(self, at_least: Level) -> None:
        self._parts.states()
        if on_meta := [name for name, each in self._weights().items() if getattr(each, "is_meta", False)]:
            message = f"{some_of(on_meta)} are on the meta device, and have no values to save"
            raise CkptError("no-values", message, hint="Call `model.to_empty(device=...)`, and initialize them first.")

    def as_read(self, table: Checkpoint) -> Checkpoint:
        """What a reader of the save will know of the model: its buffers, but not which parameters are trained."""
        parameters = (item for item in table.tensors.items() if item[1].role in (Role.TRAINABLE, Role.FROZEN))
        unknown = {name: replace(tensor, role=Role.UNKNOWN) for name, tensor in parameters}
        return replace(table, entries={**table.entries, **unknown})

    def _table(self) -> Checkpoint:
        return table_of_module(self.module, self.name, with_values(self.module.state_dict(keep_vars=True)))

    def _weights(self) -> Any:
        """Without the entries that hold no value yet, and those that a reader would take for a hollow save."""
        weights, entries = self.module.state_dict(), self._table().entries
        for name in (weights.keys() - entries.keys()) | set(hollow_names(entries)):
            del weights[name]
        weights = self._parts.storable(weights, "model")
        if self._dtype is not None:
            weights, overflows = with_weights_as(weights, self._dtype)
            if overflows:  # no run would resume from it, so it cannot be accepted
                raise CkptError.of(overflows)
        return as_plain(weights)

    def save(self, record: Mapping[str, Any]) -> None:
        def write() -> None:
            weights, tensors = self._weights(), self._table().tensors
            if not tensors:
                hint = "Run one batch through a lazy model before its first save."
                raise CkptError("no-tensors", "was not saved, since the model has no weights yet", self._path, hint)
            state = {**record, "model": weights, **self._parts.states(), "parameters": self._optimized_names()}
            state["buffer_names"] = [name for name, tensor in tensors.items() if tensor.role is Role.BUFFER]
            replace_file(state, self._path, True, self._retries)

        on_first_rank(write)

    def record_of(self, choice: ResumeChoice) -> dict[Any, Any]:
        return stored.outline_of(choice.save.path)

    def plan(self, choice: ResumeChoice, terms: Terms, saved: Mapping[Any, Any]) -> Resumed:
        checkpoint, ladder = choice.health.checkpoint, Ladder()
        assert checkpoint is not None
        if not isinstance(saved.get("model"), dict):
            hint = "Take its weights over with `ckpt_cli.load_into`, and give `Restorer` a new folder."
            raise UnsupportedError("unknown-format", "has no state dict under `model`", checkpoint.location, hint)
        if choice.health.problems:
            ladder.step_down(choice.level, reason_against(choice.health))
        ladder.step_down(Level.NO_SCHEDULER, self._parts.scheduler_misfit(saved))
        ladder.step_down(Level.NO_OPTIMIZER, self._optimizer_misfit(saved))
        weights = as_quantized(stored.load(choice.save.path, self._parts.trusted, is_glance=True)["model"])
        report = self._match(weights, _observers(self.module))
        if not report.loaded:
            raise CkptError("nothing-matched", str(report), checkpoint.location)
        ladder.step_down(Level.PARTIAL, None if report.loads_strictly else str(report))
        ladder.require(terms.at_least, checkpoint.location)
        # It is the whole of this model, whatever the names of the folders around it suggest.
        warnings = [each for each in choice.health.warnings if each.kind not in PARTS]
        choice = replace(choice, health=replace(choice.health, warnings=warnings))
        report = replace(report, checkpoint=replace(report.checkpoint, location=checkpoint.location))
        return report_of(choice, ladder, terms.gate, resume_findings(report))

    def moved(self, plan: Resumed, path: Location) -> Resumed:
        return replace(plan, path=str(path))

    def load(self, plan: Resumed) -> tuple[Resumed, Mapping[Any, Any]]:
        level, parts = Level(str(plan.level)), self._parts
        saved: dict[Any, Any] = {}

        def load() -> None:
            saved.update(stored.load(Location(str(plan.path)), parts.trusted))
            self._load_weights(as_quantized(saved["model"]), level is Level.PARTIAL)
            if level is Level.FULL and parts.scheduler is not None:
                parts.scheduler.load_state_dict(saved["scheduler"])
            if level.reaches(Level.NO_SCHEDULER) and parts.optimizer is not None:
                fresh = [dict(group) for group in parts.optimizer.param_groups]
                parts.optimizer.load_state_dict(saved["optimizer"])
                if level is Level.NO_SCHEDULER:
                    keep_schedule(parts.optimizer.param_groups, fresh)
            if level.reaches(Level.NO_OPTIMIZER) and parts.scaler is not None and saved.get("scaler"):
                parts.scaler.load_state_dict(saved["scaler"])

        on_every_rank(load)
        return plan, saved

    def _match(self, weights: Mapping[str, Any], self_sizing: Collection[int] = ()) -> Match:
        """As `load_state_dict` would find them. It gives lazy tensors, and those in `self_sizing`, the saved shape."""
        state = self.module.state_dict(keep_vars=True)
        valued, widths = with_values(state), _lazy_widths(self.module)
        wanted, offered = {}, dict(weights)
        for name, own in state.items():
            if name not in weights:
                if name in valued and getattr(own, "shape", None) != (0,):  # else a save may have left it out
                    wanted[name] = own
            elif name not in valued:
                saved, width = weights[name], widths.get(id(own))
                wanted[name] = saved.new_empty((width, *saved.shape[1:]), device="meta") if width else saved
            else:
                wanted[name] = weights[name] if id(own) in self_sizing else own
                if not is_extra_state(name) and _packed_shapes(own) != _packed_shapes(weights[name]):
                    del offered[name]
        model = table_of_module(self.module, type(self.module).__name__, wanted)
        return match(table_of_module(self.module, self.name, offered), model)

    def _load_weights(self, weights: Any, is_partial: bool) -> None:
        """Through `load_state_dict`, so that the modules' own hooks run, and the model keeps its dtype and device."""
        own = with_values(self.module.state_dict(keep_vars=True))
        if is_partial:  # some modules raise unless all of their keys are given
            report = self._match(weights)
            fitting = {name: weights[report.sources[name]] for name in report.loaded}
            weights = self.module.state_dict()
            weights.clear()  # only its `_metadata` is kept
            weights.update(own | fitting)
        for name, tensor in own.items():
            if name in weights and str(getattr(tensor, "layout", "")).endswith(("csr", "csc", "bsr", "bsc")):
                tensor.resize_as_sparse_(weights[name].to(tensor.device))  # copying needs as many stored elements
        self.module.load_state_dict(weights, strict=False)

    def _optimized_names(self) -> list[list[str | None]] | None:
        """torch matches an optimizer's state to parameters by position alone, so their names are kept too."""
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        groups = None if self._parts.optimizer is None else self._parts.optimizer.param_groups
        return None if groups is None else [[names.get(id(each)) for each in group["params"]] for group in groups]

    def _optimizer_misfit(self, saved: Mapping[Any, Any]) -> str | None:
        optimizer, state = self._parts.optimizer, saved.get("optimizer")
        if optimizer is None:
            return None
        if not isinstance(state, dict):
            return "it holds no state of an optimizer"
        if saved.get("parameters") not in (None, self._optimized_names()):
            return "its optimizer held other parameters than this one, or held them in another order"
        states = (state.get("state") or {}).values()
        names = {key for each in states for key, value in each.items() if isinstance(value, TorchTensor)}
        groups = state.get("param_groups") or ()
        return self._parts.other_class("optimizer", saved) or optimizer_misfit(optimizer, groups, names)


def _observers(module: Any) -> set[int]:
    """The buffers of torch's quantization observers, for saves that do not record which buffers were resized."""
    owners = (each for each in module.modules() if type(each).__module__.startswith("torch.ao."))
    return {id(buffer) for owner in owners for buffer in owner.buffers(recurse=False)}


def _lazy_widths(module: Any) -> dict[int, int | None]:
    """A lazy layer knows its number of outputs, and torch would load another number over it."""
    return {
        id(parameter): getattr(owner, "out_features", None) or getattr(owner, "out_channels", None)
        for owner in module.modules()
        if not getattr(owner, "transposed", False)
        for parameter in owner.parameters(recurse=False)
    }


def _packed_shapes(value: Any) -> list[Any]:
    """Of quantized weights, which a table holds without their shapes, and which load over any other shape."""
    members = value if isinstance(value, tuple) else [value] if getattr(value, "is_quantized", False) else []
    return [getattr(member, "shape", None) for member in members]


def _unwrapped(model: Any) -> Any:
    """Keys are saved without `module.` and `_orig_mod.`, so a run may resume with or without those wrappers."""
    parallel = import_torch("Restorer").nn.parallel
    if isinstance(model, parallel.DistributedDataParallel | parallel.DataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if "_orig_mod" in dict(model.named_children()) else model
