"""What planning a re-partition has to tell the user, and how it says no."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ckpt_cli.core import hints
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.kinds import ProblemKind


@dataclass
class ResizeRemarks:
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
        convert = hints.command("convert-zero", self.folder, "OUT")
        hint = f"{remedy} To go on with the weights alone and a fresh optimizer, run {convert} and load OUT."
        return UnsupportedError(kind, message, self.folder, hint.strip(), tensors=tensors)
