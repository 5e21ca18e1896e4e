"""A save that died while overwriting a tag leaves the new model file beside the old shards, each of them whole."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.containers.plain import version_tuple
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.io.location import File
from ckpt_cli.core.layouts.deepspeed.read.ranks import MIXED_HINT


def mixed_save_findings(checkpoint: Checkpoint, differing: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
    """Damage, and warnings. `differing` says where the masters do not round to the model file's copy.

    One sign alone can be innocent: an optimizer that began anew counts fewer steps than its engine, and
    training code may change weights after a step. So it takes two.
    """
    training = checkpoint.training
    shards = [file for file in checkpoint.files if "optim_states" in file.location.name]
    if training is None or training.global_steps is None or not shards:
        return [], list(differing)
    compared = sum(tensor.copy is not None and not tensor.tied_to for tensor in checkpoint.tensors.values())
    stepped = training.global_steps - (training.skipped_steps or 0)
    path = str(checkpoint.location)
    if training.optimizer_step is None:
        if 2 * sum(len(problem.tensors) for problem in differing) > compared:
            return [
                Problem("mixed-steps", "its model file and its shards hold different weights", path, MIXED_HINT)
            ], []
        return [], list(differing)
    # Older releases made the optimizer's state by taking a step with zero gradients.
    if training.optimizer_step - stepped in ((0, 1) if version_tuple(training.ds_version) < (0, 14) else (0,)):
        return [], list(differing)
    counts = f"its model file is of step {stepped:,}, and its shards are of step {training.optimizer_step:,}"
    models = [file for file in checkpoint.files if file not in shards]
    if differing or (not compared and _all_older(shards, models)):
        return [Problem("mixed-steps", counts, path, MIXED_HINT)], []
    hint = "That is as it should be if the run once resumed without its optimizer. Otherwise it mixes two saves."
    return [], [] if compared else [Problem("step-counts-differ", counts, path, hint)]


def _all_older(shards: Sequence[File], models: Sequence[File]) -> bool:
    """DeepSpeed writes the shards last."""

    def times(files: Sequence[File]) -> list[int]:
        return [file.stamp[1] for file in files if not file.location.is_remote and isinstance(file.stamp, tuple)]

    return bool(times(shards) and times(models)) and max(times(shards)) < min(times(models))
