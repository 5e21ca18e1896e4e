"""Opens the two sides of `load-mismatch`. A model that has to be built, or a post-process, needs torch."""

from __future__ import annotations

from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.operations.mismatch import Mismatch, mismatch_of, refuse_bad_flags
from ckpt_cli.core.options.exporting import MismatchOptions
from ckpt_cli.core.runs.opening import PathLike, opened
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Value
from ckpt_cli.live.load_into import post_processed
from ckpt_cli.live.models import function_named, open_model, users_code
from ckpt_cli.live.objects import to_nodes
from ckpt_cli.live.tables import Live


def load_mismatch(source: PathLike | Checkpoint, model: str, options: MismatchOptions) -> Mismatch:
    refuse_bad_flags(options)
    checkpoint = opened(source, options.read)
    if options.post_process is not None:
        transform = function_named(options.post_process)
        with users_code(options.post_process):
            checkpoint = post_processed(checkpoint, transform)
    table = open_model(model, ReadOptions(options.model_tag, options.model_key, tp_rules=options.tp_rules))
    return mismatch_of(checkpoint, table, options, _as_saved)


def _as_saved(entry: Entry) -> Entry:
    return Value(to_nodes(entry.node.value)) if isinstance(entry, Value) and isinstance(entry.node, Live) else entry
