"""What only the values can show against a load, found before anything is copied."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.health.finite import is_damage, not_finite
from ckpt_cli.core.matching.codes import require_same_codes
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.matching.ties import differing_ties
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.table.checkpoint import Role, Tensor, is_extra_state
from ckpt_cli.live.loading import left_inert, read_entry
from ckpt_cli.live.tensors import import_torch, non_finite_in, overflowed_in, read_tensor


def value_findings(report: Match, names: Iterable[str]) -> list[Problem]:
    """Reads the tensors that the model's keys `names` would take, one at a time, and so compares their CRCs too."""
    checkpoint, wanted, torch = report.checkpoint, report.model.tensors, import_torch("Loading")
    sources = {name: report.sources[name] for name in names if name in wanted and not is_extra_state(name)}
    saved = {name: checkpoint.tensors[source] for name, source in sources.items()}
    require_same_codes(report, saved)
    damaged, overflowing, seen = [], [], set()
    with Stream(remote=checkpoint.is_remote) as stream:
        for name, tensor in saved.items():
            own = wanted[name]
            if (use := (tensor.tied_to or sources[name], own.dtype)) in seen:
                continue
            seen.add(use)
            value, is_buffer = _whole(stream, tensor), own.role is Role.BUFFER
            role = Role.BUFFER if is_buffer else tensor.role
            if tensor.holds_numbers and is_damage(name, role, tensor.numel, non_finite_in(value)):
                damaged.append(name)
            lost = overflowed_in(value, getattr(torch, own.dtype.name))
            # A mask holds the lowest number of its dtype, and means the same as -inf.
            if lost.numel() and not (is_buffer and own.holds_numbers and own.dtype.itemsize > 1 and lost.max() < 0):
                overflowing.append(name)
        findings = differing_ties(report, partial(_are_same, stream))
    findings += [not_finite(damaged, checkpoint.location)] if damaged else []
    if overflowing:
        kinds = ", ".join(sorted({wanted[name].dtype.name for name in overflowing}))
        message = f"has values that the model's dtype ({kinds}) cannot hold, in {folded_text(overflowing)}"
        hint = "Build the model in a wider dtype. float16 ends at 65,504; bfloat16 has nearly the range of float32."
        findings.append(Problem("overflow", message, str(checkpoint.location), hint, tuple(overflowing)))
    return findings


def resume_findings(report: Match) -> list[Problem]:
    """A save that was chosen for a resume has been read whole, so only ties and other dtypes are left to look at."""
    return value_findings(report, _recast(report))


def _recast(report: Match) -> list[str]:
    """The model's keys whose dtype is not the one in which the saved run held them."""
    saved = report.checkpoint.tensors
    return [
        key.name
        for key in report.dtype_mismatch
        if saved[report.sources[key.name]].model_dtype is not report.model.tensors[key.name].dtype
    ]


def read_extra_state(report: Match, trusted: bool) -> tuple[dict[str, Any], list[Problem]]:
    """All that loads and is no plain tensor, by the model's names; and a finding if objects in it are left inert."""
    checkpoint = report.checkpoint
    saved = {name: checkpoint.entries[report.sources[name]] for name in report.loaded}
    with Stream(remote=checkpoint.is_remote) as stream:
        extra_state = {
            name: read_entry(entry, stream, trusted)
            for name, entry in saved.items()
            if is_extra_state(name) or not isinstance(entry, Tensor)
        }
    return extra_state, left_inert(extra_state, checkpoint)


def _whole(stream: Stream, tensor: Tensor) -> Any:
    """Every rank sees all of a DTensor, so that all come to the same verdict."""
    value = read_tensor(stream, tensor.data, tensor.shape).detach()
    return value.full_tensor() if hasattr(value, "device_mesh") else value


def _are_same(stream: Stream, one: Tensor, other: Tensor) -> bool:
    """A master and its 16-bit copy are the same weight."""
    narrow, wide = (_whole(stream, each) for each in sorted((one, other), key=lambda each: each.dtype.itemsize))
    wide = wide.to(narrow).reshape(narrow.shape)
    return bool(((narrow == wide) | ((narrow != narrow) & (wide != wide))).all())
