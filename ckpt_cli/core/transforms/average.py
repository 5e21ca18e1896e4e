"""From several tables to their mean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.data.mean import Mean
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.health.finite import is_damage, not_finite
from ckpt_cli.core.models.families import renames_mislead
from ckpt_cli.core.models.families.megatron import differing_run_settings
from ckpt_cli.core.models.families.meta import differing_params
from ckpt_cli.core.models.same_model import differing_settings
from ckpt_cli.core.quantization.reading import why_not_read
from ckpt_cli.core.runs.missing import missing_weights
from ckpt_cli.core.stream.output import NonFinite
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Tensor, Value


def averaged(tables: Sequence[Checkpoint], weights: Sequence[float], newest: Checkpoint) -> Checkpoint:
    """Whatever has no mean, such as integers and extra state, is that of `newest`."""
    if problems := [problem for table in tables for problem in _unfit(table, newest)]:
        raise CkptError.of(problems)
    entries: dict[str, Entry] = dict(newest.entries)
    for name, tensor in newest.tensors.items():
        if not tensor.holds_numbers:
            continue
        first = entries.get(tensor.tied_to or "")
        if isinstance(first, Tensor) and all(table.tensors[name].tied_to == tensor.tied_to for table in tables):
            entries[name] = replace(first, tied_to=tensor.tied_to)
        else:
            held_as = tensor.model_dtype if newest.run.is_deepspeed else tensor.model_dtype or tensor.dtype
            entries[name] = Tensor(tensor.shape, _mean(name, tables, weights), tensor.role, held_as=held_as)
    notes = [note for table in tables for note in table.notes]
    if any(name.endswith("running_var") for name in entries):
        notes.append("BatchNorm's statistics were averaged too, so they only approximate the averaged model's.")
    return replace(
        newest,
        entries=entries,
        files=[file for table in tables for file in table.files],
        notes=list(dict.fromkeys(notes)),
        warnings=list(dict.fromkeys(each for table in tables for each in (*table.warnings, *_misfits(table, newest)))),
        problems=list(dict.fromkeys(each for table in tables for each in table.problems)),
    )


def _mean(name: str, tables: Sequence[Checkpoint], weights: Sequence[float]) -> Mean:
    def look_at(index: int, raw: memoryview) -> None:
        tensor = tables[index].tensors[name]
        found = NonFinite.of(raw, tensor.dtype)
        if found and is_damage(name, tensor.role, len(raw) // tensor.dtype.itemsize, found):
            raise DamagedError.of([not_finite([name], tables[index].location)])

    return Mean([table.tensors[name].data for table in tables], weights, look_at)


def _unfit(table: Checkpoint, newest: Checkpoint) -> Iterator[Problem]:
    path = str(table.location)
    if any(map(is_adapter_key, table.entries)):
        merge = hints.command("convert-zero", *table.arguments, "OUT", "--merge-lora", "--dtype", "fp32")
        message = "holds an adapter, and the means of its factors do not give the mean of their product"
        yield Problem("not-averageable", message, path, f"Merge each first, as with {merge}, and average the results.")
        return
    if (unread := why_not_read(table)) is not None:
        yield replace(unread, kind="not-averageable")
    if odd := [name for name, each in table.tensors.items() if "complex" in each.dtype.name]:
        message = f"holds complex weights, which are not averaged: {folded_text(odd, 3)}"
        yield Problem("not-averageable", message, path, tensors=tuple(odd))
    yield from table.rank_parts
    if not all(each.is_untrained for each in table.absent.values()):
        yield from missing_weights(table)
        return
    names = dict.fromkeys([*newest.entries, *table.entries])
    forms = {name: (_form(table.entries.get(name)), _form(newest.entries.get(name))) for name in names}
    if differing := [name for name, (own, wanted) in forms.items() if own != wanted]:
        own, wanted = forms[differing[0]]
        message = (
            f"has other keys or shapes than {newest.location}: {folded_text(differing, 4)}. "
            f"{differing[0]} is {own} here, and {wanted} there"
        )
        hint = "--exclude leaves keys out of the average, and --rename makes names agree."
        if renames_mislead(table, newest):
            hint = "One has its trainer's own names and order of rows. Export that with --base, and average the result."
        yield Problem("not-averageable", message, path, hint, tuple(differing))


def _misfits(table: Checkpoint, newest: Checkpoint) -> list[Problem]:
    """Weights of one shape compute other things under another RoPE base, activation or number of heads."""
    own, wanted = table.model.config, newest.model.config
    keys = differing_settings(own, wanted) if own and wanted else []
    keys += differing_run_settings(table, newest) + differing_params(table, newest)
    if not keys:
        return []
    message = f"its config describes another model than that of {newest.location}, by {some_of(keys)}"
    return [Problem("configs-differ", message, str(table.location), "Average checkpoints of one model.")]


def _form(entry: Entry | None) -> str:
    if isinstance(entry, Tensor):
        return shape_text(entry.shape) + ("" if entry.dtype.is_floating else " of integers")
    return "not a tensor" if isinstance(entry, Value) else "without values" if isinstance(entry, Absent) else "missing"
