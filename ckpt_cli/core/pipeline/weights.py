"""The steps that decide which weights an output holds."""

from __future__ import annotations

from dataclasses import replace
from fnmatch import fnmatchcase
from glob import escape

from ckpt_cli.core.adapters.config import ADAPTER_CONFIG
from ckpt_cli.core.adapters.finding import (
    base_vocabulary,
    chosen_adapter,
    overriding_notes,
    unlike_named_base,
    with_moved_as_trained,
)
from ckpt_cli.core.adapters.layers import adapter_of
from ckpt_cli.core.adapters.merging import MergeRequest, merge
from ckpt_cli.core.adapters.saving import adapter_only
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.kinds import INCOMPLETE, PARTS, PICKS, UNSOUND
from ckpt_cli.core.models.hub_names.saving import dropped_on_loading
from ckpt_cli.core.models.model_files import ModelFiles
from ckpt_cli.core.models.side_files import missing_code, side_files_of
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.pipeline.settings import mending_for
from ckpt_cli.core.runs.missing import frozen_not_saved, missing_weights, with_frozen_noted
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules, without, without_frozen, without_ties
from ckpt_cli.core.transforms.base import fill_from_base

_OF_A_BASE = PICKS | PARTS | UNSOUND


def find_base(draft: Draft) -> Draft:
    """A merge finds its own base, and a caller may have chosen one."""
    if draft.options.merge_lora or draft.side.base is not None:
        return draft
    return replace(draft, side=side_files_of(draft.table, draft.options.base).with_wishes_of(draft.side))


def merge_adapter(draft: Draft) -> Draft:
    options = draft.options
    if not options.merge_lora:
        return draft
    if draft.destination.writer.is_adapter or options.exclude_frozen_parameters:
        flag = "--exclude-frozen-parameters" if options.exclude_frozen_parameters else f"--format {options.format}"
        raise CkptError("usage", f"--merge-lora writes a whole model, and {flag} does not", hint="Leave out one.")
    is_packed = options.quantize and draft.destination.writer.embeds_config  # then the sums are rounded only once
    request = MergeRequest(
        options.base,
        options.adapter,
        options.adapter_config,
        FLOAT32 if is_packed else options.dtype,
        options.new_keys,
        options.allow_missing,
        draft.destination.has_config,
        draft.side,
        draft.fp8,
    )
    merged = merge(with_rules(draft.table, draft.rules), request)
    dtype = draft.dtype or merged.dtype
    return replace(draft, table=merged.table, side=merged.side, dtype=dtype, merge=merged.summary, rules=KeyRules())


def check_base(draft: Draft) -> Draft:
    """Doubts about a base are doubts about the output. So is a `--new-keys` that names nothing."""
    names, base = [*draft.source_names, *draft.table.entries], draft.side.base
    idle = (glob for glob in draft.options.new_keys if not any(fnmatchcase(name, glob) for name in names))
    found = [Problem("unused-rule", f"--new-keys {glob} matches no key") for glob in idle]
    if base is not None and _takes_from_base(draft):
        found += (each for each in base.warnings if each.kind in _OF_A_BASE)
    return draft.saying(warnings=found)


def _takes_from_base(draft: Draft) -> bool:
    return bool(draft.options.base or draft.merge) and not draft.destination.writer.is_adapter


def extract_adapter(draft: Draft) -> Draft:
    if not draft.destination.writer.is_adapter:
        return draft
    options = draft.options
    adapter, config = chosen_adapter(draft.table, options.adapter, options.adapter_config)
    files, table = ModelFiles(), draft.table
    if draft.destination.is_folder:
        side = replace(draft.side, globs=options.side_file)
        files, table = side.chosen(table, draft.destination.location, for_adapter=True)
    files.by_name[ADAPTER_CONFIG] = config.location
    draft = replace(draft, table=table, files=files)
    draft = draft.saying(overriding_notes(table, adapter, config), missing_code(files.missing_code))
    vocabulary = base_vocabulary(options.base, config)
    if config.method == "LORA":
        layers = adapter_of(draft.table, adapter, config)
        draft = replace(draft, table=with_moved_as_trained(draft.table, layers, draft.side.base))
    return replace(draft, table=adapter_only(draft.table, adapter=adapter, config=config, base_vocabulary=vocabulary))


