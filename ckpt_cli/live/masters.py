"""Keeps an engine's fp32 masters in step with weights that are loaded into its module.

Otherwise the next optimizer step would bring the old weights back.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any


def module_of(model: Any) -> Any:
    """An engine's own state dict would put `module.` before every key."""
    deepspeed = sys.modules.get("deepspeed")
    return model.module if deepspeed is not None and isinstance(model, deepspeed.DeepSpeedEngine) else model


def set_master(parameter: Any, value: Any) -> bool:
    """Gives the master `value` at full precision. False if DeepSpeed has linked none to `parameter`."""
    if not parameter.requires_grad or not (hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping")):
        return False
    import torch
    from deepspeed import comm, utils

    whole = value.to(parameter.device, torch.float32)
    if hasattr(parameter, "_hp_mapping"):
        utils.safe_set_full_fp32_param(parameter, whole)
        return True
    # At stage 3, `safe_set_full_fp32_param` fails where the size is no multiple of the world size (0.20.3).
    width, rank = parameter.ds_tensor.ds_numel, comm.get_rank(parameter.ds_process_group)
    own = whole.flatten()[rank * width : (rank + 1) * width]
    with contextlib.suppress(KeyError):  # it was left out of the optimizer, and has no master
        utils.safe_set_local_fp32_param(parameter, torch.nn.functional.pad(own, (0, width - len(own))))
    return True


def refresh_masters(engine: Any) -> None:
    """For the optimizers that link no masters: copies all of them from the module."""
    if hasattr(engine.optimizer, "refresh_fp32_params"):
        engine.optimizer.refresh_fp32_params()
