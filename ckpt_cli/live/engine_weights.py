"""Puts weights into a live engine by name: into its parameters, and into the masters that the next step starts from.

DeepSpeed's `safe_set_full_fp32_param` does not do for this. It does nothing without ZeRO, and at stage 3 it
fails on the last ranks for a parameter that needs padding (0.20.3).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Tensor
from ckpt_cli.core.mismatch.operation import match
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.live.agreement import on_every_rank
from ckpt_cli.live.load_into import load_into
from ckpt_cli.live.tables import table_of_module
from ckpt_cli.live.tensors import import_torch, read_tensor

# The flat buffers that parameters are views of, and this rank's masters for each.
_FLAT_LAYOUTS = (
    ("bit16_groups_flat", "single_partition_of_fp32_groups"),  # stages 1 and 2
    ("bf16_groups_flat", "fp32_groups_flat_partition"),  # BF16_Optimizer
    ("fp16_groups_flat", "fp32_groups_flat"),  # no ZeRO, fused
)


@dataclass(frozen=True)
class _Masters:
    """This rank's fp32 values for the elements of `flat` from `start` on."""

    flat: Any
    values: Any
    start: int

    def take(self, parameter: Any, value: Any) -> None:
        offset = (parameter.data_ptr() - self.flat.data_ptr()) // self.flat.element_size()
        if parameter.device != self.flat.device or not 0 <= offset < self.flat.numel():
            return
        first, last = max(offset, self.start), min(offset + value.numel(), self.start + self.values.numel())
        if first < last:
            own = self.values.data.view(-1)[first - self.start : last - self.start]
            own.copy_(value.reshape(-1)[first - offset : last - offset])


def load_weights(engine: Any, checkpoint: Checkpoint) -> None:
    """Every key that fits the engine's model. Collective. The caller has checked the CRCs."""
    import deepspeed

    module, optimizer = engine.module, engine.optimizer
    report = match(checkpoint, table_of_module(module, type(module).__name__))
    saved = {name: report.checkpoint.entries[report.sources[name]] for name in report.loaded}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    masters = list(_masters_of(optimizer))
    is_placed = bool(masters) or engine.zero_optimization_partition_weights()
    done: set[int] = set()
    for name, entry in saved.items():
        parameter = parameters.get(name)
        if parameter is None or id(parameter) in done or not isinstance(entry, Tensor):
            continue
        done.add(id(parameter))
        # Gathering is collective, so a rank that cannot read must say so before the others wait for it.
        read: list[Any] = []
        on_every_rank(partial(_read_into, read, entry))
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.data.copy_(read[0].reshape(parameter.shape))
        if hasattr(parameter, "_z3_optimizer"):
            _set_stripe(parameter, read[0])
        elif not parameter.is_contiguous():  # as ZenFlow keeps its matrices
            is_placed = False
        for each in masters:
            each.take(parameter, read[0])
    if not is_placed:
        refresh_masters(engine)

    def load_the_rest() -> None:
        if rest := {name: entry for name, entry in saved.items() if name not in parameters}:
            load_into(module, replace(checkpoint, entries=rest, warnings=(), problems=()))

    on_every_rank(load_the_rest)


def refresh_masters(engine: Any) -> None:
    """From the model's own weights, and so in their precision."""
    if hasattr(engine.optimizer, "refresh_fp32_params"):
        engine.optimizer.refresh_fp32_params()


def _read_into(read: list[Any], tensor: Tensor) -> None:
    with Stream(StreamOptions(check_crc=False)) as stream:
        read.append(read_tensor(stream, tensor.data, tensor.shape))


def _masters_of(optimizer: Any) -> Iterator[_Masters]:
    distributed = import_torch("resume").distributed
    for flats_name, values_name in _FLAT_LAYOUTS:
        if hasattr(optimizer, flats_name) and hasattr(optimizer, values_name):
            groups = getattr(optimizer, "real_dp_process_group", None)
            pairs = zip(getattr(optimizer, flats_name), getattr(optimizer, values_name), strict=True)
            for index, (flat, values) in enumerate(pairs):
                rank = distributed.get_rank(groups[index]) if groups else 0
                size = distributed.get_world_size(groups[index]) if groups else 1
                yield _Masters(flat, values, rank * (flat.numel() // size))
            return
    if hasattr(optimizer, "fp32_groups"):  # no ZeRO, unfused: a master for each parameter
        for parameters, values in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            yield from (_Masters(each, own, 0) for each, own in zip(parameters, values, strict=True))


def _set_stripe(parameter: Any, value: Any) -> None:
    from deepspeed.utils import safe_set_local_fp32_param

    if not parameter.requires_grad or not value.numel():
        return
    torch = import_torch("resume")
    width, rank = parameter.ds_tensor.ds_numel, torch.distributed.get_rank(parameter.ds_process_group)
    own = value.reshape(-1)[rank * width : (rank + 1) * width].float()
    safe_set_local_fp32_param(parameter, torch.nn.functional.pad(own, (0, width - own.numel())))
