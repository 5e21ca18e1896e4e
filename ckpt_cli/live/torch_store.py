"""`Restorer`'s files for plain torch: `restore.pt` and `restore_backup.pt`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.errors import CkptError, UnsupportedError
from ckpt_cli.core.frameworks.names import RESTORE_FILE
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.runs.choose import Choice, reason_against
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.live import stored
from ckpt_cli.live.agreement import on_every_rank, on_first_rank
from ckpt_cli.live.fit import optimizer_misfit
from ckpt_cli.live.load_into import load_into
from ckpt_cli.live.resume import Ladder, Resumed, keep_schedule, report_of
from ckpt_cli.live.save import save, with_weights_as
from ckpt_cli.live.tables import table_of_module
from ckpt_cli.live.tensors import import_torch


class TorchStore:
    name = RESTORE_FILE

    def __init__(self, folder: Path, model: Any, parts: stored.Parts, dtype: Any, retries: int) -> None:
        self._path, self._parts, self._dtype, self._retries = folder / self.name, parts, dtype, retries
        self.module = _unwrapped(model)
        if any(
            hasattr(each, "device_mesh") or hasattr(each, "ds_id") or hasattr(each, "_fsdp_flattened")
            for each in self.module.parameters()
        ):
            hint = "Under DeepSpeed, give the engine. Under FSDP, use torch.distributed.checkpoint."
            raise UnsupportedError("sharded-model", "this model is sharded, so one rank cannot save it", hint=hint)
        parts.states()  # what cannot be stored is refused now, not a thousand steps on

    def save(self, record: Mapping[str, Any]) -> None:
        def write() -> None:
            weights = self._parts.storable(self.module.state_dict(), "model")
            if self._dtype is not None:
                weights = with_weights_as(weights, self._dtype)
            state = {**record, "model": weights, **self._parts.states(), "parameters": self._optimized_names()}
            save(state, self._path, retries=self._retries)

        on_first_rank(write)

    def record_of(self, choice: Choice) -> dict[Any, Any]:
        return stored.outline_of(choice.candidate.path)

    def plan(self, choice: Choice, at_least: Level, saved: Mapping[Any, Any]) -> Resumed:
        checkpoint, ladder = choice.finding.checkpoint, Ladder()
        assert checkpoint is not None
        if not isinstance(saved.get("model"), dict):
            hint = "Take its weights over with `ckpt_cli.load_into`, and give `Restorer` a new folder."
            raise UnsupportedError("unknown-format", "has no state dict under `model`", checkpoint.location, hint)
        if choice.finding.problems:
            ladder.step_down(choice.level, reason_against(choice.finding))
        ladder.step_down(Level.NO_SCHEDULER, self._parts.scheduler_misfit(saved))
        ladder.step_down(Level.NO_OPTIMIZER, self._optimizer_misfit(saved))
        report = match(checkpoint, table_of_module(self.module, type(self.module).__name__))
        if not report.loaded:
            raise CkptError("nothing-matched", str(report), checkpoint.location)
        ladder.step_down(Level.PARTIAL, None if report.loads_strictly else str(report))
        ladder.require(at_least, checkpoint.location)
        return report_of(choice, ladder)

    def moved(self, plan: Resumed, path: Location) -> Resumed:
        return replace(plan, path=str(path))

    def load(self, plan: Resumed) -> tuple[Resumed, Mapping[Any, Any]]:
        level, parts = Level(str(plan.level)), self._parts
        saved: dict[Any, Any] = {}

        def load() -> None:
            saved.update(stored.load(Location(str(plan.path)), parts.trusted))
            # Both copy into the model's own tensors, and so keep its dtype and device.
            if level is Level.PARTIAL:
                load_into(self.module, {"state_dict": saved["model"]})
            else:
                self.module.load_state_dict(saved["model"])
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


def _unwrapped(model: Any) -> Any:
    """Keys are saved without `module.` and `_orig_mod.`, so a run may resume with or without those wrappers."""
    parallel = import_torch("Restorer").nn.parallel
    if isinstance(model, parallel.DistributedDataParallel | parallel.DataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if "_orig_mod" in dict(model.named_children()) else model
