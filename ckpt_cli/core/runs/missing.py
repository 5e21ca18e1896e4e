"""Keys whose values a checkpoint does not give: why, and where the values may be found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.errors import Problem, if_readable
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.numbering import step_in_name
from ckpt_cli.core.runs.pick import locate
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, amended
from ckpt_cli.core.table.gate import as_note
from ckpt_cli.core.trainers.registry import named


def missing_weights(checkpoint: Checkpoint) -> Iterator[Problem]:
    """One problem for each reason. Only what no optimizer changed is said to be in the base."""
    by_reason: defaultdict[Absent, list[str]] = defaultdict(list)
    for name, absent in checkpoint.absent.items():
        by_reason[replace(absent, tied_to=None)].append(name)
    for absent, names in by_reason.items():
        if absent.is_hollow:
            total = len(names) + len(checkpoint.tensors)
            message = (
                f"is a hollow save: {len(names):,} of its {total:,} tensors have shape [0]. "
                "Under ZeRO-3 each rank holds only a slice of a weight, and these were saved without being gathered"
            )
            yield Problem("hollow", message, str(checkpoint.location), rebuild_hint(checkpoint), tuple(names))
        else:
            message = f"no values for {folded_text(names)} ({absent.reason})"
            hint = fill_hint(checkpoint) if absent.is_untrained else None
            yield Problem("missing-weights", message, str(checkpoint.location), hint, tuple(names))


def diagnose_hollow(checkpoint: Checkpoint) -> Problem | None:
    return next((each for each in missing_weights(checkpoint) if each.kind == "hollow"), None)


def frozen_not_saved(checkpoint: Checkpoint) -> list[Problem]:
    if not checkpoint.run.excludes_frozen:
        return []
    message = "was saved with exclude_frozen_parameters, so any frozen weights are not in it"
    adapter = " --format peft writes just the adapter." if any(map(is_adapter_key, checkpoint.entries)) else ""
    return [Problem("frozen-not-saved", message, str(checkpoint.location), fill_hint(checkpoint) + adapter)]


def with_frozen_noted(checkpoint: Checkpoint) -> Checkpoint:
    """For a job that gives or shows all that was saved, and promises no whole model."""
    found = [*frozen_not_saved(checkpoint), *(each for each in checkpoint.warnings if each.kind == "frozen-not-saved")]
    notes = [as_note(each) for each in dict.fromkeys(found)]
    return amended(
        replace(checkpoint, warnings=[each for each in checkpoint.warnings if each not in found]), notes=notes
    )


def fill_hint(checkpoint: Checkpoint) -> str:
    convert = hints.command("convert-zero", *checkpoint.arguments, "OUT", "--base", "MODEL")
    return f"{convert} takes them from the model that training began with."


def rebuild_hint(checkpoint: Checkpoint) -> str:
    folder = checkpoint.location.parent
    beside = _tag_in(folder)
    tag = beside or _tag_in(folder.parent, is_above=True)
    if tag is None:
        return (
            "The weights are in the run's tag folder (`global_stepN`), if one was saved: convert that. "
            "For later runs, set stage3_gather_16bit_weights_on_model_save."
        )
    is_adapter = checkpoint.location.name.startswith("adapter") and any(map(is_adapter_key, checkpoint.absent))
    trainer = named(checkpoint.framework)
    out = folder / f"rebuilt{trainer.export_suffix if trainer else ''}"
    flags = ["--format", "peft"] if is_adapter else []
    advice = "Rebuild it from the tag nearby" if beside else "If the tag above is of the same run, rebuild it from that"
    return f"{advice}: {hints.command('convert-zero', tag, out, *flags)}"


def _tag_in(folder: Location, is_above: bool = False) -> Location | None:
    """The folder above may hold other runs. Its own saves lie right in it, and are its `latest` or name a step."""
    with if_readable():
        located = locate(folder)
        found = located.pick or next(reversed(located.rivals), None)
        if found and found.source and found.tag:
            is_own = found.path.parent == folder and (found.is_latest or step_in_name(found.path.name) is not None)
            return found.source.location if is_own or not is_above else None
    return None
