"""`inspect`, for people."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from ckpt_cli.commands import inspect_text as words
from ckpt_cli.commands.tensor_tree import tensor_tree
from ckpt_cli.commands.widgets import Bar, Cell, heading, line, table, text
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.formatting import counted, size_text
from ckpt_cli.core.health.verify import Verification
from ckpt_cli.core.operations.inspect.operation import Inspection
from ckpt_cli.core.operations.inspect.summary import TIED, counts_by_role, parameter_groups, state_names
from ckpt_cli.core.runs.opening import Status

if TYPE_CHECKING:
    from ckpt_cli.core.operations.inspect.statistics import Statistics

_MOST_ROWS = 12
_MOST_STATISTICS = 60
_LONGEST_VALUE = 110
_ROLES = {"unknown": "weights", "buffer": "buffers", "extra_state": "extra state", TIED: "tied names"}
View = Iterator[RenderableType]


def inspection_view(inspection: Inspection, tensors: bool, optimizer: bool, show_all: bool) -> View:
    checkpoint, source = inspection.checkpoint, inspection.source
    yield line((str(source.location if source else inspection.located.root), "bold"))
    if checkpoint is not None:
        yield table(["", ""], ([text((label, "dim")), value] for label, value in words.facts(checkpoint)))
    if inspection.tags:
        yield from _tags(inspection, show_all)
    if checkpoint is not None:
        yield from _counts(checkpoint)
        yield from _bytes(inspection.nbytes, checkpoint)
        yield from _mapping("Client state", plain(dict(checkpoint.client_state)), show_all)
        if optimizer:
            yield from _optimizer(checkpoint, show_all)
        if tensors:
            yield heading("Tensors")
            yield from tensor_tree(checkpoint.entries, show_all)
    if inspection.statistics is not None:
        yield from _statistics(inspection.statistics, show_all)
    yield from _verdict(inspection.problems, inspection.verification, show_all)


def _tags(inspection: Inspection, show_all: bool) -> View:
    root, chosen = inspection.located.root, inspection.source.location if inspection.source else None
    statuses = inspection.tags
    if not show_all:
        statuses = [
            s for i, s in enumerate(statuses, 1 - len(statuses) + _MOST_ROWS) if i > 0 or s.source.location == chosen
        ]

    def row(status: Status) -> list[Cell]:
        source = status.source
        name, step, state = words.tag_cells(status, root)
        marks = ["latest"] * (source.is_latest and source.save_folder == root) + ["shown"] * (source.location == chosen)
        style = "green" if status.is_complete else "red"
        return [name, step, text((state, style)), text((f"<- {', '.join(marks)}" if marks else "", "cyan"))]

    yield ""
    yield table(["Tag", ">Step", "State", ""], map(row, statuses))
    yield from _more(len(inspection.tags) - len(statuses), "earlier tag")


def _counts(checkpoint: Checkpoint) -> View:
    rows = [
        [_ROLES.get(role, role), f"{count.tensors:,}", f"{count.elements:,}"]
        for role, count in counts_by_role(checkpoint).items()
        if count.tensors
    ]
    for label, names in (("other extra state", checkpoint.values), ("without values", checkpoint.absent)):
        rows += [[label, f"{len(names):,}", ""]] if names else []
    yield ""
    yield table(["Kind", ">Tensors", ">Elements"], rows)


def _bytes(nbytes: Mapping[str, int], checkpoint: Checkpoint) -> View:
    total = sum(nbytes.values())
    yield heading(words.size_title(checkpoint))
    rows: list[list[Cell]] = [
        [label, size_text(size), f"{size / total:.0%}", Bar(size / total, 40)]
        for label, size in words.labelled_bytes(nbytes, checkpoint)
    ]
    yield table(["", ">", ">", ""], rows)


def _mapping(title: str, values: Any, show_all: bool) -> View:
    if not isinstance(values, dict) or not values:
        return
    shown = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in values.items()
    }
    rows = list(shown.items()) if show_all else list(shown.items())[:_MOST_ROWS]
    is_cut = not show_all and (len(rows) < len(shown) or any(len(value) > _LONGEST_VALUE for _, value in rows))
    yield heading(title)
    yield table(
        ["", ""],
        (
            [text((key, "dim")), value if show_all or len(value) <= _LONGEST_VALUE else f"{value[:_LONGEST_VALUE]}..."]
            for key, value in rows
        ),
    )
    if is_cut:
        yield text(("Shortened; --all or --json shows everything.", "dim"))


def _optimizer(checkpoint: Checkpoint, show_all: bool) -> View:
    training = checkpoint.training
    yield heading("Optimizer")
    if training is None:
        yield "Only a DeepSpeed tag's optimizer is broken down. Any other is part of the client state."
        return

    def setting(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(setting, value))
        return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [
        [
            f"{index} {group.settings.get('name', '')}",
            f"{group.count.tensors:,}",
            f"{group.count.elements:,}",
            *(setting(group.settings.get(key)) for key in ("lr", "weight_decay", "betas", "eps")),
        ]
        for index, group in enumerate(parameter_groups(checkpoint))
    ]
    yield table(["Group", ">Tensors", ">Elements", ">lr", ">Weight decay", "Betas", ">eps"], rows)
    facts = {
        "Step": setting(training.optimizer_step),
        "States": ", ".join(state_names(checkpoint)) or "none",
        "Loss scale": "-" if training.loss_scale is None else f"{training.loss_scale:,.10g}",
    } | ({} if training.scheduler else {"Scheduler": "none saved by DeepSpeed"})
    yield ""
    yield table(["", ""], ([text((label, "dim")), value] for label, value in facts.items()))
    yield from _mapping("Scheduler", plain(training.scheduler), show_all)


def _statistics(statistics: Mapping[str, Statistics], show_all: bool) -> View:
    rows = words.statistics_rows(statistics, pools_layers=not show_all and len(statistics) > _MOST_STATISTICS)
    yield heading("Values")
    cells: list[list[Cell]] = [[*row, text((bad, "" if bad == "0" else "bold red"))] for *row, bad in rows]
    yield table(words.STATISTICS_COLUMNS, cells)
    if len(rows) < len(statistics):
        yield text(("Repeated layers are pooled; --all shows each one.", "dim"))


def _verdict(problems: Sequence[Problem], checked: Verification | None, show_all: bool) -> View:
    yield ""
    if problems:
        shown = problems if show_all else problems[:_MOST_ROWS]
        yield text(("Damaged.", "bold red"))
        yield from (line(str(problem)) for problem in shown)
        yield from _more(len(problems) - len(shown), "problem")
        yield from (line(("hint: ", "cyan"), hint) for hint in dict.fromkeys(each.hint for each in shown) if hint)
    else:
        verdict, *findings = words.good_verdict(checked)
        yield text((verdict, "bold green"), " ", " ".join(findings))


def _more(count: int, noun: str) -> View:
    if count:
        yield text((f"And {counted(count, noun)}; --all shows them.", "dim"))
