"""What a caller may ask of a re-partition, and how it is told no."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.kinds import ProblemKind


@dataclass(frozen=True)
class RepartitionOptions:
    """The settings of the run that will resume. None means as the source, or its saved config, has it."""

    world_size: int | None = None
    """The data-parallel size."""
    stage: int | None = None
    sub_group_size: int | None = None
    round_robin: bool | None = None
    also: Sequence[Location] = ()
    """Further folders that hold files of the same tag, from nodes that saved to their own disks."""


@dataclass
class Remarks:
    """What planning has to tell the user."""

    folder: Location
    """The tag that is being read."""
    notes: list[str] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def warn(self, kind: ProblemKind, message: str, hint: str, tensors: Sequence[str] = ()) -> None:
        self.warnings.append(Problem(kind, message, str(self.folder), hint, tuple(tensors)))

    def refusal(
        self, kind: ProblemKind, message: str, remedy: str = "", tensors: Sequence[str] = ()
    ) -> UnsupportedError:
        weights_only = (
            "To go on with the weights alone and a fresh optimizer, "
            f"run `ckpt convert-zero {shlex.quote(str(self.folder))} OUT` and load OUT into the model."
        )
        return UnsupportedError(kind, message, self.folder, f"{remedy} {weights_only}".strip(), tensors=tensors)
