"""What `inspect` shows."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import ckpt_cli
from ckpt_cli.commands.document import (
    Bar,
    Cell,
    Chart,
    Detail,
    Document,
    Facts,
    Heading,
    Headline,
    Message,
    Paragraph,
    Row,
    Table,
    Tone,
    more,
    problem_messages,
)
from ckpt_cli.commands.views.cells import number
from ckpt_cli.commands.views.run import run_view
from ckpt_cli.commands.views.tensor_tree import tree_rows
from ckpt_cli.core.containers.metadata import AVERAGE_OF
from ckpt_cli.core.errors import some_of
from ckpt_cli.core.folding import fold, folded_text
from ckpt_cli.core.formatting import counted, shape_text, size_text
from ckpt_cli.core.layouts.gguf import GGUF
from ckpt_cli.core.layouts.registry import describe
from ckpt_cli.core.operations.inspect.statistics import Statistics
from ckpt_cli.core.operations.inspect.summary import TIED, Inspection, OptimizerSummary
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Role, Tensor, count_parameters
from ckpt_cli.core.trainers.registry import TRAINERS

_MOST_UNPOOLED = 60
_MOST_TREE_ROWS = 400
_ROLES = {"unknown": "weights", "buffer": "buffers", "extra_state": "extra state", TIED: "tied names"}
_BYTES = {"masters": "masters", "moments": "optimizer moments", "copies": "model's copies", "weights": "other tensors"}
_FRAMEWORKS = {trainer.name: trainer.title for trainer in TRAINERS}
_MAIN_SETTINGS = ("lr", "weight_decay", "betas", "eps")


def inspect_view(inspection: Inspection, detail: Detail, tensors: bool, optimizer: bool) -> Document:
    """The verdict stands where the eye lands: at the top of a page, and above a terminal's prompt."""
    checkpoint = inspection.checkpoint
    yield Message("", inspection.path, Tone.STRONG)
    if checkpoint is not None:
        yield _facts(checkpoint)
    if detail.is_report:
        yield from _verdict(inspection, detail)
    yield from run_view(inspection, detail)
    if inspection.history is not None:
        from ckpt_cli.commands.views.history import history_view

        yield from history_view(inspection.history, inspection.metric_name, detail)
    if checkpoint is not None and (inspection.history is None or tensors or optimizer):
        yield from _counts(inspection)
        for adapter in inspection.adapters:
            yield from _adapter(adapter)
        yield from _bytes(inspection.bytes, checkpoint)
        yield from _mapping(
            "Metadata" if checkpoint.layout == GGUF else "Client state", inspection.client_state, detail
        )
        if optimizer or (detail.is_report and checkpoint.run.is_deepspeed):
            yield from _optimizer(inspection.optimizer, detail)
        if tensors or detail.is_report:
            yield from _tensors(checkpoint.entries, detail)
    if inspection.statistics is not None:
        yield from _statistics(inspection.statistics, detail)
    if not detail.is_report:
        yield from _verdict(inspection, detail)


def _facts(checkpoint: Checkpoint) -> Facts:
    run = checkpoint.run
    found = {"Layout": describe(checkpoint), "Key": checkpoint.key}
    if run.is_deepspeed:
        skipped = f" ({counted(run.skipped_steps, 'step')} skipped on overflow)" if run.skipped_steps else ""
        deepspeed = run.engine_version and f"DeepSpeed {run.engine_version}"
        found["Precision"] = run.precision and run.precision + skipped
        found["Saved by"] = ", ".join(filter(None, [deepspeed, _FRAMEWORKS.get(checkpoint.framework or "")]))
    else:
        found["Saved by"] = _FRAMEWORKS.get(checkpoint.framework or "") if checkpoint.run.is_torch else None
        found["Dtypes"] = ", ".join(dict.fromkeys(map(_dtype_text, checkpoint.tensors.values())))
    found["Average of"] = checkpoint.metadata.get(AVERAGE_OF)
    found["Parameters"] = f"{count_parameters(checkpoint.entries):,}"
    return Facts([(label, value) for label, value in found.items() if value])


