"""Without ZeRO: the optimizer lies in the model file, with no names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.layouts.deepspeed.read.naming import NamedMasters, name_flat, name_shaped
from ckpt_cli.core.layouts.unnamed_masters import name_by_order
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table.checkpoint import Role, Tensor

_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer")


def inner_optimizer(optimizer: Any) -> tuple[list[list[Mapping[Any, Any]]], list[dict[Any, Any]]]:
    """Each group's states, parameter by parameter, and the groups' hyperparameters."""
    inner = optimizer.get("optimizer_state_dict", optimizer) if isinstance(optimizer, dict) else None
    if not isinstance(inner, dict) or not isinstance(inner.get("param_groups"), list):
        return [], []
    state, groups = inner.get("state") or {}, inner["param_groups"]
    return [[state.get(key, {}) for key in group.get("params", ())] for group in groups], groups


def keeps_masters(optimizer: Any) -> bool:
    return isinstance(optimizer, dict) and ("fp32_groups" in optimizer or "fp32_groups_flat" in optimizer)


def read_masters(
    optimizers: Sequence[Any], candidates: Mapping[str, TorchTensor], path: object, cloned: bool
) -> NamedMasters:
    """`optimizers` has one entry for each pipeline stage."""
    found = NamedMasters()
    wrappers = [each for each in optimizers if keeps_masters(each)]
    for optimizer in wrappers:
        states, _ = inner_optimizer(optimizer)
        if "fp32_groups" in optimizer:
            groups = [
                [_master(tensor, states, g, i) for i, tensor in enumerate(group)]
                for g, group in enumerate(optimizer["fp32_groups"])
            ]
            found.add(name_shaped(groups, candidates, path, cloned))
        else:
            remaining = dict(candidates)
            for g, flat in enumerate(optimizer["fp32_groups_flat"]):
                named = name_flat(_master(flat, states, g, 0), 1, remaining, path, cloned)
                remaining = {name: tensor for name, tensor in remaining.items() if name not in named.tensors}
                found.add(named)
    return found if wrappers else _own_masters(optimizers, candidates, path)


def _master(tensor: TorchTensor, states: list[list[Mapping[Any, Any]]], group: int, index: int) -> Tensor:
    state = states[group][index] if group < len(states) and index < len(states[group]) else {}
    return Tensor(tensor.shape, tensor.data, Role.TRAINABLE, states=_per_element(state, tensor), group=group)


def _per_element(state: Mapping[Any, Any], like: TorchTensor) -> dict[str, Data]:
    return {
        key: value.data
        for key, value in state.items()
        if key != "step" and isinstance(value, TorchTensor) and value.shape == like.shape and value.dtype.is_floating
    }


def _own_masters(optimizers: Sequence[Any], candidates: Mapping[str, TorchTensor], path: object) -> NamedMasters:
    """A plain torch optimizer updates the module itself. Only its states need names, which order gives."""
    groups: list[list[tuple[TorchTensor, Mapping[Any, Any]]]] = []
    earlier_stages: set[bytes] = set()
    for optimizer in optimizers:
        stage = [
            (g, moment, state)
            for g, states in enumerate(inner_optimizer(optimizer)[0])
            for state in states
            if isinstance(moment := next(filter(None, map(state.get, _SHAPED_LIKE_THE_PARAMETER)), None), TorchTensor)
            and moment.numel
        ]
        # A tied layer has the same moments on every stage that uses it.
        marks = samples([moment.data for _, moment, _ in stage]) if len(optimizers) > 1 else [b""] * len(stage)
        for (g, moment, state), mark in zip(stage, marks, strict=True):
            groups += [[] for _ in range(g + 1 - len(groups))]
            if mark not in earlier_stages:
                groups[g].append((moment, state))
        earlier_stages.update(marks)

    shapes = [[moment.shape for moment, _ in group] for group in groups]
    lost = Counter(shape for group in shapes for shape in group) - Counter(each.shape for each in candidates.values())
    if lost and len(optimizers) > 1:
        message = f"a layer file is missing: none holds the optimizer's parameter of shape {shape_text(min(lost))}"
        raise DamagedError("missing-layer", message, path, "Copy the missing file here, or use an earlier tag.")
    found = NamedMasters()
    for (g, i), name in name_by_order(shapes, candidates).items():
        own = candidates[name]
        found.tensors[name] = Tensor(
            own.shape, own.data, Role.TRAINABLE, states=_per_element(groups[g][i][1], own), group=g
        )
    if not any(isinstance(each, dict) for each in optimizers) and any(
        t.dtype.itemsize == 2 for t in candidates.values()
    ):
        message = "was saved without an optimizer, so it has 16-bit weights and no fp32 masters"
        found.warnings.append(Problem("no-masters", message, str(path)))
    return found
