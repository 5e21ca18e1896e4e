"""What else `save_pretrained` and a release decide: which names are left out, and which tensors are kept."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

from ckpt_cli.core.dtypes import FLOAT16, FLOAT32, DType
from ckpt_cli.core.models.architecture import Architecture
from ckpt_cli.core.models.hub_names.fitting import counts_in, is_old_buffer, stack_indices
from ckpt_cli.core.models.mapping.rules import loading
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, Tensor


def never_saved(table: Checkpoint, architecture: Architecture) -> set[str]:
    """Fixed tables, such as of sines, that the model makes for itself."""
    names = architecture.parts[0].record.get("unsaved", ())
    return {name for name in names if name in table.tensors and table.tensors[name].role is not Role.TRAINABLE}


def stale_buffers(table: Checkpoint, architecture: Architecture) -> set[str]:
    """Masks and the like of an old release, which were filled in from it though the model no longer has them."""
    filled = {name: each for name, each in table.tensors.items() if each.role is Role.FROZEN}
    return {name for name, each in filled.items() if is_old_buffer(name, each) and not architecture.has(name)}


def dropped_on_loading(base: Checkpoint, architecture: Architecture) -> set[str]:
    """Weights of a release that transformers has no module for, such as the heads that predict further tokens."""
    steps = loading(filter(architecture.is_dropped, base.tensors), architecture.loading_rules)
    names = {name for step in steps if not architecture.has(step.targets[0]) for name in step.names}
    for part in architecture.parts:
        for stack, keys in part.record.get("stacks", {}).items():
            if counts := counts_in(part, keys):
                indices = stack_indices(base, part, stack, architecture)
                names.update(name for name, index in indices.items() if index >= max(counts.values()))
    return {name for name in names if not is_old_buffer(name, base.tensors[name]) and base.tensors[name].holds_numbers}


def kept_in_fp32(
    table: Checkpoint, dtype: DType, architecture: Architecture | None, base: Checkpoint | None
) -> Collection[str]:
    """What a 16-bit run held in fp32, and what transformers would hold in fp32 in a model of `dtype`."""
    if dtype is FLOAT32:
        return ()
    wide = {name: each for name, each in table.tensors.items() if each.holds_numbers and each.dtype is FLOAT32}
    run, names = table.run, []
    if _is_16_bit(table) or run.precision in ("bf16", "fp16"):
        # A master without its copy does not say how the model held it, nor does a weight from an fp32 base.
        is_base_wide = base is not None and not _is_16_bit(base)
        names = [
            name
            for name, each in wide.items()
            if _held_as(each) is FLOAT32
            and (each.model_dtype is not None or not run.is_deepspeed or each.role is not Role.TRAINABLE)
            and not (is_base_wide and each.role is Role.FROZEN)
        ]
    if architecture is not None:
        record = architecture.parts[0].record
        globs = [*record.get("fp32", ()), *(record.get("fp32_in_fp16", ()) if dtype is FLOAT16 else ())]
        patterns = [re.compile(glob.replace("*", ".*")) for glob in globs]
        names += [
            name for name in wide if any(each.search(name) for each in patterns) and _held_as(wide[name]) is FLOAT32
        ]
    return dict.fromkeys(names)


def _held_as(tensor: Tensor) -> DType:
    return tensor.model_dtype or tensor.stored_dtype


def _is_16_bit(table: Checkpoint) -> bool:
    numel: Counter[bool] = Counter()
    for tensor in table.tensors.values():
        numel[_held_as(tensor).itemsize == 2] += tensor.numel if tensor.holds_numbers else 0
    return numel[True] > numel[False]