def _counts(inspection: Inspection) -> Document:
    rows = [
        [_ROLES.get(role, role), f"{count.tensors:,}", f"{count.elements:,}"]
        for role, count in inspection.counts.items()
        if count.tensors
    ]
    for label, names in (("other extra state", inspection.extra_state), ("without values", inspection.missing)):
        rows += [[label, f"{len(names):,}", ""]] if names else []
    yield Heading("Contents")
    yield Table(["Kind", ">Tensors", ">Elements"], rows)


def _adapter(adapter: ckpt_cli.AdapterSummary) -> Document:
    def with_patterns(value: float | None, patterns: Mapping[str, float]) -> str:
        if value is None:
            return "not recorded; there is no adapter_config.json"
        return "; ".join([f"{value:g}", *(f"{each:g} for {pattern}" for pattern, each in patterns.items())])

    zero, is_lora = adapter.zero_layers, adapter.method == "LORA"
    which = "" if len(zero) == adapter.layers else f": {folded_text(zero, 3)}"
    found = {
        "Method": ", ".join(filter(None, ["LoRA" if is_lora else adapter.method, *adapter.variants])),
        "Rank": is_lora and with_patterns(adapter.rank, adapter.rank_pattern),
        "Alpha": is_lora and with_patterns(adapter.alpha, adapter.alpha_pattern),
        "Targets": f"{some_of(adapter.targets, 12)} ({counted(adapter.layers, 'layer')})",
        "Also trained": folded_text(adapter.modules_to_save, 4),
        "Base": adapter.base,
        "Still zero": zero and f"{len(zero):,} of {counted(adapter.layers, 'layer')}{which}",
    }
    yield Heading("Adapter" if adapter.name in (None, "default") else f"Adapter {adapter.name}")
    yield Facts([(label, str(value)) for label, value in found.items() if value])


def _bytes(nbytes: Mapping[str, int], checkpoint: Checkpoint) -> Document:
    labels = _BYTES if nbytes["masters"] else {"weights": "weights"}
    if checkpoint.run.precision in ("bf16", "fp16"):
        labels = labels | {"copies": "16-bit copies"}
    files, total = checkpoint.files, sum(nbytes.values())
    bars = [
        Bar(labels.get(key, "everything else"), size / total, f"{size_text(size)} {size / total:4.0%}")
        for key, size in nbytes.items()
        if size
    ]
    yield Heading(f"{size_text(sum(file.nbytes for file in files))} in {counted(len(files), 'file')}")
    yield Chart(bars)


def _mapping(title: str, values: Any, detail: Detail) -> Document:
    def spelled(value: Any) -> str:
        return detail.shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))

    if isinstance(values, dict) and values:
        yield Heading(title)
        yield from detail.table(["", ""], [[Cell(key, Tone.QUIET), spelled(value)] for key, value in values.items()])


def _optimizer(optimizer: OptimizerSummary | None, detail: Detail) -> Document:
    yield Heading("Optimizer")
    if optimizer is None:
        yield Paragraph("Only a DeepSpeed tag's optimizer is broken down. Any other is part of the client state.")
        return

    def setting(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(setting, value))
        return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    groups = optimizer.groups
    rows = [
        [
            f"{index} {group.settings.get('name', '')}".strip(),
            f"{group.tensors:,}",
            f"{group.elements:,}",
            *(setting(group.settings.get(key)) for key in _MAIN_SETTINGS),
        ]
        for index, group in enumerate(groups)
    ]
    yield Table(["Group", ">Tensors", ">Elements", ">lr", ">Weight decay", "Betas", ">eps"], rows)
    facts = [
        ("Step", setting(optimizer.step)),
        ("States", ", ".join(optimizer.states) or "none"),
        ("Loss scale", "-" if optimizer.loss_scale is None else f"{optimizer.loss_scale:,.10g}"),
    ]
    yield Facts(facts if optimizer.scheduler else [*facts, ("Scheduler", "none saved by DeepSpeed")])
    yield from _mapping("Scheduler", optimizer.scheduler, detail)
    if detail.is_report or not detail.folds:
        yield from _mapping("Each group's settings", {str(at): each.settings for at, each in enumerate(groups)}, detail)