def fill(draft: Draft) -> Draft:
    """Takes what was never saved from the base. Without a base, it says what is lacking."""
    options, base = draft.options, draft.side.base
    if draft.destination.writer.is_adapter:
        return draft
    if base is not None and options.base and not draft.merge:
        draft = draft.saying(warnings=unlike_named_base(draft.table, base))
        return _filled(draft, base)
    if options.exclude_frozen_parameters:
        return draft
    if draft.destination.has_config:  # a loader would make up what a model lacks
        return draft.saying(warnings=frozen_not_saved(draft.table))
    return replace(draft, table=with_frozen_noted(draft.table))


def _filled(draft: Draft, base: Checkpoint) -> Draft:
    table, rules, new_keys = draft.table, draft.rules, draft.options.new_keys
    if _is_another_whole_model(draft):
        return draft
    if (
        draft.has_mapped_names and base.model.architecture is not None
    ):  # a prediction head is taken whole, or not at all
        base = without(base, dropped_on_loading(base, base.model.architecture))
    renamed = {rules.new_name(name) for name in table.entries if rules.keeps(name)} if rules.rename else set()
    # A save without its frozen weights places them by its own list of modules, which has the old names.
    if table.run.excludes_frozen or len(renamed & base.entries.keys()) <= len(table.entries.keys() & base.entries):
        return replace(draft, table=fill_from_base(table, base, rules, new_keys))
    left_out = {rules.new_name(name) for name in table.entries} - renamed
    rules_left = KeyRules(exclude=[escape(name) for name in left_out])
    filled = fill_from_base(with_rules(table, rules), base, rules_left, new_keys)
    return replace(draft, table=without(filled, left_out), rules=KeyRules())


def _is_another_whole_model(draft: Draft) -> bool:
    """One with another head or more tokens than the config has, and so with nothing to take from the base."""
    config = draft.side.config() if draft.destination.has_config and not draft.table.absent else None
    if config is None:
        return False
    mended = mending_for(replace(draft, table=with_rules(draft.table, draft.rules)), config)
    is_changed = bool(mended.changes or draft.side.assignments or draft.side.config_file)
    return bool(mended.rivals) or (is_changed and mended.is_complete)


def select_keys(draft: Draft) -> Draft:
    table = with_rules(draft.table, draft.rules)
    if draft.options.tied == "drop":
        table = without_ties(table)
    if draft.options.exclude_frozen_parameters:
        table = without_frozen(table)
    return replace(draft, table=table, selected_from=list(draft.table.entries))


def require_whole(draft: Draft) -> Draft:
    """Stops at a table that is not all of its model, before later steps find a hundred faults that follow from it."""
    table, options = draft.table, draft.options

    def with_way_out(problem: Problem) -> Problem:
        if problem.kind not in INCOMPLETE or problem.kind == "hollow":
            return problem
        hint = "The base does not supply them." if options.base and problem.kind == "missing-weights" else problem.hint
        return replace(problem, hint=f"{hint or ''} --allow-missing writes what there is.".strip())

    found = [with_way_out(each) for each in (*table.warnings, *missing_weights(table))]
    if options.exclude_frozen_parameters or draft.destination.writer.is_adapter:
        found = [each for each in found if each.kind != "frozen-not-saved"]
    gate = options.gate
    if not all(gate.marked(each).is_accepted for each in found if each.kind in INCOMPLETE):
        gate.check(found)
    return replace(draft, table=replace(table, warnings=found))
