"""Checkpointing for a hand-written training loop: resume when made, save on schedule, keep a backup."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.health.finite import damaged_among
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models import quantized
from ckpt_cli.core.operations.restore import carry_out, watch_over
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.runs.choose import Chooser
from ckpt_cli.core.runs.health import Health
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.repairs import plan_repairs
from ckpt_cli.core.runs.scan import resume_points
from ckpt_cli.core.stream.engine import StreamOptions
from ckpt_cli.core.table.checkpoint import Role
from ckpt_cli.live import stored
from ckpt_cli.live.agreement import on_every_rank, on_first_rank
from ckpt_cli.live.buffers import Buffers
from ckpt_cli.live.divergence import diverged_moments
from ckpt_cli.live.engine_store import EngineStore
from ckpt_cli.live.gating import Kinds, logger
from ckpt_cli.live.masters import is_engine
from ckpt_cli.live.resume import Resumed, Terms, with_doubts
from ckpt_cli.live.run_arguments import RunArguments
from ckpt_cli.live.save import local_path, precision_of
from ckpt_cli.live.tables import table_of_module, with_values
from ckpt_cli.live.tensors import import_torch, non_finite_in
from ckpt_cli.live.torch_store import TorchStore
from ckpt_cli.live.usage import require_count, require_having


class Restorer:
    """Make it after the model, optimizer and scheduler, and call `step` after each optimizer step.

    `model` may be a DeepSpeed engine. Under `torch.distributed`, every rank makes it and calls `step`.
    """

    folder: Path
    every: int | None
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
        accept: Kinds = (),
    ) -> None:
        import_torch("Restorer")
        require_having("model", model, "state_dict", "named_parameters")
        terms = Terms.of(at_least, accept, trusted)
        require_count("retries", retries, 0)
        if every is not None:
            require_count("every", every, 1)
        if ignore_args and args is None:
            raise CkptError("usage", "ignore_args has no effect without `args`", hint="Give both, or neither.")
        self.folder, self.every = local_path(folder), every
        self.global_step, self.resumed = 0, Resumed()
        self._arguments = RunArguments(self.folder, args, ignore_args)
        parts = stored.Parts(optimizer, scheduler, scaler, trusted)
        precision = None if dtype is None else precision_of(dtype)
        store = EngineStore if is_engine(model) else TorchStore
        self._store: Any = store(self.folder, model, parts, precision, retries)
        self._buffers = Buffers(self._store.module)
        # What could not be saved, or not be resumed, is refused now and not a thousand steps on.
        on_every_rank(lambda: self._store.require_resumable(terms.at_least))
        self._resume(terms)
        on_every_rank(self._require_finite_constants)
        on_first_rank(self._arguments.record)
        self._shapes = self._parameter_shapes()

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
        self._warn_of_other_parameters()
        random_states = on_every_rank(stored.random_state)
        self._store.save(
            stored.record(self.global_step, self._arguments.values, random_states, self._buffers.resized())
        )

    def _require_finite(self) -> None:
        moments = diverged_moments(getattr(self._store.optimizer, "state", {}))
        if bad := [*self._non_finite(), *(f"the optimizer's {name}" for name in moments)]:
            message = f"step {self.global_step:,} was not saved, since NaN or Inf is in {some_of(bad)}"
            raise CkptError("non-finite", message, self.folder, "The earlier saves are untouched.")

    def _require_finite_constants(self) -> None:
        """Trainable weights are not judged yet: on a fresh start, the script may be about to load them."""
        if bad := [name for name, role in self._non_finite().items() if role is not Role.TRAINABLE]:
            message = f"every save would count as damaged, since NaN or Inf is in {some_of(bad)}"
            hint = "Give them finite values first, or register them as buffers with persistent=False."
            raise CkptError("non-finite", message, self.folder, hint)

    def _non_finite(self) -> dict[str, Role]:
        """This rank's tensors for which a reader would call the save damaged."""
        module = self._store.module
        state = with_values(module.state_dict(keep_vars=True))
        table = table_of_module(module, "the model", state)
        saved = quantized.recognise(self._store.as_read(table)).tensors
        found = {
            name: non_finite_in(state[name]) for name, each in saved.items() if each.holds_numbers and not each.tied_to
        }
        return {name: table.tensors[name].role for name in damaged_among(found, saved)}

    def _parameter_shapes(self) -> dict[str, Any]:
        parameters = dict(self._store.module.named_parameters())
        valued = with_values(parameters)
        return {
            name: getattr(each, "ds_shape", each.shape) if name in valued else None for name, each in parameters.items()
        }

    def _warn_of_other_parameters(self) -> None:
        """Pruning or a grown vocabulary is no reason to lose a save, but only the script can build that model again."""
        before, self._shapes = self._shapes, self._parameter_shapes()
        changed = [name for name in before | self._shapes if before.get(name, ()) is not None]
        if changed := [name for name in changed if before.get(name) != self._shapes.get(name)]:
            logger.warning(
                "The model's parameters have changed (%s). To resume from step %d, build the model as it is now.",
                some_of(changed),
                self.global_step,
            )

    def _resume(self, terms: Terms) -> None:
        decided = on_first_rank(lambda: self._decide(terms))
        if decided is None:
            return
        plan, resized = decided
        if plan.level != Level.PARTIAL:  # in another model, those buffers may be meant to grow otherwise
            self._buffers.resize(resized)
        self.resumed, record = self._store.load(plan)
        if Level(str(self.resumed.level)).reaches(Level.NO_OPTIMIZER):
            self.global_step = self.resumed.global_steps or 0
            stored.set_random_state(record)

    def _decide(self, terms: Terms) -> Any:
        """On rank 0. The folder is repaired only once it is certain that the run will resume."""
        primary = Location(str(self.folder / self._store.name))
        saves = resume_points(primary)
        if not saves:
            self._refuse_other_checkpoints()
            return None
        watch = watch_over(saves)
        choice = Chooser(primary, saves, StreamOptions(), adjust=_as_saved).choose()
        choice.refuse_to_pass_unread()  # the repairs would set it aside, so this cannot be accepted
        record = self._store.record_of(choice)
        self._arguments.check(record.get("args"))
        resized = record.get("resized_buffers") or {}
        with self._buffers.trying(resized):
            plan = self._store.plan(with_doubts(choice, saves), terms, record)
        # The next save makes a backup of the primary, which must therefore be the sound one.
        repairs = plan_repairs(choice, saves)
        carry_out(choice, repairs, watch, WriteOptions())
        return plan if repairs.path == choice.save.path else self._store.moved(plan, repairs.path), resized

    def _refuse_other_checkpoints(self) -> None:
        """Starting from nothing beside the other kind of run's saves would silently drop its progress."""
        other = TorchStore.name if self._store.name == EngineStore.name else EngineStore.name
        if resume_points(Location(str(self.folder / other))):
            hint = "Give a new folder, and take the weights over with `ckpt_cli.load_into`."
            raise CkptError("other-kind", f"holds {other}, which another kind of model saved", self.folder, hint)


def _as_saved(health: Health) -> Health:
    """An intact save lacks nothing that its run had, so one without an optimizer does not lose to an older one."""
    is_plain = health.checkpoint is not None and not health.checkpoint.run.is_deepspeed
    return replace(health, level=Level.FULL) if is_plain and health.is_intact else health
