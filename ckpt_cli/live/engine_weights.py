"""Puts weights into a live engine by name, with all ranks in step."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Entry
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.live.agreement import each_for_itself, on_every_rank
from ckpt_cli.live.load_into import load_into
from ckpt_cli.live.loading import read_entry
from ckpt_cli.live.masters import Masters
from ckpt_cli.live.tables import table_of_module
from ckpt_cli.live.targets import Targets


def load_weights(engine: Any, checkpoint: Checkpoint) -> None:
    """Every key that fits the engine's model. Collective. The caller has checked the CRCs."""
    module = engine.module
    state = module.state_dict(keep_vars=True)
    report = match(checkpoint, table_of_module(module, type(module).__name__, state))
    saved = {name: report.checkpoint.entries[report.sources[name]] for name in report.loaded}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    targets = Targets(module, state, Masters(engine))
    for name in filter(parameters.__contains__, saved):
        # Gathering is collective, so a rank that cannot read must say so before the others wait for it.
        targets.put(name, each_for_itself(partial(_read, saved[name])))
    targets.finish()

    def load_the_rest() -> None:
        if rest := {name: entry for name, entry in saved.items() if name not in parameters}:
            load_into(module, replace(checkpoint, entries=rest, warnings=(), problems=()))

    on_every_rank(load_the_rest)


def _read(entry: Entry) -> Any:
    with Stream(StreamOptions(check_crc=False)) as stream:
        return read_entry(entry, stream, trusted=False)
