"""Buffers that take another shape while a model trains, such as caches, queues and quantization observers.

A restarted script builds them in their first shape again. A save records both shapes, which tells such a buffer
from one that the user has since given another size.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ckpt_cli.live.tensors import import_torch

Form = tuple[tuple[int, ...], str, str] | None
"""A buffer's shape, dtype and layout; None while there is no such buffer."""
Resized = Mapping[str, tuple[Form, Form]]
"""By name: the form at the start of the script, and the form at the save."""


class Buffers:
    """Make it while the model is as the script built it."""

    def __init__(self, module: Any) -> None:
        self._module, self._torch = module, import_torch("Restorer")
        self._lazy = {name for name, each in module.named_buffers() if self._torch.nn.parameter.is_lazy(each)}
        self._first = self._forms()

    def resized(self) -> Resized:
        now = self._forms()
        pairs = {name: (self._first.get(name), now.get(name)) for name in self._first | now}
        return {name: (first, last) for name, (first, last) in pairs.items() if _shape(first) != _shape(last)}

    def resize(self, resized: Resized) -> None:
        """Makes room for the saved values in each buffer that began as it did in the saved run."""
        owners = dict(self._module.named_modules(remove_duplicate=False))
        for name, (first, last) in resized.items():
            path, _, leaf = name.rpartition(".")
            if path not in owners or _shape(first) != _shape(self._first.get(name)):
                continue
            owner = owners[path]
            if leaf not in owner._buffers and getattr(owner, leaf, None) is not None:
                continue  # the name now stands for something else
            near = [owner._buffers.get(leaf), *owner.parameters(), *self._module.parameters()]
            device = next((each.device for each in near if each is not None), None)
            vars(owner).pop(leaf, None)
            owner.register_buffer(leaf, None if last is None else self._zeros(last, device))

    @contextlib.contextmanager
    def trying(self, resized: Resized) -> Iterator[None]:
        """Resized only within the block, so that a refusal leaves the model as it was."""
        before = [(each, dict(vars(each)), dict(each._buffers)) for each in self._module.modules()]
        try:
            self.resize(resized)
            yield
        finally:
            for each, attributes, buffers in before:
                vars(each).update(attributes)
                each._buffers.clear()
                each._buffers.update(buffers)

    def _zeros(self, form: tuple[tuple[int, ...], str, str], device: Any) -> Any:
        shape, dtype, layout = form
        dtype, layout = getattr(self._torch, dtype), getattr(self._torch, layout)
        return self._torch.zeros(tuple(shape), dtype=dtype, layout=layout, device=device)

    def _forms(self) -> dict[str, Form]:
        """Lazy modules size their own buffers, and those that are not persistent are not saved."""
        return {
            name: (tuple(buffer.shape), _name(buffer.dtype), _name(buffer.layout))
            for path, owner in self._module.named_modules()
            for leaf, buffer in owner._buffers.items()
            if buffer is not None and leaf not in owner._non_persistent_buffers_set
            if (name := f"{path}.{leaf}".lstrip(".")) not in self._lazy
        }


def _shape(form: Form) -> tuple[int, ...] | None:
    return None if form is None else tuple(form[0])


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")
