"""Puts weights into a live engine by name, with all ranks in step."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Tensor
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.live.agreement import on_every_rank
from ckpt_cli.live.load_into import load_into
from ckpt_cli.live.masters import Masters
from ckpt_cli.live.tables import table_of_module
from ckpt_cli.live.tensors import read_tensor


def load_weights(engine: Any, checkpoint: Checkpoint) -> None:
    """Every key that fits the engine's model. Collective. The caller has checked the CRCs."""
    import deepspeed

    module, masters = engine.module, Masters(engine)
    report = match(checkpoint, table_of_module(module, type(module).__name__))
    saved = {name: report.checkpoint.entries[report.sources[name]] for name in report.loaded}
    parameters = dict(module.named_parameters(remove_duplicate=False))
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
        masters.take(parameter, read[0])
    masters.finish()

    def load_the_rest() -> None:
        if rest := {name: entry for name, entry in saved.items() if name not in parameters}:
            load_into(module, replace(checkpoint, entries=rest, warnings=(), problems=()))

    on_every_rank(load_the_rest)


def _read_into(read: list[Any], tensor: Tensor) -> None:
    with Stream(StreamOptions(check_crc=False)) as stream:
        read.append(read_tensor(stream, tensor.data, tensor.shape))
