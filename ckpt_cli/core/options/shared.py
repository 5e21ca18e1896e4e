"""Flags that several commands take, so that each means the same everywhere.

What is made from them is imported when it is first asked for, so that `--help` need not wait for the engine.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckpt_cli.core.options.flag import (
    GENERAL,
    KEYS,
    READING,
    WRITING,
    InPython,
    Options,
    Path,
    Paths,
    Switch,
    Text,
    Texts,
    WholeNumber,
)

if TYPE_CHECKING:
    from ckpt_cli.core.layouts.options import ReadOptions
    from ckpt_cli.core.publish.write import WriteOptions
    from ckpt_cli.core.stream.engine import Progress, StreamOptions
    from ckpt_cli.core.table.gate import Gate
    from ckpt_cli.core.table.keys import KeyRules


class ReadFlags(Options):
    tag: Text = Text("Read this tag, not the one that `latest` names.", "TAG", READING, aliases=["-t"])
    key: Text = Text("Where the weights are inside a nested file.", "A.B", READING)
    tp_rules: Path = Path("YAML or JSON rules for merging tensor-parallel slices.", "FILE", READING)
    without_masters: Switch = Switch("Stages 0-2: take the model file's own weights, and open no shard.", group=READING)

    @property
    def read(self) -> ReadOptions:
        from ckpt_cli.core.layouts.options import ReadOptions

        also = self.also if isinstance(self, NodeFlags) else ()
        return ReadOptions(self.tag, self.key, also, self.tp_rules, self.without_masters)


class NodeFlags(Options):
    also: Paths = Paths("Another node's folder with more ranks of the same tag. Repeatable.", "FOLDER", READING)


class KeyFlags(Options):
    include: Texts = Texts("Keep only keys that match. Repeatable.", "GLOB", KEYS)
    exclude: Texts = Texts("Leave out keys that match. Repeatable.", "GLOB", KEYS)
    strip_prefix: Texts = Texts("Remove this from the start of keys. Repeatable.", "PREFIX", KEYS)
    rename: Texts = Texts("Rewrite keys, in the order given. Repeatable.", "REGEX=REPLACEMENT", KEYS)

    @property
    def keys(self) -> KeyRules:
        from ckpt_cli.core.table.keys import KeyRules

        return KeyRules(self.include, self.exclude, self.strip_prefix, self.rename)


class GateFlags(Options):
    accept: Texts = Texts("Go on despite this kind of refusal, which prints its kind. Repeatable.", "KIND", GENERAL)

    @property
    def gate(self) -> Gate:
        from ckpt_cli.core.table.gate import Gate

        return Gate.of(self.accept)


class StreamFlags(Options):
    jobs: WholeNumber = WholeNumber(
        "Threads that compute. By default, one for each usable CPU.", "N", GENERAL, aliases=["-j"]
    )
    readers: WholeNumber = WholeNumber("Reads and writes in flight. By default 8, or 64 for URLs.", "N", GENERAL)
    progress: InPython[Progress] = InPython("Is told how many bytes have been done.")

    @property
    def stream(self) -> StreamOptions:
        from ckpt_cli.core.stream.engine import NoProgress, StreamOptions

        return StreamOptions(self.jobs, True, self.progress or NoProgress(), self.readers, spares_cache=True)


class WriteFlags(Options):
    force: Switch = Switch("Replace an existing output, once the new one is whole.", group=WRITING)
    no_fsync: Switch = Switch("Do not wait for the output to reach the disk.", group=WRITING)

    def writing(self, stream: StreamOptions) -> WriteOptions:
        from ckpt_cli.core.publish.write import WriteOptions

        return WriteOptions(self.force, not self.no_fsync, stream=stream)
