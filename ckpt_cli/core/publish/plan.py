"""The order in which written files take the place of an earlier output, on a disk and at a URL alike.

At every instant a loader finds the whole old output or the whole new one. A plan is plain data, and is made from
what lies at the target. An executor, local or remote, knows how to take each of its steps.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from ckpt_cli.core.publish.bundle import Bundle, Workers, is_entry_point
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.stream.output import NonFinite, OutputFile

WHOLE = "."
"""The name of the output's folder itself."""


@dataclass(frozen=True, kw_only=True)
class CommitPlan:
    """Names are relative to the output. The fields are in the order of their steps."""

    kept: Sequence[str] = ()
    """What the user keeps inside a folder that is replaced whole. The new folder gets it too."""
    added: Sequence[str] = ()
    """Files that no loader opens before the switch. If the switch does not come, they are removed again."""
    bridges: Mapping[str, str] = field(default_factory=dict)
    """Shards whose names the old output uses, each with the name that it has until the old shard is free."""
    bridge_index: bytes | None = None
    """Lists the shards under those names, and stands in for the index at the switch."""
    set_aside: Sequence[str] = ()
    """Where no single step can switch, all of these leave first. They come back if the switch fails."""
    switched: Sequence[str]
    """What makes the output the new one, such as the index. Each goes in by one step, in this order."""
    replaces_folders: bool = False
    """Whether one of those may take the place of a folder that holds something."""
    rivals: Sequence[str] = ()
    """Old entry points under other names, which a loader might prefer to the new one."""
    replaced: Sequence[str] = ()
    """Side files that the old output had too."""
    stale: Sequence[str] = ()
    """The rest of the old output."""


class Executor(Protocol):
    """Every worker calls `staged`, then `write` and `publish` inside it. The leader alone takes a plan's steps."""

    def check(self) -> int | None:
        """Raises if the output may not be written. Returns the free bytes, where the target tells."""

    def staged(self, workers: Workers) -> AbstractContextManager[None]:
        """Makes a place for files that is out of a loader's sight, and clears it at the end."""

    def write(self, stream: Stream, files: Iterable[OutputFile]) -> dict[str, NonFinite]: ...

    def publish(self, workers: Workers) -> None:
        """Looks at the target once more, and has `commit` take the steps."""

    def add(self, plan: CommitPlan) -> None:
        """Brings in `kept`, `added` and the bridged shards."""

    def switch(self, plan: CommitPlan) -> None: ...

    def leave_bridge(self, plan: CommitPlan) -> None:
        """Gives the bridged shards their own names as well, and has the index that lists those ready."""

    def replace(self, names: Sequence[str]) -> None: ...

    def remove(self, names: Sequence[str]) -> None: ...


def commit(plan: CommitPlan, executor: Executor) -> None:
    executor.add(plan)
    executor.switch(plan)
    executor.remove(plan.rivals)
    executor.replace(plan.replaced)
    if plan.bridges:  # no index names the old shards any more
        executor.leave_bridge(plan)
        executor.replace(plan.switched)
    executor.remove([*plan.bridges.values(), *plan.stale])


def plan_bundle(
    bundle: Bundle, old: Collection[str], old_side_files: Collection[str], is_debris: bool = False
) -> CommitPlan:
    """`old` are the weight files and indexes at the target. Debris is what a failed run left, and is no model."""
    side_files = [file.name for file in bundle.side_files]
    added = [name for name in side_files if name not in old_side_files]
    bridges, bridge_index = {}, None
    if bundle.index_name and not is_debris and not set(old).isdisjoint(bundle.shards):
        mark = f".bridge{run_number()}."
        bridges = {name: mark.join(name.rsplit(".", 1)) for name in bundle.shards}
        bridge_index = bundle.index_text(bridges)
    else:
        added = [*bundle.shards, *added]
    left_over = sorted(set(old) - {bundle.entry_point, *bundle.shards, *side_files})
    return CommitPlan(
        added=added,
        bridges=bridges,
        bridge_index=bridge_index,
        switched=[bundle.entry_point],
        rivals=[name for name in left_over if is_entry_point(name)],
        replaced=[name for name in side_files if name in old_side_files],
        stale=[name for name in left_over if not is_entry_point(name)],
    )


def run_number() -> int:
    """Sets one run's temporary names apart from another's. It leaves the random state of a training script alone."""
    return int.from_bytes(os.urandom(4), "big")
