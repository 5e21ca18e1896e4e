"""The steps that give a transformers model the names and tensors of its release."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.hub import shown
from ckpt_cli.core.models.architecture import derived
from ckpt_cli.core.models.hub_names import to_hub
from ckpt_cli.core.models.hub_names.saving import dropped_on_loading, kept_in_fp32, never_saved, stale_buffers
from ckpt_cli.core.models.side_files import saved_beside
from ckpt_cli.core.models.ties import tied_copies
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import without
from ckpt_cli.core.transforms.cast import in_dtype


def name_as_released(draft: Draft) -> Draft:
    config, architecture, table = draft.config, draft.architecture, draft.table
    if not draft.wants_hub_names or config is None or architecture is None:
        return draft
    needless = never_saved(table, architecture)
    copies = set() if draft.options.tied == "copy" else tied_copies(table, architecture)
    needless |= copies
    if draft.release is not None:
        needless -= {architecture.spelled(name) for name in draft.release.entries}
    needless |= stale_buffers(table, architecture)
    own, pattern = without(table, needless), draft.side.release()
    is_open = pattern is None and architecture.has_variants and own.model.naming != "hub"
    if is_open and (beside := saved_beside(table)) and beside.model.under(config).naming == "hub":
        pattern = beside
    saved, notes = to_hub(own, config, pattern), []
    if needless - copies:  # a tied weight is still there, under its other name
        notes.append(f"Left out, as `save_pretrained` does: {folded_text(sorted(needless - copies), 3)}.")
    if saved is not own and not (draft.merge and pattern):
        source = f"in {shown(pattern.location)}" if pattern else f"transformers {derived()['transformers']} saves them"
        notes.append(f"The tensors are named and shaped as {source}; --names state-dict keeps the run's names.")
    if is_open and pattern is None:
        notes.append(
            "Releases of this model differ in their prefixes or shapes, and other loaders than transformers 5 "
            "may know only the release's. --base MODEL gives the output that one's."
        )
    return replace(draft, table=saved).saying(notes)


def carry_from_release(draft: Draft) -> Draft:
    """Takes the base's tensors that transformers drops on loading, since other loaders may use them."""
    own, architecture, base = draft.config, draft.architecture, draft.side.release()
    if not draft.wants_hub_names or draft.options.exclude_frozen_parameters:
        return draft
    config = base.model.config if base else None
    if own is None or architecture is None or base is None or config is None or config.class_name != own.class_name:
        return draft
    dropped = dropped_on_loading(base, base.model.architecture or architecture)
    held = {spelling for name in draft.table.entries for spelling in architecture.spellings(name)}
    if draft.has_mapped_names:
        if not held.isdisjoint(dropped):  # the run's own heads, whose experts may be fused otherwise
            return draft
        draft = replace(draft, rules=KeyRules(exclude=draft.options.keys.exclude), selected_from=draft.source_names)
    offered = [name for name in base.tensors if name in dropped and name not in held]
    draft = _with_exclusions_used(draft, offered)
    if not (names := list(filter(draft.rules.keeps, offered))):
        return draft
    if config.settings.get("quantization_config") != own.settings.get("quantization_config"):
        return draft.saying(
            [f"Did not take {folded_text(names, 3)} from {base.location}, which is quantized otherwise."]
        )
    entries = {name: replace(base.tensors[name], tied_to=None) for name in names}
    if (dtype := draft.dtype) is not None:
        entries = in_dtype(replace(base, entries=entries), dtype, kept_in_fp32(base, dtype, None, None)).tensors
    note = (
        f"Took {counted(len(names), 'untrained tensor')} from {shown(base.location)} "
        f"that transformers drops on loading, and that other loaders may use: {folded_text(names, 3)}."
    )
    table = draft.table
    files = [*table.files, *(file for file in base.files if file not in table.files)]
    return replace(draft, table=replace(table, files=files, entries={**table.entries, **entries})).saying([note])


def _with_exclusions_used(draft: Draft, offered: list[str]) -> Draft:
    """An `--exclude` that matched none of the checkpoint's keys has had its effect if it matches one of `offered`."""
    used = [glob for glob in draft.rules.exclude if not all(map(KeyRules(exclude=[glob]).keeps, offered))]
    withdrawn = KeyRules(exclude=used).unused(draft.selected_from)
    table = draft.table
    return replace(draft, table=replace(table, warnings=[each for each in table.warnings if each not in withdrawn]))
