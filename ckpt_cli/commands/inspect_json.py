"""`inspect --json`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ckpt_cli.commands.output import problem_json
from ckpt_cli.core.checkpoint import Checkpoint, Tensor, count_parameters
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.operations.inspect.operation import Inspection
from ckpt_cli.core.operations.inspect.summary import counts_by_role, parameter_groups, state_names

if TYPE_CHECKING:
    from ckpt_cli.core.operations.inspect.statistics import Statistics

_TRAINING_FIELDS = (
    *("zero_stage", "world_size", "tensor_parallel", "pipeline_parallel", "expert_parallel", "precision"),
    *("global_steps", "global_samples", "skipped_steps", "ds_version"),
)


def inspection_json(inspection: Inspection) -> dict[str, Any]:
    """Every field is always there; those that could not be read are null or empty."""
    checkpoint, source, checked = inspection.checkpoint, inspection.source, inspection.verification
    table = checkpoint or Checkpoint(inspection.located.root, "", {})
    statistics = inspection.statistics or {}
    return {
        "path": str(source.location if source else inspection.located.root),
        "layout": table.layout or None,
        "framework": table.framework,
        "tag": source.name if source and source.is_tag else None,
        "latest": inspection.located.latest,
        "key": table.key,
        "tags": [
            {
                "name": status.source.name,
                "path": str(status.source.location),
                "complete": status.is_complete,
                "latest": status.source.is_latest,
                "global_steps": status.global_steps,
                "problems": [problem_json(each) for each in status.problems],
            }
            for status in inspection.tags
        ],
        **{name: getattr(table.training, name, None) for name in _TRAINING_FIELDS},
        "parameters": count_parameters(table.entries) if checkpoint else None,
        "counts": {role: asdict(count) for role, count in counts_by_role(table).items()},
        "bytes": dict(inspection.nbytes),
        "tensors": [_tensor(name, tensor, statistics.get(name)) for name, tensor in table.tensors.items()],
        "extra_state": [{"name": name} for name in table.values],
        "missing": [{"name": name, "reason": absent.reason} for name, absent in table.absent.items()],
        "optimizer": _optimizer(table),
        "ds_config": plain(table.training.config) if table.training else None,
        "client_state": plain(dict(table.client_state)),
        "verify": checked
        and {
            "checked_bytes": checked.checked_nbytes,
            "not_checkable": list(checked.unchecked),
            "masters_compared": checked.compared,
        },
        "notes": list(inspection.notes),
        "warnings": [problem_json(each) for each in inspection.warnings],
        "problems": [problem_json(each) for each in inspection.problems],
    }


def _tensor(name: str, tensor: Tensor, statistics: Statistics | None) -> dict[str, Any]:
    fields = {
        "name": name,
        "shape": tensor.shape,
        "dtype": tensor.dtype.name,
        "role": tensor.role.value,
        "tied_to": tensor.tied_to,
    }
    if statistics is None:
        return fields
    values = {key: getattr(statistics, key) if statistics.finite else None for key in ("min", "max", "mean", "std")}
    return fields | {"stats": values | {"zeros": statistics.zeros, "nan": statistics.nan, "inf": statistics.inf}}


def _optimizer(checkpoint: Checkpoint) -> dict[str, Any] | None:
    training = checkpoint.training
    if training is None:
        return None
    return {
        "step": training.optimizer_step,
        "states": state_names(checkpoint),
        "groups": [asdict(group.count) | {"settings": group.settings} for group in parameter_groups(checkpoint)],
        "scheduler": plain(training.scheduler),
        "loss_scale": training.loss_scale,
    }