def _tensors(entries: Mapping[str, Entry], detail: Detail) -> Document:
    columns, rows = ["Name", ">Shape", "Dtype", ""], [(name, *_details(entry)) for name, entry in entries.items()]
    yield Heading("Tensors")
    if detail.is_report or not detail.folds:  # a page is searched for whole names
        yield from detail.folded_table(columns, rows)
        return
    tree = tree_rows(rows)
    yield Table(columns, tree[:_MOST_TREE_ROWS])
    if (hidden := len(tree) - _MOST_TREE_ROWS) > 0:
        yield Paragraph(f"And {hidden:,} more rows; --all shows them, and --include narrows them.", Tone.QUIET)


def _dtype_text(tensor: Tensor) -> str:
    if tensor.scheme is None:
        return tensor.data.type_name
    return tensor.scheme.value if tensor.decoded_from else f"{tensor.dtype.name} codes"


def _details(entry: Entry) -> tuple[str, str, str]:
    """Its shape, dtype and a remark."""
    if isinstance(entry, Tensor):
        role = "" if entry.role in (Role.TRAINABLE, Role.UNKNOWN) else entry.role.value.replace("_", " ")
        return shape_text(entry.shape), _dtype_text(entry), f"tied to {entry.tied_to}" if entry.tied_to else role
    if isinstance(entry, Absent):
        return "", "", "hollow" if entry.is_hollow else "no values"
    return "", "", "not a tensor"


def _statistics(statistics: Mapping[str, Statistics], detail: Detail) -> Document:
    pools_layers = detail.folds and len(statistics) > _MOST_UNPOOLED

    def alike(name: str) -> object:
        # Layers with non-finite values are kept apart from the healthy ones.
        return bool(statistics[name].nan or statistics[name].inf) if pools_layers else name

    rows: list[Row] = []
    for each in fold(statistics, alike):
        total = sum((statistics[name] for name in each.names), Statistics())
        values = [number(value) for value in (total.min, total.max, total.mean, total.std)]
        bad = total.nan + total.inf
        rows.append([each.label, *values, f"{total.zeros:,}", Cell(f"{bad:,}", Tone.BAD if bad else Tone.PLAIN)])
    yield Heading("Values")
    yield Table(["Tensor", ">Min", ">Max", ">Mean", ">Std", ">Zeros", ">NaN/Inf"], rows)
    if len(rows) < len(statistics):
        yield Paragraph("Repeated layers are pooled; --all shows each one.", Tone.QUIET)


def _verdict(inspection: Inspection, detail: Detail) -> Document:
    problems, checked = inspection.problems, inspection.verify
    if problems:
        yield Headline([f"Damaged: {counted(len(problems), 'problem')}."], is_good=False)
        yield from problem_messages("", Tone.PLAIN, detail.first(problems), None)
        yield from more(len(problems) - len(detail.first(problems)), "more problem")
    elif checked is None:
        yield Headline(["Complete.", "The data was not checked; --verify reads it all."], is_good=True)
    else:
        findings = [f"CRCs match over {size_text(checked.checked_bytes)}."] if checked.checked_bytes else []
        if checked.masters_compared:
            findings.append(f"{counted(checked.masters_compared, 'master')} round to the model's copy.")
        if checked.not_checkable:
            findings.append(f"Not checkable, for lack of a checksum: {counted(len(checked.not_checkable), 'file')}.")
        yield Headline(["No damage found." if checked.not_checkable else "Verified.", *findings], is_good=True)
