"""A copy of the chosen checkpoint for another world size or ZeRO stage."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.runs.choose import Choice
from ckpt_cli.core.runs.resize import Repartitioned, RepartitionOptions, repartition


def reshaped_copy(choice: Choice, to: Location, options: RepartitionOptions, write: WriteOptions) -> Repartitioned:
    """Its `path` is, as for any copy, the tag or else the framework's folder around it."""
    candidate, finding = choice.candidate, choice.finding
    assert candidate.source is not None
    assert finding.checkpoint is not None
    if finding.problems:
        hint = f"`ckpt convert-zero {finding.checkpoint.location} OUT` saves its weights, which load at any world size."
        if finding.without_masters:
            hint = "Its model file loads at any world size, with `load_module_only=True`."
        message = "is the best checkpoint left, but is damaged, so it cannot be partitioned again"
        raise CkptError("damaged-copy", message, candidate.path, hint, finding.problems)
    made = repartition(candidate.source, to, replace(options, also=candidate.also), write)
    return made if candidate.is_wrapped else replace(made, path=made.path / candidate.source.name)
