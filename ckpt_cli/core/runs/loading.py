"""What a given model can take from a checkpoint, and how to ask DeepSpeed for it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.runs.examine import Finding
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.opening import open_source


def fitted_to(model: Checkpoint, finding: Finding) -> Finding:
    """`finding`, lowered to `partial` where keys or shapes differ from the model's."""
    checkpoint, source = finding.checkpoint, finding.candidate.source
    if checkpoint is None or source is None:
        return finding
    training = checkpoint.training
    if training is not None and training.tensor_parallel > 1:  # only now must its slices be merged
        options = ReadOptions(also=finding.candidate.also, without_masters=finding.without_masters)
        checkpoint = open_source(source, options)
    report = match(checkpoint, model)
    if report.loads:
        return finding
    limit = Problem("model-mismatch", f"does not fit {model.location}. {report.verdict}", str(finding.candidate.path))
    if not report.loaded:
        return replace(finding, level=None, limits=[*finding.limits, limit])
    # DeepSpeed raises on a shape that differs, and at stage 3 it fills parameters by position, not by name.
    is_loadable = not report.shape_mismatch and not (training is not None and training.zero_stage == 3)
    lowered = finding.lowered(Level.PARTIAL, limits=[limit])
    return replace(lowered, loads_in_deepspeed=finding.loads_in_deepspeed and is_loadable)


def load_arguments(finding: Finding, level: Level, path: Location) -> dict[str, Any] | None:
    """For `engine.load_checkpoint`, once the candidate lies at `path`. None where that cannot load it."""
    candidate, checkpoint = finding.candidate, finding.checkpoint
    if checkpoint is None or checkpoint.training is None or candidate.source is None or not finding.loads_in_deepspeed:
        return None
    if candidate.is_wrapped:
        folder, tag = path, candidate.source.name
    elif path == candidate.path:
        folder, tag = candidate.source.save_folder, candidate.source.name
    else:
        folder, tag = path.parent, path.name
    arguments: dict[str, Any] = {"load_dir": str(folder), "tag": tag, **level.load_arguments}
    if checkpoint.training.excludes_frozen or "adapter_config.json" in candidate.names:
        arguments["load_module_strict"] = False
    if checkpoint.training.scheduler is None:  # DeepSpeed would hand a scheduler the saved None
        arguments["load_lr_scheduler_states"] = False
    return arguments
