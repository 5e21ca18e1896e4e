"""The flags of the commands that only read: `inspect` and `diff-state`."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.options.flag import READING, Number, Paths, Switch, Text
from ckpt_cli.core.options.shared import GateFlags, KeyFlags, NodeFlags, ReadFlags, StreamFlags


class InspectOptions(ReadFlags, NodeFlags, KeyFlags, StreamFlags):
    stats: Switch = Switch("Read the weights: min, max, mean, std, zeros, NaN and Inf.")
    verify: Switch = Switch("Read everything: check CRCs, and masters against their copies.")
    history: Switch = Switch("Read every checkpoint of the run: how each layer's weights moved.")


class DiffOptions(ReadFlags, KeyFlags, GateFlags, StreamFlags):
    atol: Number = Number("Allow |a - b| up to atol + rtol * |b|. By default 0.", "X")
    rtol: Number = Number("See --atol. By default 0.", "X")
    ignore_dtype: Switch = Switch("Equal values are equal in any dtype.")
    allow_rounding: Switch = Switch("Pass if one side is the other, rounded to bf16 or fp16.")
    keys_only: Switch = Switch("Read no tensor's values. Changed settings are shown, but do not fail.")
    optimizer: Switch = Switch("Also compare Adam's moments, by name.")
    metadata: Switch = Switch("Also compare ds_config, hyperparameters and counters.")
    auto_rename: Switch = Switch("Do not count unambiguous renames as differences.")
    tag_a: Text = Text("Read this tag of A. --tag is for both sides.", "TAG", READING)
    tag_b: Text = Text("Read this tag of B.", "TAG", READING)
    key_a: Text = Text("Where the weights are inside A. --key is for both sides.", "A.B", READING)
    key_b: Text = Text("Where the weights are inside B.", "A.B", READING)
    also_a: Paths = Paths("Another node's folder with more ranks of A.", "FOLDER", READING)
    also_b: Paths = Paths("The same for B.", "FOLDER", READING)

    @property
    def read_a(self) -> ReadOptions:
        return replace(self.read, tag=self.tag_a or self.tag, key=self.key_a or self.key, also=self.also_a)

    @property
    def read_b(self) -> ReadOptions:
        return replace(self.read, tag=self.tag_b or self.tag, key=self.key_b or self.key, also=self.also_b)
