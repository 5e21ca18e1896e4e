"""Whether saved state fits a live optimizer, scheduler or engine.

DeepSpeed and torch check almost none of this: another optimizer's state, or masters in another order,
load without a word and go wrong at the next step.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckpt_cli.core.errors import some_of
from ckpt_cli.core.hints import command
from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.run import RunState
from ckpt_cli.core.trainers.registry import primary_of
from ckpt_cli.core.trainers.restorer import RESTORE_FOLDER
from ckpt_cli.live.tensors import import_torch

# Switches that torch fills in when a saved group lacks them.
_FILLED_IN = {"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay", "amsgrad"}


def optimizer_misfit(optimizer: Any, groups: Sequence[Mapping[Any, Any]], states: Collection[str]) -> str | None:
    """`states` names the saved state of a parameter, such as `exp_avg`. An elastic save has no `groups`."""
    name = type(optimizer).__name__
    if groups and len(groups) != len(optimizer.param_groups):
        return f"it was saved with {len(groups)} parameter groups, and this {name} has {len(optimizer.param_groups)}"
    for saved, live in zip(groups, optimizer.param_groups, strict=False):
        if lacking := sorted(getattr(optimizer, "defaults", {}).keys() - saved.keys() - _FILLED_IN):
            return f"it was saved by another optimizer than {name}: its groups have no {some_of(lacking)}"
        for switch in ("decoupled_weight_decay", "amsgrad"):
            if switch in saved and switch in live and bool(saved[switch]) != bool(live[switch]):
                return f"it was saved by another optimizer than this {name}: {switch} was {saved[switch]}"
    needed = _state_names(optimizer)
    if states and needed is not None and not needed <= set(states):
        return f"it was saved by another optimizer than {name}: it has no {some_of(sorted(needed - set(states)))}"
    return None


def _state_names(optimizer: Any) -> set[str] | None:
    """The per-element state that one of torch's own optimizers keeps, found by letting a twin take a step."""
    torch = import_torch("resume")
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim."):
        return None
    accepted = inspect.signature(kind).parameters.keys() - {"fused", "foreach", "capturable"}
    parameter = torch.nn.Parameter(torch.ones(2, 2, device="cpu"))
    parameter.grad = torch.ones_like(parameter)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            twin = kind([parameter], **{key: value for key, value in optimizer.defaults.items() if key in accepted})
            twin.step()
    except (TypeError, ValueError, RuntimeError):  # one that needs a closure, or sparse gradients
        return None
    return {key for key, value in twin.state[parameter].items() if getattr(value, "shape", None) == parameter.shape}


def scheduler_misfit(scheduler: Any, saved: Any) -> str | None:
    if scheduler is None:
        return None
    if not isinstance(saved, Mapping):
        return "it holds no state of a scheduler"
    # Private keys and `verbose` come and go between releases of torch.
    lacking = [key for key in scheduler.state_dict() if key not in saved and key[0] != "_" and key != "verbose"]
    if lacking:
        return f"it was saved by another scheduler than {type(scheduler).__name__}: it has no {some_of(lacking)}"
    return None


def partition_misfit(engine: Any, checkpoint: Checkpoint, run: RunState) -> str | None:
    """Why DeepSpeed's own loader cannot put the saved masters in their places, if it cannot."""
    if (checkpoint.layout == "universal") != bool(engine.load_universal_checkpoint()):
        return "only a universal checkpoint goes with `checkpoint.load_universal`, and only that setting loads one"
    if checkpoint.layout == "universal":
        return None
    stage = int(engine.zero_optimization_stage())
    is_bf16_optimizer = type(engine.optimizer).__name__ == "BF16_Optimizer"
    is_same_family = stage == run.zero_stage or {stage, run.zero_stage} == {1, 2}
    size = getattr(engine, "seq_dp_world_size", engine.dp_world_size)
    is_same_kind = is_bf16_optimizer == (checkpoint.layout == "bf16-optimizer")
    can_resize = is_same_kind and (is_same_family if is_bf16_optimizer else stage and run.zero_stage)
    advice = f"; {_resizing(engine, checkpoint, size, stage if not is_bf16_optimizer else 0)}" if can_resize else ""
    if not is_same_family:
        return f"it was saved at ZeRO stage {run.zero_stage}, and this run is at stage {stage}{advice}"
    if not is_same_kind:
        return "only one of the saved run and this one uses BF16_Optimizer"
    model = ModelFile.read(checkpoint.files[0].location)
    if not stage and not is_bf16_optimizer:
        return _unpartitioned_misfit(engine, model)
    saved_size = model.count("dp_world_size")
    if saved_size != size:
        return f"it was saved at world size {saved_size}, and this run has {size}{advice}"
    live = [[(name, tuple(shape)) for name, shape in group.items()] for group in engine._get_zero_param_shapes()]
    if model.param_shapes is not None and [list(group.items()) for group in model.param_shapes] != live:
        return "its optimizer held other parameters than this one, or held them in another order"
    return None


def _resizing(engine: Any, checkpoint: Checkpoint, size: int, stage: int) -> str:
    """The copy must also have this engine's order of parameters, which DeepSpeed does not check."""
    flags: list[object] = ["--world-size", size, *(["--stage", stage] if stage else [])]
    if stage == 3:
        flags += ["--sub-group-size", engine.zero_sub_group_size()]
    elif stage:
        flags.append("--round-robin" if engine.zero_round_robin_gradients() else "--no-round-robin")
    folder = checkpoint.save_folder or checkpoint.location.parent
    is_restorers = primary_of(folder.name)[0] == RESTORE_FOLDER
    run = folder.parent if is_restorers else folder
    new = run.parent / f"{run.name}-resized"
    resize = command("restore", checkpoint.location, "--to", new / RESTORE_FOLDER if is_restorers else new, *flags)
    return f"to keep the optimizer, run {resize}, and resume from {new}"


def _unpartitioned_misfit(engine: Any, model: ModelFile) -> str | None:
    saved = model.saved.get("optimizer")
    if not isinstance(saved, dict) or engine.has_moe_layers:
        return None
    for key in ("fp32_groups_flat", "fp32_groups"):
        if (key in saved) != hasattr(engine.optimizer, key):
            return "it was saved in another precision, or with another wrapper around its optimizer"
    groups = saved.get("optimizer_state_dict", saved).get("param_groups", ())
    if [len(each["params"]) for each in groups] != [len(each["params"]) for each in engine.optimizer.param_groups]:
        return "its optimizer held other parameters than this one"
    if isinstance(module := model.saved["module"], dict):
        live = [name for name in engine.module.state_dict() if name in module]
        if live != [name for name in module if name in set(live)]:
            return "its model held its parameters in another order"
    return None
