"""The gate as a Python caller meets it: a refusal raises, a warning points at the caller's line, a note is logged."""

from __future__ import annotations

import inspect
import logging
import traceback
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.kinds import INCOMPLETE
from ckpt_cli.core.table.gate import Gate, Remarks
from ckpt_cli.live.usage import require_flags

Kinds = str | Sequence[str]

logger = logging.getLogger("ckpt_cli")


def gate_of(accept: Kinds, allow_missing: bool = False) -> Gate:
    require_flags(allow_missing=allow_missing)
    return replace(Gate.of(accept), spelling='accept="{}"').accepting(INCOMPLETE if allow_missing else ())


def pass_gate(gate: Gate, findings: Iterable[Problem], unneeded_damage: Iterable[Problem] = ()) -> None:
    tell(gate.check(findings, unneeded_damage))


def tell(remarks: Remarks) -> None:
    """Each warning points at the user's own line, however deep the call."""
    depth = next(
        depth
        for depth, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe()), 1)
        if frame.f_globals.get("__name__", "").partition(".")[0] != "ckpt_cli" or frame.f_back is None
    )
    for note in remarks.notes:
        logger.info("%s", note)
    for problem in remarks.warnings:
        warnings.warn(f"{problem} {problem.hint or ''}".strip(), stacklevel=depth)
