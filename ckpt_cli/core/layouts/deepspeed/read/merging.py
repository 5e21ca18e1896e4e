"""Joins the tables of a tag's tensor-parallel ranks, by the rules that its trainer recorded."""

from __future__ import annotations

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.deepspeed.read import autotp, neox
from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile
from ckpt_cli.core.layouts.deepspeed.read.slice_record import SliceRecord
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.layouts.tensor_parallel.merge import merge, side_by_side
from ckpt_cli.core.layouts.tensor_parallel.rules import MergeRule, Undecided
from ckpt_cli.core.layouts.tensor_parallel.rules_file import UserRules
from ckpt_cli.core.layouts.tensor_parallel.slices import Slices
from ckpt_cli.core.table.checkpoint import Entry, Tensor


def merged(
    tables: list[dict[str, Entry]], whole: dict[str, Tensor], folder: Location, model: ModelFile, options: ReadOptions
) -> tuple[dict[str, Entry], list[str]]:
    """The entries, and notes on how they were merged."""
    if not options.merge_tensor_parallel:
        return side_by_side(tables), []
    slices, user = Slices(tables, folder, whole), UserRules(options.tp_rules)
    known: dict[str, MergeRule | Undecided]
    if neox.wrote(model):
        known, notes = neox.rules(slices, model, user)
    else:
        record = SliceRecord(model.saved.get("universal_checkpoint_info"), slices.tables[0])
        known, notes = autotp.rules(slices, model, record) if record.is_autotps else record.rules(slices), []
    return merge(slices, known, user), notes
