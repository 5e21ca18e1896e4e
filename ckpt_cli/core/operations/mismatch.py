"""`load-mismatch`: what of a checkpoint loads into a model, and the output that does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from ckpt_cli.core.adapters.matching import adapter_match
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted, share_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.matching.codes import as_model_takes, require_same_codes
from ckpt_cli.core.matching.comparing import mapped_for, match_across, renaming_is_not_enough
from ckpt_cli.core.matching.report import MATCH_FIELDS, Match
from ckpt_cli.core.matching.ties import differing_ties, read_the_same
from ckpt_cli.core.matching.unused import trained_unused
from ckpt_cli.core.models.families import settings_record
from ckpt_cli.core.models.side_files import SideFiles
from ckpt_cli.core.options.exporting import ConvertOptions, MismatchOptions
from ckpt_cli.core.pipeline.steps import plan_export
from ckpt_cli.core.records import Alias, json_fields, named
from ckpt_cli.core.runs.opening import require_flags_used
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, amended
from ckpt_cli.core.table.gate import Remarks, sort_findings
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules
from ckpt_cli.core.transforms.adapt import Adapted, adapt
from ckpt_cli.core.writers.registry import destination_of

_OPTIMIZER_KEYS = ("optimizer_states", "lr_schedulers")


@json_fields(
    *MATCH_FIELDS,
    *("passed", "min_coverage", "output", "notes", "warnings"),
    loaded=lambda mismatch: len(mismatch.loaded),
    resized=lambda mismatch: named(mismatch.resized),
    filled=lambda mismatch: named(mismatch.filled),
    dropped=lambda mismatch: named(mismatch.dropped),
)
@dataclass(frozen=True)
class Mismatch:
    match: Match
    adapted: Adapted | None
    """None unless a flag asked for resizing, filling or an output."""
    min_coverage: float | None
    written: Location | None = None
    remarks: Remarks = field(default_factory=lambda: Remarks((), ()))
    is_refused: bool = False
    """The keys may fit, but what they would load, or an output that was asked for, would be wrong."""

    warnings = Alias[Sequence[Problem]]("remarks.warnings")
    output = Alias[Location | None]("written")

    def __getattr__(self, name: str) -> Any:
        """Delegates other attributes to `self.match`."""
        return getattr(self.match, name)

    @property
    def resized(self) -> Sequence[str]:
        return self.adapted.resized if self.adapted else ()

    @property
    def filled(self) -> Sequence[str]:
        return self.adapted.filled if self.adapted else ()

    @property
    def dropped(self) -> Sequence[str]:
        return self.adapted.dropped if self.adapted else ()

    @property
    def loads(self) -> bool:
        return self.match.loads or (self.adapted is not None and self.adapted.loads)

    @property
    def coverage(self) -> float:
        return self.adapted.coverage if self.adapted else self.match.coverage

    @property
    def has_matches(self) -> bool:
        return bool(self.match.loaded or (self.adapted and self.adapted.resized))

    @property
    def passed(self) -> bool:
        is_met = self.loads if self.min_coverage is None else self.has_matches and self.coverage >= self.min_coverage
        return is_met and not self.is_refused

    @property
    def notes(self) -> list[str]:
        models = (f"MODEL: {note}" for note in self.match.model.notes)
        return [*self.match.checkpoint.notes, *self.remarks.notes, *models]

    @property
    def verdict(self) -> str:
        coverage = f"{share_text(self.coverage)} of the model's parameters"
        if self.is_refused and any(each.kind == "trainer-names" for each in self.warnings):
            return "It does not load: the keys can be made to fit, but their rows are in another order."
        if self.min_coverage is not None and self.has_matches and (self.coverage < self.min_coverage or self.passed):
            outcome = "That meets" if self.passed else "That is below"
            return f"{coverage} load. {outcome} the bar of {self.min_coverage * 100:g}%."
        if self.adapted is not None and self.adapted.loads and not self.match.loads:
            steps = {"resized": self.adapted.resized, "filled in": self.adapted.filled, "dropped": self.adapted.dropped}
            done = ", ".join(f"{counted(len(names), 'tensor')} {step}" for step, names in steps.items() if names)
            return f"It loads with {done}: {coverage} come from the checkpoint."
        return self.match.verdict


def refuse_bad_flags(options: MismatchOptions) -> None:
    if options.min_coverage is not None and not 0 <= options.min_coverage <= 1:
        raise CkptError("usage", f"--min-coverage {options.min_coverage:g} is not a share", hint="For 95%, give 0.95.")
    if options.fill and options.output is None:
        raise CkptError("usage", "--fill needs --output, which is where the filled state dict goes")
    if options.output is None and (options.force or options.no_fsync):
        raise CkptError("usage", "--force and --no-fsync are for --output", hint="Add that flag, or leave these out.")
    if options.output is not None:
        destination_of(options.output)


def mismatch_of(
    checkpoint: Checkpoint, table: Checkpoint, options: MismatchOptions, as_saved: Callable[[Entry], Entry]
) -> Mismatch:
    """`table` is the model's. `as_saved` turns an entry of a live model into one that can be written."""
    require_flags_used([checkpoint, table], options.read)
    checkpoint, disordered = _with_models_names(checkpoint, table, options)
    checkpoint, table = as_model_takes(checkpoint, table)
    found = adapter_match(checkpoint, table, options.auto_rename) or match_across(
        checkpoint, table, options.auto_rename
    )
    if disordered:
        found = replace(found, suggested_renames=[])
    if found.is_adapter and (options.resize or options.fill):
        raise CkptError("usage", "--resize and --fill take values from a model, and a base has none for an adapter")
    adapted = adapt(found, options.resize, options.fill) if options.resize or options.output else None
    mismatch = Mismatch(found, adapted, options.min_coverage)
    findings, damage = [*found.checkpoint.warnings, *found.model.warnings], found.checkpoint.problems
    unwritten = [] if options.output is None else _why_not_written(mismatch, options.output)
    # Only a post-process can have put the rows in order.
    is_refused = bool(unwritten or (disordered and mismatch.has_matches and options.post_process is None))
    if is_refused or not (mismatch.passed or options.output):  # the answer is no, so there is nothing to refuse
        return replace(mismatch, remarks=sort_findings([*findings, *damage, *unwritten]), is_refused=is_refused)
    require_same_codes(found, [*found.loaded, *(adapted.resized if adapted else ())])
    with Stream(options.stream, found.checkpoint.is_remote) as stream:
        findings += differing_ties(found, partial(read_the_same, stream))
    # A part of a model can be compared, but not written as if it were whole.
    parts = [] if options.output else [*found.checkpoint.parts, *found.model.parts]
    remarks = options.gate.check([each for each in findings if each not in parts], [*parts, *damage])
    if adapted is None or options.output is None:
        return replace(mismatch, remarks=remarks)
    if found.is_adapter:
        written = _write_adapter(found.checkpoint, options.output, options)
    else:
        entries = {name: as_saved(entry) for name, entry in adapted.entries.items()}
        written = _write(found, table, replace(adapted, entries=entries), options.output, options)
    remarks = Remarks([*remarks.notes, *written.notes], [*remarks.warnings, *written.warnings])
    return replace(mismatch, written=options.output, remarks=remarks)


