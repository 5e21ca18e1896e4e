"""Checkpointing for a hand-written training loop: resume when made, save on schedule, keep a backup."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.operations.restore import carry_out, watch_over
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.runs.choose import Chooser
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.repairs import plan_repairs
from ckpt_cli.core.runs.scan import find_candidates
from ckpt_cli.core.stream.engine import StreamOptions
from ckpt_cli.live import stored
from ckpt_cli.live.agreement import on_every_rank, on_first_rank
from ckpt_cli.live.engine_store import EngineStore
from ckpt_cli.live.masters import is_engine
from ckpt_cli.live.resume import Resumed
from ckpt_cli.live.run_arguments import RunArguments
from ckpt_cli.live.save import local_path, precision_of
from ckpt_cli.live.tensors import import_torch
from ckpt_cli.live.torch_store import TorchStore


class Restorer:
    """Make it after the model, optimizer and scheduler, and call `step` after each optimizer step.

    `model` may be a DeepSpeed engine. Under `torch.distributed`, every rank makes it and calls `step`.
    """

    global_step: int
    resumed: Resumed
    """What was loaded. False on a fresh start."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: Any,
        optimizer: Any = None,
        scheduler: Any = None,
        scaler: Any = None,
        every: int | None = 1000,
        args: Any = None,
        *,
        dtype: Any = None,
        at_least: str = "full",
        ignore_args: Sequence[str] = (),
        retries: int = 10,
        trusted: bool = False,
    ) -> None:
        import_torch("Restorer")
        if every is not None and (not isinstance(every, int) or every < 1):
            raise CkptError("usage", f"every={every!r} is not a number of steps", hint="None saves only when asked.")
        self.folder, self.every = local_path(folder), every
        self.global_step, self.resumed = 0, Resumed()
        self._arguments = RunArguments(self.folder, args, ignore_args)
        parts = stored.Parts(optimizer, scheduler, scaler, trusted)
        precision = None if dtype is None else precision_of(dtype)
        store = EngineStore if is_engine(model) else TorchStore
        self._store: Any = store(self.folder, model, parts, precision, retries)
        self._resume(Level.named(at_least))

    def step(self) -> bool:
        """Count one step, and save if one is due. Returns whether it saved."""
        self.global_step += 1
        is_due = self.every is not None and self.global_step % self.every == 0
        if is_due:
            self.save()
        return is_due

    def save(self) -> None:
        """Save now. Weights that are not finite are refused, since two such saves would leave nothing sound."""
        on_every_rank(self._require_finite)
        record = stored.record(self.global_step, self._arguments.values, on_every_rank(stored.random_state))
        self._store.save(record)

    def _require_finite(self) -> None:
        parameters = self._store.module.named_parameters()
        if bad := [name for name, each in parameters if not getattr(each, "ds_tensor", each).isfinite().all()]:
            message = f"step {self.global_step:,} was not saved, since NaN or Inf is in {some_of(bad)}"
            raise CkptError("non-finite", message, self.folder, "The earlier saves are untouched.")

    def _resume(self, at_least: Level) -> None:
        plan = on_first_rank(lambda: self._decide(at_least))
        if plan is not None:
            self.resumed, record = self._store.load(plan)
            if Level(str(self.resumed.level)).reaches(Level.NO_OPTIMIZER):
                self.global_step = self.resumed.global_steps or 0
                stored.set_random_state(record)
        on_first_rank(self._arguments.record)

    def _decide(self, at_least: Level) -> Any:
        """On rank 0. The folder is repaired only once it is certain that the run will resume."""
        primary = Location(str(self.folder / self._store.name))
        candidates = find_candidates(primary)
        if not candidates:
            self._refuse_other_checkpoints()
            return None
        watch = watch_over(candidates)
        choice = Chooser(primary, candidates, StreamOptions()).choose()
        choice.refuse_to_pass_unread()
        record = self._store.record_of(choice)
        self._arguments.check(record.get("args"))
        plan = self._store.plan(choice, at_least, record)
        # The next save makes a backup of the primary, which must therefore be the sound one.
        repairs = plan_repairs(choice, candidates)
        carry_out(choice, repairs, watch, WriteOptions())
        return plan if repairs.path == choice.candidate.path else self._store.moved(plan, repairs.path)

    def _refuse_other_checkpoints(self) -> None:
        """Starting from nothing beside the other kind of run's saves would silently drop its progress."""
        other = TorchStore.name if self._store.name == EngineStore.name else EngineStore.name
        if find_candidates(Location(str(self.folder / other))):
            hint = "Give a new folder, and take the weights over with `ckpt_cli.load_into`."
            raise CkptError("other-kind", f"holds {other}, which another kind of model saved", self.folder, hint)
