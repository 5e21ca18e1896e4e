"""Keeps an engine's fp32 masters in step with weights that are loaded into its module.

Otherwise the next optimizer step would bring the old weights back. DeepSpeed's `safe_set_full_fp32_param` does
not do for this (0.20.3): it does nothing without ZeRO, puts values in the wrong places under round robin, and at
stage 3 fails for a parameter that needs padding.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckpt_cli.live.tensors import import_torch

# The flat buffers that parameters are views of, and this rank's masters for each.
_FLAT_LAYOUTS = (
    ("bit16_groups_flat", "single_partition_of_fp32_groups"),  # stages 1 and 2
    ("bf16_groups_flat", "fp32_groups_flat_partition"),  # BF16_Optimizer
    ("fp16_groups_flat", "fp32_groups_flat"),  # no ZeRO, fused
)


def is_engine(model: Any) -> bool:
    return issubclass(type(model), getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def engine_around(model: Any) -> Any:
    """The engine that trains `model`, or None. A module has no link to it, so live objects are searched."""
    if is_engine(model):
        return model
    own = {id(each) for each in model.parameters()}
    for engine in filter(is_engine, reversed(gc.get_objects()) if "deepspeed" in sys.modules else ()):
        # One that failed to start, or was destroyed, may not have been collected yet.
        is_live = vars(engine).get("optimizer") is not None
        if is_live and any(id(each) in own for each in engine.module.parameters()):
            return engine
    return None


class Masters:
    """Call `take` for each parameter that was loaded, and then `finish`."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._partitions: defaultdict[int, list[_Partition]] = defaultdict(list)
        for each in _partitions_of(engine.optimizer):
            self._partitions[_address(each.flat)].append(each)
        self._is_placed = bool(self._partitions) or engine.zero_optimization_partition_weights()

    def take(self, parameter: Any, value: Any) -> None:
        """Give its master `value`, at full precision."""
        if hasattr(parameter, "_z3_optimizer"):
            _set_stripe(parameter, value)
        elif not parameter.is_contiguous():  # as ZenFlow keeps its matrices
            self._is_placed &= _address(parameter) not in self._partitions
        else:
            for each in self._partitions.get(_address(parameter), ()):
                each.take(parameter, value)

    def finish(self) -> None:
        if not self._is_placed:
            refresh_masters(self._engine)


def refresh_masters(engine: Any) -> None:
    """From the model's own weights, and so in their precision."""
    if hasattr(engine.optimizer, "refresh_fp32_params"):
        engine.optimizer.refresh_fp32_params()


@dataclass(frozen=True)
class _Partition:
    """This rank's fp32 values for the elements of `flat` from `start` on."""

    flat: Any
    values: Any
    start: int

    def take(self, parameter: Any, value: Any) -> None:
        offset = parameter.storage_offset() - self.flat.storage_offset()
        first, last = max(offset, self.start), min(offset + value.numel(), self.start + self.values.numel())
        if first < last:
            own = self.values.data.view(-1)[first - self.start : last - self.start]
            own.copy_(value.detach().reshape(-1)[first - offset : last - offset])


def _address(tensor: Any) -> int:
    address: int = tensor.untyped_storage().data_ptr()
    return address


def _partitions_of(optimizer: Any) -> Iterator[_Partition]:
    distributed = import_torch("Loading into an engine").distributed
    for flats_name, values_name in _FLAT_LAYOUTS:
        if hasattr(optimizer, flats_name) and hasattr(optimizer, values_name):
            groups = getattr(optimizer, "real_dp_process_group", None)
            pairs = zip(getattr(optimizer, flats_name), getattr(optimizer, values_name), strict=True)
            for index, (flat, values) in enumerate(pairs):
                rank = distributed.get_rank(groups[index]) if groups else 0
                size = distributed.get_world_size(groups[index]) if groups else 1
                yield _Partition(flat, values, rank * (flat.numel() // size))
            return
    if hasattr(optimizer, "fp32_groups"):  # no ZeRO, unfused: a master for each parameter
        for parameters, values in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            yield from (_Partition(each, own, 0) for each, own in zip(parameters, values, strict=True))


def stripe_of(parameter: Any, value: Any) -> Any:
    """The part of `value` that this rank keeps of a ZeRO-3 parameter, with its padding."""
    torch = import_torch("Loading into an engine")
    width, rank = parameter.ds_tensor.ds_numel, torch.distributed.get_rank(parameter.ds_process_group)
    own = value.detach().reshape(-1)[rank * width : (rank + 1) * width]
    return torch.nn.functional.pad(own, (0, width - own.numel()))


def _set_stripe(parameter: Any, value: Any) -> None:
    from deepspeed.utils import safe_set_local_fp32_param

    if parameter.requires_grad and value.numel():
        with contextlib.suppress(KeyError):  # it was left out of the optimizer, and has no master
            safe_set_local_fp32_param(parameter, stripe_of(parameter, value).to(parameter.device).float())