def _with_models_names(
    checkpoint: Checkpoint, model: Checkpoint, options: MismatchOptions
) -> tuple[Checkpoint, list[Problem]]:
    """After the key rules. With a problem if it has a trainer's own names, and those could not be mapped."""
    disordered, chosen = renaming_is_not_enough(checkpoint, model), with_rules(checkpoint, options.keys)
    try:
        mapped = mapped_for(chosen, model) if options.post_process is None and not options.keys.rename else None
    except CkptError as error:
        note = f"It keeps its trainer's names, since {error.path} {error.message}."
        return amended(chosen, notes=[note], warnings=disordered), disordered
    return (amended(chosen, warnings=disordered), disordered) if mapped is None else (mapped, [])


def _write(found: Match, model: Checkpoint, adapted: Adapted, out: Location, options: MismatchOptions) -> Remarks:
    """`model` is as it was opened, so with the tensors that were not compared."""
    checkpoint = found.checkpoint
    # An optimizer's state goes by position and shape, which no longer hold.
    state = {key: each for key, each in checkpoint.client_state.items() if key not in _OPTIMIZER_KEYS}
    message = f"has the model's own values, not the checkpoint's, for {counted(len(adapted.filled), 'tensor')}"
    filled = Problem("filled", f"{message}: {folded_text(adapted.filled)}", str(out), tensors=tuple(adapted.filled))
    table = Checkpoint(
        checkpoint.location,
        checkpoint.layout,
        adapted.entries,
        [*checkpoint.files, *model.files],
        client_state=state,
        module_versions=model.module_versions,
        save_folder=checkpoint.save_folder,
        metadata=settings_record(checkpoint),
        warnings=[filled] if adapted.filled else [],
    )
    side = SideFiles(model.model.folders, model)
    return plan_export(table, destination_of(out), _writing(options), None, side).publish(options.gate)[1]


def _write_adapter(adapter: Checkpoint, out: Location, options: MismatchOptions) -> Remarks:
    """Under the names that PEFT looks for. A folder also gets the adapter's config."""
    destination = destination_of(out, "peft" if destination_of(out).is_folder else None)
    table = replace(adapter, warnings=(), problems=(), notes=())
    return plan_export(table, destination, _writing(options), None).publish(options.gate)[1]


def _writing(options: MismatchOptions) -> ConvertOptions:
    """The key rules have been applied already."""
    return ConvertOptions.taken_from(options).changed(**asdict(KeyRules()))


def _why_not_written(mismatch: Mismatch, out: Location) -> list[Problem]:
    checkpoint, model, adapted = mismatch.match.checkpoint, mismatch.match.model, mismatch.adapted
    assert adapted is not None
    if mismatch.match.is_adapter:
        unfit = Problem("not-written", "was not written, as the adapter does not apply", str(out))
        return [] if mismatch.match.loads else [unfit]
    if not mismatch.has_matches:
        return [Problem("not-written", "was not written, as nothing loads", str(out))]
    if adapted.needs_values:
        message = f"has no values, which are needed for {folded_text(adapted.needs_values)}"
        hint = "Give a MODEL with weights, such as a freshly initialised one that you have saved."
        raise CkptError("no-values", message, model.location, hint)
    if adapted.filled and checkpoint.parts:
        return [Problem("not-written", "was not written, as the keys to fill may be in the other files", str(out))]
    if adapted.unused:
        hint = "If they are, make them match, with --rename, --resize or --post-process. If not, --exclude them."
        lost = trained_unused(adapted.unused, adapted.filled, model.location, checkpoint.location, hint)
        return [lost, Problem("not-written", "was not written, as it might hold untrained weights", str(out))]
    if mismatch.min_coverage is not None and not mismatch.passed:
        return [Problem("not-written", "was not written, as less loads than --min-coverage asks for", str(out))]
    return []
