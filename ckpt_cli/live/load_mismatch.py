"""`load-mismatch` from start to end. It is here because a model, or a post-process, may need torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted, share_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.kinds import PARTS
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.matching.codes import require_same_codes
from ckpt_cli.core.matching.report import MATCH_FIELDS, Match
from ckpt_cli.core.matching.ties import differing_ties, read_the_same
from ckpt_cli.core.matching.unused import trained_unused
from ckpt_cli.core.models.families.comparing import renaming_is_not_enough
from ckpt_cli.core.models.hub_names.aligning import match_across
from ckpt_cli.core.models.side_files import SideFiles
from ckpt_cli.core.operations.adapter_match import adapter_match, write_adapter
from ckpt_cli.core.operations.model_export import ModelOptions, export_model
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.records import Alias, json_fields, named
from ckpt_cli.core.runs.opening import PathLike, open_checkpoint, require_sliced
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.table.checkpoint import Checkpoint, Value, amended
from ckpt_cli.core.table.gate import Gate, Remarks, sort_findings
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules
from ckpt_cli.core.transforms.adapt import Adapted, adapt
from ckpt_cli.core.writers.formats import OutputKind
from ckpt_cli.live.load_into import post_processed
from ckpt_cli.live.models import function_named, open_model, users_code
from ckpt_cli.live.objects import to_nodes
from ckpt_cli.live.tables import Live

_OPTIMIZER_KEYS = ("optimizer_states", "lr_schedulers")


@dataclass(frozen=True)
class MismatchOptions:
    read: ReadOptions = field(default_factory=ReadOptions)
    read_model: ReadOptions = field(default_factory=ReadOptions)
    keys: KeyRules = field(default_factory=KeyRules)
    write: WriteOptions = field(default_factory=WriteOptions)
    auto_rename: bool = False
    min_coverage: float | None = None
    resize: bool = False
    fill: bool = False
    post_process: str | None = None
    out: Location | None = None
    gate: Gate = field(default_factory=Gate)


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

    passed = Alias[bool]("passes")
    warnings = Alias[Sequence[Problem]]("remarks.warnings")
    output = Alias[Location | None]("written")
    resized = Alias[Sequence[str] | None]("adapted.resized")
    filled = Alias[Sequence[str] | None]("adapted.filled")
    dropped = Alias[Sequence[str] | None]("adapted.dropped")

    def __getattr__(self, name: str) -> Any:
        """In all that adapting leaves alone, it is its match."""
        return getattr(self.match, name)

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
    def passes(self) -> bool:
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
        if self.min_coverage is not None and self.has_matches and (self.coverage < self.min_coverage or self.passes):
            outcome = "That meets" if self.passes else "That is below"
            return f"{coverage} load. {outcome} the bar of {self.min_coverage * 100:g}%."
        if self.adapted is not None and self.adapted.loads and not self.match.loads:
            steps = {"resized": self.adapted.resized, "filled in": self.adapted.filled, "dropped": self.adapted.dropped}
            done = ", ".join(f"{counted(len(names), 'tensor')} {step}" for step, names in steps.items() if names)
            return f"It loads with {done}: {coverage} come from the checkpoint."
        return self.match.verdict


def load_mismatch_of(path: PathLike, model: str, options: MismatchOptions) -> Mismatch:
    if options.min_coverage is not None and not 0 <= options.min_coverage <= 1:
        raise CkptError("usage", f"--min-coverage {options.min_coverage:g} is not a share", hint="For 95%, give 0.95.")
    if options.fill and options.out is None:
        raise CkptError("usage", "--fill needs --output, which is where the filled state dict goes")
    if options.out is not None:
        OutputKind.of(options.out)
    checkpoint = open_checkpoint(path, options.read)
    if options.post_process is not None:
        transform = function_named(options.post_process)
        with users_code(options.post_process):
            checkpoint = post_processed(checkpoint, transform)
    table = open_model(model, options.read_model)
    require_sliced([checkpoint, table], options.read)
    disordered = renaming_is_not_enough(checkpoint, table)
    checkpoint = with_rules(amended(checkpoint, warnings=disordered), options.keys)
    found = adapter_match(checkpoint, table, options.auto_rename) or match_across(
        checkpoint, table, options.auto_rename
    )
    if found.is_adapter and (options.resize or options.fill):
        raise CkptError("usage", "--resize and --fill take values from a model, and a base has none for an adapter")
    adapted = adapt(found, options.resize, options.fill) if options.resize or options.out else None
    mismatch = Mismatch(found, adapted, options.min_coverage)
    findings, damage = [*found.checkpoint.warnings, *found.model.warnings], found.checkpoint.problems
    unwritten = [] if options.out is None else _why_not_written(mismatch, options.out)
    # Only a post-process can have put the rows in order.
    is_refused = bool(unwritten or (disordered and mismatch.has_matches and options.post_process is None))
    if is_refused or not (mismatch.passes or options.out):  # the answer is no, so there is nothing to refuse
        return replace(mismatch, remarks=sort_findings([*findings, *damage, *unwritten]), is_refused=is_refused)
    require_same_codes(found, [*found.loaded, *(adapted.resized if adapted else ())])
    with Stream(options.write.stream, found.checkpoint.is_remote) as stream:
        findings += differing_ties(found, partial(read_the_same, stream))
    # A part of a model can be compared, but not written as if it were whole.
    parts = [] if options.out else [each for each in findings if each.kind in PARTS]
    remarks = options.gate.check([each for each in findings if each not in parts], [*parts, *damage])
    if adapted is None or options.out is None:
        return replace(mismatch, remarks=remarks)
    if found.is_adapter:
        written = write_adapter(found, options.out, options.write, options.gate)
    else:
        written = _write(found, table, adapted, options.out, options)
    remarks = Remarks([*remarks.notes, *written.notes], [*remarks.warnings, *written.warnings])
    return replace(mismatch, written=options.out, remarks=remarks)


def _write(found: Match, model: Checkpoint, adapted: Adapted, out: Location, options: MismatchOptions) -> Remarks:
    """`model` is as it was opened, so with the tensors that were not compared."""
    checkpoint = found.checkpoint
    entries = {
        name: Value(to_nodes(entry.node.value)) if isinstance(entry, Value) and isinstance(entry.node, Live) else entry
        for name, entry in adapted.entries.items()
    }
    # An optimizer's state goes by position and shape, which no longer hold.
    state = {key: each for key, each in checkpoint.client_state.items() if key not in _OPTIMIZER_KEYS}
    message = f"has the model's own values, not the checkpoint's, for {counted(len(adapted.filled), 'tensor')}"
    filled = Problem("filled", f"{message}: {folded_text(adapted.filled)}", str(out), tensors=tuple(adapted.filled))
    table = Checkpoint(
        checkpoint.location,
        checkpoint.layout,
        entries,
        [*checkpoint.files, *model.files],
        client_state=state,
        module_versions=model.module_versions,
        save_folder=checkpoint.save_folder,
        warnings=[filled] if adapted.filled else [],
    )
    side, settings = SideFiles(model.model.folders, model), ModelOptions(None, write=options.write)
    return export_model(table, out, OutputKind.of(out), side, settings).publish(options.gate)[1]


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
    parts = [each for each in checkpoint.warnings if each.kind in PARTS]
    if adapted.filled and parts:
        return [Problem("not-written", "was not written, as the keys to fill may be in the other files", str(out))]
    if adapted.unused:
        hint = "If they are, make them match, with --rename, --resize or --post-process. If not, --exclude them."
        lost = trained_unused(adapted.unused, adapted.filled, model.location, checkpoint.location, hint)
        return [lost, Problem("not-written", "was not written, as it might hold untrained weights", str(out))]
    if mismatch.min_coverage is not None and not mismatch.passes:
        return [Problem("not-written", "was not written, as less loads than --min-coverage asks for", str(out))]
    return []
