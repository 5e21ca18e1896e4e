"""Puts a value where a key of a module's state dict points, however that tensor is stored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.table.checkpoint import is_extra_state
from ckpt_cli.live.masters import Masters, stripe_of
from ckpt_cli.live.tensors import import_torch


class Targets:
    """The places in a module that a state dict's keys stand for."""

    def __init__(self, module: Any, state: Mapping[str, Any], masters: Masters | None) -> None:
        self._module, self._state, self._torch = module, state, import_torch("load_into")
        self._homes: dict[int, list[tuple[dict[str, Any], str]]] = {}
        self._masters = masters
        for each in module.modules():
            for holder in (each._parameters, each._buffers):
                for leaf, tensor in holder.items():
                    self._homes.setdefault(id(tensor), []).append((holder, leaf))

    def put(self, name: str, value: Any) -> None:
        target = self._state[name]
        if id(target) not in self._homes:  # a hook made it, so only the module knows where it goes
            self._through_module(name, value)
            return
        if hasattr(value, "device_mesh"):  # it may be sharded in another way than its target
            value = value.full_tensor()
        if value.shape != getattr(target, "ds_shape", target.shape):  # a scalar that was saved with shape [1]
            value = value.reshape(())
        with self._torch.no_grad():
            if hasattr(target, "ds_shape"):
                self._put_partitioned(target, value)
            elif hasattr(target, "device_mesh"):
                from torch.distributed.tensor import distribute_tensor

                shards = distribute_tensor(value.detach().to(target.dtype), target.device_mesh, target.placements)
                if target.is_meta:
                    self._assign(target, shards)
                else:
                    target.copy_(shards)
            elif target.is_meta:  # copying to it would do nothing
                self._assign(target, value)
            else:
                self._copy(target, value)
            if self._masters is not None and isinstance(target, self._torch.nn.Parameter):
                self._masters.take(target, value)

    def finish(self) -> None:
        if self._masters is not None:
            self._masters.finish()

    def _put_partitioned(self, target: Any, value: Any) -> None:
        import deepspeed

        if target.ds_status.name != "AVAILABLE":
            with deepspeed.zero.GatheredParameters([target], modifier_rank=0):
                self._copy(target, value)
            return
        # The caller has gathered it, and gatherings cannot nest. Without a `modifier_rank`, the caller's
        # block throws the gathered values away when it ends, so this rank's partition is set too.
        self._copy(target, value)
        stripe = stripe_of(target, value)
        if target.ds_tensor.shape == stripe.shape:  # not while it is swapped out to NVMe
            target.ds_tensor.data.copy_(stripe)
            target.ds_secondary_tensor = None  # hpZ's copy, which is made anew at the next forward pass

    def _copy(self, target: Any, value: Any) -> None:
        # DeepSpeed's sanity checks refuse a change to a gathered parameter itself.
        (target.data if hasattr(target, "ds_shape") else target).copy_(value)

    def _assign(self, target: Any, value: Any) -> None:
        real = value.detach().to(target.dtype, copy=True)
        if isinstance(target, self._torch.nn.Parameter):
            real = self._torch.nn.Parameter(real, target.requires_grad)
        for holder, leaf in self._homes[id(target)]:
            holder[leaf] = real

    def put_extra_state(self, name: str, value: Any) -> None:
        try:
            owner = self._module.get_submodule(name.rpartition(".")[0]) if is_extra_state(name) else None
        except AttributeError:
            owner = None
        if owner is None:
            self._through_module(name, value)
        else:
            owner.set_extra_state(value)

    def _through_module(self, name: str, value: Any) -> None:
        if name in self._module.load_state_dict({name: value}, strict=False).unexpected_keys:
            raise CkptError("mismatch", f"the model lists {name} in its state dict, but does not load it")
