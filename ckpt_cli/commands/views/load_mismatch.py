"""What `load-mismatch` shows."""

from __future__ import annotations

from collections import Counter

from ckpt_cli.commands.document import Code, Detail, Document, Facts, Heading, Headline, Paragraph, Tone
from ckpt_cli.commands.views.cells import described, shape
from ckpt_cli.core.formatting import counted, share_text
from ckpt_cli.core.matching.renames import Rename
from ckpt_cli.core.matching.report import RENAMES, Group, Match
from ckpt_cli.core.operations.mismatch import Mismatch
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.live.tables import IN_MEMORY


def mismatch_view(mismatch: Mismatch, detail: Detail) -> Document:
    match = mismatch.match
    yield Headline([mismatch.verdict], mismatch.passed)
    loaded = f"{len(match.loaded):,} of {counted(len(match.model.entries), 'key')}"
    loaded += f", {match.loaded_parameters:,} of {counted(match.parameters, 'parameter')}"
    facts = [("Checkpoint", _described(match.checkpoint)), ("Model", _described(match.model)), ("Fits", loaded)]
    if mismatch.written is not None and mismatch.adapted is not None:
        facts.append(("Wrote", f"{mismatch.written} ({_contents(mismatch)})"))
    yield Facts(facts)
    if match.applied_renames:
        yield Heading("Renames applied", Tone.GOOD)
        for rename in match.applied_renames:
            yield from _rename(rename)
    if match.suggested_renames:
        yield from _suggestions(match)
    # A rename says in one line what its keys would take a screen to say.
    brief = (*RENAMES, "base-prefix") if detail.folds else ()
    rest = match.if_renamed if match.if_renamed and detail.folds else match
    for group in rest.groups:
        if group.cause.kind not in brief:
            yield from _group(group, mismatch, detail)
    for group in match.groups:
        if group.cause.kind in brief and group.cause.is_harmless:
            yield Heading(f"Harmless. {group.cause.message}", Tone.GOOD)
            yield Paragraph(group.cause.hint or "")
    yield from _dtypes(rest, detail)


def _described(checkpoint: Checkpoint) -> str:
    if checkpoint.model.built is not None:
        return str(checkpoint.location)
    return f"{checkpoint.location} (post-processed)" if checkpoint.layout == IN_MEMORY else described(checkpoint)


def _contents(mismatch: Mismatch) -> str:
    adapted = mismatch.adapted
    assert adapted is not None
    steps = {"resized": adapted.resized, "from the model": adapted.filled, "dropped": adapted.dropped}
    parts = [f"{len(names):,} {step}" for step, names in steps.items() if names]
    return ", ".join([counted(len(adapted.entries), "key"), *parts])


def _suggestions(match: Match) -> Document:
    sure = [rename for rename in match.suggested_renames if rename.doubt is None]
    if sure:
        is_wrapper = all(rename.cause == "wrapper" for rename in sure)
        is_needed = match.coverage_if_renamed > match.coverage or not match.loads
        yield Heading(
            "A wrapper's name is in the keys" if is_wrapper else "Other names", Tone.BAD if is_needed else Tone.PLAIN
        )
        for rename in sure:
            yield from _rename(rename)
        old, new = next(iter(sure[-1].pairs.items()))
        yield Paragraph(f"For example, {old} becomes {new}.", Tone.QUIET)
        flags = "this flag" if len(sure) == 1 else "these flags in this order"
        coverage = share_text(match.coverage_if_renamed)
        yield Paragraph(f"With {flags}, or --auto-rename, {coverage} of the parameters load.", Tone.GOOD)
        if match.if_renamed is not None:
            yield Paragraph("What would still differ follows.")
    if doubtful := match.suggested_renames[len(sure) :]:
        yield Heading("Perhaps other names; --auto-rename does not apply these", Tone.WARNING)
        for rename in doubtful:
            yield from _rename(rename)


def _rename(rename: Rename) -> Document:
    doubt = f", but {rename.doubt}" if rename.doubt else ""
    yield Paragraph(f"{counted(len(rename.pairs), 'key matches', 'keys match')} once {rename.description}{doubt}.")
    yield Code([rename.flag])


def _group(group: Group, mismatch: Mismatch, detail: Detail) -> Document:
    cause = group.cause
    cells = {key.name: ("-", shape(key.shape)) for key in group.missing}
    cells |= {key.name: (shape(key.shape), "-") for key in group.unexpected}
    cells |= {key.name: (shape(key.checkpoint_shape), shape(key.model_shape)) for key in group.shape_mismatch}
    is_resized = mismatch.adapted is not None and cells.keys() <= set(mismatch.adapted.resized)
    label = "Harmless. " if cause.is_harmless else "Resized. " if is_resized else ""
    yield Heading(f"{label}{cause.message} ({counted(len(cells), 'key')})", Tone.GOOD if label else Tone.BAD)
    yield from detail.folded_table(["Key", ">Checkpoint", ">Model"], [[name, *each] for name, each in cells.items()])
    if cause.hint and not is_resized and not mismatch.passed:
        yield Paragraph(cause.hint, Tone.WARNING)


def _dtypes(match: Match, detail: Detail) -> Document:
    if not match.dtype_mismatch:
        return
    yield Heading("Other dtypes, which loading casts")
    if detail.folds:
        pairs = Counter((key.checkpoint_dtype, key.model_dtype) for key in match.dtype_mismatch)
        for (saved, wanted), count in pairs.items():
            yield Paragraph(f"{counted(count, 'key')}: {saved} in the checkpoint, {wanted} in the model.")
    else:
        rows = [[key.name, key.checkpoint_dtype, key.model_dtype] for key in match.dtype_mismatch]
        yield from detail.table(["Key", "Checkpoint", "Model"], rows)
