"""What the user must change in the new run, which no checkpoint can change for them."""

from __future__ import annotations

from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile
from ckpt_cli.core.layouts.deepspeed.write.options import ResizeRemarks
from ckpt_cli.core.layouts.deepspeed.write.target import Target
from ckpt_cli.core.table.run import RunState

_DEEPSPEED_NAMES = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SETTING_NAMES = {
    "trainer": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "accelerate": ("the DataLoader's batch_size", "gradient_accumulation_steps"),
    "lightning": ("the DataLoader's batch_size", "accumulate_grad_batches"),
}


def advise(
    model: ModelFile, run: RunState, framework: str | None, target: Target, remarks: ResizeRemarks
) -> int | None:
    """Returns the micro-batch size that it advises, if it does."""
    notes, size, micro = remarks.notes, target.world_size, None
    if (model_parallel := run.tensor_parallel * run.pipeline_parallel) > 1:
        notes.append(
            f"The world size counts data-parallel ranks: start {size * model_parallel:,} processes, with "
            f"tensor-parallel size {run.tensor_parallel} and pipeline size {run.pipeline_parallel} as before."
        )
    old, new = (_zero_settings(each) for each in (run.config, target.config(run.config)))
    changed = {key: value for key, value in new.items() if old.get(key) != value}
    if target.stage != run.zero_stage:
        changed["stage"] = target.stage
    if changed:
        settings = " and ".join(f"`{key}` to {str(value).lower()}" for key, value in changed.items())
        notes.append(f"In the new run's `zero_optimization`, set {settings}.")
    if target.stage in (1, 2) and run.zero_stage == 3 and "round_robin_gradients" not in changed:
        notes.append(
            f"Keep `round_robin_gradients` {'on' if target.round_robin else 'off'}: "
            "DeepSpeed does not check it, and would load the weights in the wrong order."
        )
    if size != run.world_size:
        note, micro = _batch_note(model, run, _SETTING_NAMES.get(framework or "", _DEEPSPEED_NAMES), size)
        notes.append(note)
        if framework == "trainer":
            notes.append(
                "Trainer 4 takes per_device_train_batch_size from `train_batch_size` in trainer_state.json, so "
                + (f"the copy has {micro:,} there. If you choose another, edit it." if micro else "edit that too.")
            )
    secondary = integer(old.get("zero_hpz_partition_size")) or 1
    if target.stage == 3 and size % secondary:
        notes.append(f"`zero_hpz_partition_size` is {secondary}; the new run needs one that divides {size}.")
    if model.setting("zero_optimization", "offload_optimizer", "device") == "nvme":
        message = "was saved with NVMe offload; the output holds all state in its shards, and has no swap files"
        hint = 'DeepSpeed loads it with `offload_optimizer.device` set to "cpu" or "none", but not "nvme".'
        remarks.warn("nvme-offload", message, hint)
    return micro


def _zero_settings(config: Any) -> dict[str, Any]:
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    return zero if isinstance(zero, dict) else {}


def _batch_note(model: ModelFile, run: RunState, names: tuple[str, str], size: int) -> tuple[str, int | None]:
    micro_name, steps_name = names
    micro, total = _batch_sizes(model, run)
    if not micro or not total:
        ratio = f"{run.world_size}/{size}"
        return f"To keep the global batch size, multiply {micro_name} x {steps_name} by {ratio}.", None
    per_rank, surplus = divmod(total, size)
    if surplus:
        nearest = " or ".join(f"{each * size:,}" for each in (per_rank, per_rank + 1) if each)
        return (
            f"The global batch size of {total:,} cannot be kept on {counted(size, 'rank')}: the nearest is {nearest}, "
            f"as {micro_name} x {steps_name} x {size}. Change `train_batch_size` too, if the config sets it. "
            "Schedules and data positions that count steps will shift."
        ), None
    # A larger micro-batch might not fit in memory.
    fitting = next(each for each in range(min(micro, per_rank), 0, -1) if not per_rank % each)
    micro_advice = f"keep {micro_name} at {micro:,}" if fitting == micro else f"set {micro_name} to {fitting:,}"
    steps_advice = f"set {steps_name} to {per_rank // fitting:,}"
    return f"To keep the global batch size of {total:,}, {micro_advice} and {steps_advice}.", fitting


def _batch_sizes(model: ModelFile, run: RunState) -> tuple[int | None, int | None]:
    """The micro-batch and the global batch. A config gives any one, two or three of its settings."""
    micro, steps, total = (integer(model.setting(key)) for key in (*_DEEPSPEED_NAMES, "train_batch_size"))
    if not total and run.step and run.samples:
        # The counters stay true when a checkpoint is re-partitioned; its config's product does not.
        average, rest = divmod(run.samples, run.step)
        total = None if rest or (micro and average % (micro * (steps or 1))) else average
    product = (micro or 0) * (steps or 1) * run.world_size
    if total and total != product and model.setting("tensor_parallel", "autotp_size"):
        total //= run.tensor_parallel  # without an `mpu`, DeepSpeed counts every process as a data-parallel rank
    total = total or product
    return micro or total // ((steps or 1) * run.world_size), total
