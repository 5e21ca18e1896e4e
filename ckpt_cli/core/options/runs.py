"""The flags of the commands that look after a run: `restore` and `prune`."""

from __future__ import annotations

import os

from ckpt_cli.core.dtypes import DType, precision_named
from ckpt_cli.core.layouts.options import ResizeOptions
from ckpt_cli.core.options.flag import COPYING, READING, Parsed, Path, Switch, Text, Texts, Toggle, WholeNumber
from ckpt_cli.core.options.shared import GateFlags, NodeFlags, StreamFlags, WriteFlags
from ckpt_cli.core.runs.levels import Level


class RestoreOptions(NodeFlags, WriteFlags, GateFlags, StreamFlags):
    tag: Text = Text("Consider only this tag, folder or file.", "TAG", READING, aliases=["-t"])
    model: Parsed[str | os.PathLike[str], str] = Parsed(
        os.fspath, "The model to resume into, as load-mismatch takes it.", "MODEL"
    )
    args: Path = Path("The new run's arguments, to compare with the saved.", "FILE")
    ignore_arg: Texts = Texts("Leave it out of --args. Repeatable.", "GLOB")
    at_least: Parsed[str, Level] = Parsed(
        Level.named,
        "Fail below this: full, no-scheduler, no-optimizer, weights or partial. --print-path wants full.",
        "LEVEL",
    )
    apply: Switch = Switch("Make the framework's own resume work. Nothing is deleted.")
    to: Path = Path("Write a verified copy there instead.", "DIR", COPYING)
    world_size: WholeNumber = WholeNumber("With --to: partition it for M ranks.", "M", COPYING)
    stage: WholeNumber = WholeNumber("With --to: partition it for ZeRO stage S, 0 to 3.", "S", COPYING, least=0)
    sub_group_size: WholeNumber = WholeNumber("The new run's sub_group_size (stage 3).", "N", COPYING)
    round_robin: Toggle = Toggle("The new run's round_robin_gradients (stages 1 and 2).", group=COPYING)
    fix_progress: Switch = Switch("With --to: correct Lightning's batch progress.", group=COPYING)
    accumulate_grad_batches: WholeNumber = WholeNumber("For --fix-progress, if it was not saved.", "N", COPYING)

    @property
    def resize(self) -> ResizeOptions:
        return ResizeOptions(self.world_size, self.stage, self.sub_group_size, self.round_robin)


class PruneOptions(StreamFlags):
    keep_last: WholeNumber = WholeNumber("Keep the newest N checkpoints that verify.", "N", is_required=True)
    keep_every: WholeNumber = WholeNumber("Also keep those whose step is a multiple of this.", "STEPS")
    keep: Texts = Texts("Also keep this one. Repeatable.", "TAG")
    dtype: Parsed[object, DType] = Parsed(precision_named, "Round the slimmed weights to this.", "fp32|bf16|fp16")
    delete: Switch = Switch("Delete the earlier steps, weights and all.")
    apply: Switch = Switch("Do it. Without this, only the plan is shown.")
