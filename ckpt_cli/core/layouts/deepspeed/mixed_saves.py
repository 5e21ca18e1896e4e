"""A save that died while overwriting a tag leaves the new model file beside the old shards, each of them whole."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core.containers.plain import plain, version_tuple
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.io.location import File
from ckpt_cli.core.layouts.deepspeed.read.ranks import MIXED_HINT
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.run import RunState


def counts_agree(checkpoint: Checkpoint) -> bool:
    run = checkpoint.run
    if not run.is_deepspeed or run.step is None or run.optimizer_step is None or not _shards(checkpoint):
        return True
    # Older releases made the optimizer's state by taking a step with zero gradients.
    ahead = run.optimizer_step - _stepped(run)
    return ahead in ((0, 1) if version_tuple(run.engine_version) < (0, 14) else (0,))


def mixed_save_findings(checkpoint: Checkpoint, differing: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
    """Damage, and warnings. `differing` says where the masters do not round to the model file's copy.

    One sign alone can be innocent: an optimizer that began anew counts fewer steps than its engine, and
    training code may change weights after a step. So it takes two.
    """
    run, shards, path = checkpoint.run, _shards(checkpoint), str(checkpoint.location)
    if not run.is_deepspeed or counts_agree(checkpoint):
        return [], list(differing)
    has_copies = any(tensor.copy is not None for tensor in checkpoint.tensors.values())
    counts = f"its model file is of step {_stepped(run):,}, and its shards are of step {run.optimizer_step:,}"
    models = [file for file in checkpoint.files if file not in shards]
    if differing or (not has_copies and (_rates_differ(run) or _all_older(shards, models))):
        return [Problem("mixed-steps", counts, path, MIXED_HINT)], []
    hint = "That is as it should be if the run once resumed without its optimizer. Otherwise it mixes two saves."
    return [], [] if has_copies else [Problem("step-counts-differ", counts, path, hint)]


def _shards(checkpoint: Checkpoint) -> list[File]:
    return [file for file in checkpoint.files if "optim_states" in file.location.name]


def _stepped(run: RunState) -> int:
    return (run.step or 0) - (run.skipped_steps or 0)


def _rates_differ(run: RunState) -> bool:
    """The scheduler's state lies in the model file, and the rates that it set lie in the shards."""
    last = plain(run.scheduler.get("_last_lr")) if isinstance(run.scheduler, dict) else None
    rates = [plain(group.get("lr")) for group in run.groups]
    return isinstance(last, list) and len(last) == len(rates) and last != rates


def _all_older(shards: Sequence[File], models: Sequence[File]) -> bool:
    """DeepSpeed writes the shards last."""

    def times(files: Sequence[File]) -> list[int]:
        return [file.stamp[1] for file in files if not file.location.is_remote and isinstance(file.stamp, tuple)]

    return bool(times(shards) and times(models)) and max(times(shards)) < min(times(models))
