"""Puts weights into a live engine by name, with all ranks in step."""

from __future__ import annotations

from functools import partial
from typing import Any

from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry
from ckpt_cli.live.agreement import each_for_itself, on_every_rank
from ckpt_cli.live.loading import read_entry
from ckpt_cli.live.masters import Masters
from ckpt_cli.live.naming import match_module
from ckpt_cli.live.tables import table_of_module
from ckpt_cli.live.targets import Targets
from ckpt_cli.live.values import read_extra_state


def match_engine(engine: Any, checkpoint: Checkpoint, state: dict[str, Any]) -> Match:
    """`state` is that of the engine's module."""
    model = table_of_module(engine.module, type(engine.module).__name__, state)
    return match_module(checkpoint, model, auto_rename=False)


def load_weights(engine: Any, checkpoint: Checkpoint, trusted: bool) -> None:
    """Every key that fits the engine's model. Collective. The caller has checked the CRCs and the values."""
    module = engine.module
    state = module.state_dict(keep_vars=True)
    report = each_for_itself(lambda: match_engine(engine, checkpoint, state))
    extra_state, _ = each_for_itself(lambda: read_extra_state(report, trusted))
    saved = {name: report.checkpoint.entries[report.sources[name]] for name in report.loaded if name not in extra_state}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    targets = Targets(module, state, Masters(engine))
    for name in filter(parameters.__contains__, saved):
        # Gathering is collective, so a rank that cannot read must say so before the others wait for it.
        targets.put(name, each_for_itself(partial(_read, saved[name])))

    def load_the_rest() -> None:
        for name in (name for name in saved if name not in parameters):
            targets.put(name, _read(saved[name]))
        for name, value in extra_state.items():
            targets.put_extra_state(name, value)

    on_every_rank(load_the_rest)
    targets.finish()


def _read(entry: Entry) -> Any:
    with Stream(StreamOptions(check_crc=False)) as stream:
        return read_entry(entry, stream, trusted=False)
