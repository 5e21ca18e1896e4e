"""What `inspect` finds. What can be worked out from the table is, when it is first asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import ckpt_cli  # names the results whose modules few inspections need
from ckpt_cli.core.containers.plain import shown
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.health.verify import Verification
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.operations.inspect.statistics import Statistics
from ckpt_cli.core.records import json_fields, named
from ckpt_cli.core.runs.status import Status
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, count_parameters

TIED = "tied"
_ROLES = ("trainable", "frozen", "unknown", "buffer", "extra_state", TIED)


@dataclass(frozen=True)
class Count:
    tensors: int
    elements: int


@dataclass(frozen=True)
class ParameterGroup(Count):
    settings: dict[str, Any]


@dataclass(frozen=True)
class OptimizerSummary:
    step: int | None
    states: list[str]
    groups: list[ParameterGroup]
    scheduler: Any
    loss_scale: float | None


@dataclass(frozen=True)
class TensorSummary:
    name: str
    shape: Shape
    dtype: str
    role: str
    tied_to: str | None
    stats: Statistics | None
    quantization: str | None


@dataclass(frozen=True)
class MissingWeight:
    name: str
    reason: str


@json_fields(
    *("path", "layout", "framework", "tag", "latest", "key", "tags", "zero_stage", "world_size", "tensor_parallel"),
    *("pipeline_parallel", "expert_parallel", "precision", "global_steps", "global_samples", "skipped_steps"),
    *("ds_version", "parameters", "counts", "bytes", "tensors", "extra_state", "missing", "optimizer", "ds_config"),
    *("mesh", "client_state", "adapters", "metadata", "metric_name", "history", "verify"),
    *("notes", "warnings", "problems"),
    extra_state=lambda inspection: named(inspection.extra_state),
)
@dataclass(frozen=True)
class Inspection:
    """Every field is always there; those that could not be read are None or empty. Any problem is damage."""

    root: Location
    """What was asked for, such as a run."""
    path: str
    """What was read."""
    tag: str | None = None
    latest: str | None = None
    tags: Sequence[Status] = ()
    checkpoint: Checkpoint | None = field(default=None, repr=False)
    """None if it is too damaged to open. Its entries are those that the key rules keep."""
    bytes: Mapping[str, int] = field(default_factory=dict)
    """Where the bytes on disk are."""
    statistics: Mapping[str, Statistics] | None = field(default=None, repr=False)
    verify: Verification | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[Problem] = ()
    problems: Sequence[Problem] = ()
    adapters: Sequence[ckpt_cli.AdapterSummary] = ()
    metric_name: str | None = None
    history: ckpt_cli.History | None = field(default=None, repr=False)
    metadata: Mapping[str, str] | None = None
    layout: str | None = None
    framework: str | None = None
    key: str | None = None
    world_size: int | None = None
    mesh: Mapping[str, int] | None = None
    zero_stage: int | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    expert_parallel: int | None = None
    precision: str | None = None
    global_steps: int | None = None
    global_samples: int | None = None
    skipped_steps: int | None = None
    ds_version: str | None = None

    @property
    def _tensors(self) -> Mapping[str, Tensor]:
        return self.checkpoint.tensors if self.checkpoint else {}

    @property
    def parameters(self) -> int | None:
        return count_parameters(self.checkpoint.entries) if self.checkpoint else None

    @cached_property
    def counts(self) -> dict[str, Count]:
        """A tied tensor counts under its role once, and under "tied" for each further name."""
        tensors: Counter[str] = Counter()
        elements: Counter[str] = Counter()
        for tensor in self._tensors.values():
            role = TIED if tensor.tied_to else tensor.role.value
            tensors[role] += 1
            elements[role] += tensor.numel
        return {role: Count(tensors[role], elements[role]) for role in _ROLES}

    @cached_property
    def tensors(self) -> list[TensorSummary]:
        statistics = self.statistics or {}
        return [
            TensorSummary(
                name,
                each.shape,
                (each.decoded_from or each).data.type_name,
                each.role.value,
                each.tied_to,
                statistics.get(name),
                each.scheme.value if each.scheme else None,
            )
            for name, each in self._tensors.items()
        ]

    @property
    def extra_state(self) -> list[str]:
        return list(self.checkpoint.values) if self.checkpoint else []

    @property
    def missing(self) -> list[MissingWeight]:
        if self.checkpoint is None:
            return []
        return [MissingWeight(name, absent.reason) for name, absent in self.checkpoint.absent.items()]

    @cached_property
    def optimizer(self) -> OptimizerSummary | None:
        if self.checkpoint is None or not self.checkpoint.run.is_deepspeed:
            return None
        run = self.checkpoint.run
        states = list(dict.fromkeys(str(key) for tensor in self._tensors.values() for key in tensor.states))
        groups = _parameter_groups(self.checkpoint, run.groups)
        return OptimizerSummary(run.optimizer_step, states, groups, shown(run.scheduler), run.loss_scale)

    @cached_property
    def ds_config(self) -> Any:
        return shown(self.checkpoint.run.config) if self.checkpoint else None

    @cached_property
    def client_state(self) -> Any:
        return shown(dict(self.checkpoint.client_state)) if self.checkpoint else {}


def with_checkpoint(inspection: Inspection, checkpoint: Checkpoint) -> Inspection:
    """Fills in what the table and its run record say."""
    run = checkpoint.run
    inspection = replace(
        inspection,
        checkpoint=checkpoint,
        metadata=checkpoint.metadata,
        layout=checkpoint.layout,
        framework=checkpoint.framework,
        key=checkpoint.key,
        world_size=run.world_size or None,
        mesh=run.mesh if run.is_torch else None,
        precision=run.precision,
        global_steps=run.step,
        global_samples=run.samples,
        skipped_steps=run.skipped_steps,
        ds_version=run.engine_version,
    )
    if not run.is_deepspeed:
        return inspection
    return replace(
        inspection,
        zero_stage=run.zero_stage,
        tensor_parallel=run.tensor_parallel,
        pipeline_parallel=run.pipeline_parallel,
        expert_parallel=run.expert_parallel,
    )


def _parameter_groups(checkpoint: Checkpoint, saved: Sequence[Mapping[Any, Any]]) -> list[ParameterGroup]:
    tensors: Counter[int] = Counter()
    elements: Counter[int] = Counter()
    for tensor in checkpoint.tensors.values():
        if tensor.group is not None and not tensor.tied_to:
            tensors[tensor.group] += 1
            elements[tensor.group] += tensor.numel
    return [
        ParameterGroup(tensors[index], elements[index], shown(saved[index]) if index < len(saved) else {})
        for index in range(max(len(saved), max(tensors, default=-1) + 1))
    ]
