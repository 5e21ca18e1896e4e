"""`Restorer`'s files for a DeepSpeed engine: `deepspeed_restore/` and its backup, each with a `restore_ckpt.pt`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpt_cli.core.dtypes import precision_named
from ckpt_cli.core.errors import CkptError, UnsupportedError, some_of
from ckpt_cli.core.hints import command
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.runs.choose import ResumeChoice
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.table.checkpoint import Checkpoint, is_extra_state
from ckpt_cli.core.trainers.restorer import RESTORE_FOLDER, STEP_FILE, backup_name
from ckpt_cli.live import stored
from ckpt_cli.live.agreement import on_every_rank, on_first_rank
from ckpt_cli.live.quantized import holds_quantized
from ckpt_cli.live.resume import Plan, Resumed, Terms, load_planned, plan_for
from ckpt_cli.live.save import transaction_for, write_pickle
from ckpt_cli.live.trust import calls_in_saving


class EngineStore:
    name = RESTORE_FOLDER

    def __init__(self, folder: Path, engine: Any, parts: stored.Parts, dtype: Any, retries: int) -> None:
        if dtype is not None:
            name = precision_named(dtype).name
            export = command("convert-zero", folder / self.name, folder / f"export-{name}", "--dtype", name)
            hint = f"Leave out `dtype`. After a save, {export} exports the weights in that precision."
            raise CkptError("usage", "DeepSpeed resumes from its fp32 masters, so they cannot be narrowed", hint=hint)
        if engine.use_node_local_storage():
            raise UnsupportedError("node-local", "`Restorer` needs a folder that all ranks share", folder)
        self._path, self._engine, self._retries = folder / self.name, engine, retries
        self.module, self.optimizer = engine.module, engine.basic_optimizer
        # The engine saves its optimizer and its own scheduler.
        scheduler = None if parts.scheduler is engine.lr_scheduler else parts.scheduler
        self._parts = replace(parts, optimizer=None, scheduler=scheduler)
        own = (engine.optimizer, engine.basic_optimizer, engine.client_optimizer)
        # accelerate hands its users a wrapper around the engine's optimizer.
        is_wrapper = hasattr(parts.optimizer, "optimizer") and parts.optimizer.optimizer in own
        if parts.optimizer is not None and parts.optimizer not in own and not is_wrapper:
            message = "optimizer is not the engine's own, so it would not be saved"
            raise CkptError("usage", message, hint="Leave it out: the engine saves its own optimizer.")

    def require_resumable(self, at_least: Level) -> None:
        engine = self._engine
        self._parts.states()
        state = self.module.state_dict()
        if packed := [name for name, value in state.items() if holds_quantized(value)]:
            message = f"a save could not be checked, since torch's quantized tensors are in {some_of(packed)}"
            raise UnsupportedError("quantized", message, hint="Keep those frozen layers outside the engine's module.")
        if not self._parts.trusted:
            self._require_plain_values(state)
        if engine.basic_optimizer is None and at_least.reaches(Level.NO_OPTIMIZER):
            message = f"this engine has no optimizer, so its saves could never resume at level `{at_least}`"
            raise CkptError("below-level", message, hint='at_least="weights" accepts that.')
        if engine.basic_optimizer is not None and engine.zero_optimization_partition_weights():
            saved = {name for group in engine._get_zero_param_shapes() for name in group}
            trainable = (name for name, each in self.module.named_parameters() if each.requires_grad and each.ds_numel)
            if lost := [name for name in trainable if name not in saved]:
                message = f"ZeRO-3 does not save what is neither frozen nor in the optimizer: {some_of(lost)}"
                hint = "Call `requires_grad_(False)` on those parameters before `deepspeed.initialize`."
                raise UnsupportedError("missing-weights", message, hint=hint)

    def _require_plain_values(self, state: Mapping[str, Any]) -> None:
        """DeepSpeed pickles these itself."""
        engine = self._engine
        saved = {name: value for name, value in state.items() if is_extra_state(name)}
        saved["the scheduler's state"] = None if engine.lr_scheduler is None else engine.lr_scheduler.state_dict()
        saved["the engine's config"] = engine.config
        groups = getattr(self.optimizer, "param_groups", ())
        saved["a parameter group"] = [[value for key, value in each.items() if key != "params"] for each in groups]
        for name, value in saved.items():
            if calls := calls_in_saving(value):
                message = f"{name} holds {some_of(calls)}, which cannot be loaded again without running its code"
                raise CkptError("holds-objects", message, hint="Store plain values, or pass trusted=True.")

    def as_read(self, table: Checkpoint) -> Checkpoint:
        return table

    def save(self, record: Mapping[str, Any]) -> None:
        """Written under a hidden name, so that a save that dies, even the first, is never resumed from."""
        with contextlib.ExitStack() as stack:
            begun: list[Transaction] = []

            def begin() -> Path:
                begun.append(stack.enter_context(transaction_for(self._path, self._retries)))
                return begun[0].work / self.name

            new = on_first_rank(begin)
            # Not retried: it has barriers inside, so the ranks would fall out of step.
            self._engine.save_checkpoint(str(new), tag=f"global_step{self._engine.global_steps}")
            on_every_rank(self._wait_for_writer)
            on_first_rank(lambda: self._publish(begun[0], new, {**record, **self._parts.states()}))

    def _wait_for_writer(self) -> None:
        writer = getattr(self._engine, "checkpoint_engine", None)
        if writer is not None and hasattr(writer, "is_decoupled") and writer.is_decoupled():
            self._engine._commit_decoupled_checkpoint()

    def _publish(self, transaction: Transaction, new: Path, record: Mapping[str, Any]) -> None:
        write_pickle(record, new / STEP_FILE, self._retries)
        transaction.sync(new)
        whole, backup = self._path.with_name(f"{self.name}.tmp"), self._path.with_name(backup_name(self.name))
        # Between any two renames, `ckpt restore` finds a whole save that is no older than the last one.
        transaction.discard([whole])
        transaction.move(new, whole)
        if self._path.exists():
            transaction.discard([backup])
            transaction.move(self._path, backup)
        transaction.move(whole, self._path)

    def record_of(self, choice: ResumeChoice) -> dict[Any, Any]:
        location = choice.save.path / STEP_FILE
        is_damaged = any(problem.path == str(location) for problem in choice.health.problems)
        return stored.outline_of(location) if location.is_file() and not is_damaged else {}

    def plan(self, choice: ResumeChoice, terms: Terms, saved: Mapping[Any, Any]) -> Plan:
        return plan_for(self._engine, choice, terms, self._parts.scheduler_misfit(saved))

    def moved(self, plan: Plan, path: Location) -> Plan:
        inner = path / plan.source.location.name
        source = replace(plan.source, location=inner, save_folder=path)
        return replace(plan, source=source, result=replace(plan.result, path=str(path)))

    def load(self, plan: Plan) -> tuple[Resumed, Mapping[Any, Any]]:
        parts, location = self._parts, plan.source.save_folder / STEP_FILE
        resumed = load_planned(self._engine, plan)
        saved: dict[Any, Any] = {}

        def load() -> None:
            if plan.level.reaches(Level.NO_OPTIMIZER) and location.is_file():
                saved.update(stored.load(location, parts.trusted))
            if plan.level is Level.FULL and parts.scheduler is not None:
                parts.scheduler.load_state_dict(saved["scheduler"])
            if parts.scaler is not None and saved.get("scaler"):
                parts.scaler.load_state_dict(saved["scaler"])

        on_every_rank(load)
        return resumed, saved
