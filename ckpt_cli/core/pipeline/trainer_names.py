"""The step from the tensors and settings of a trainer's own model to those of transformers."""

from __future__ import annotations

import json
from dataclasses import replace

from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError
from ckpt_cli.core.io.made import Made
from ckpt_cli.core.models.config import CONFIG, ModelConfig
from ckpt_cli.core.models.families import dialect_of, settings_record, settings_text, unlike_run
from ckpt_cli.core.models.families.decoders import Settings
from ckpt_cli.core.models.families.family import Dialect
from ckpt_cli.core.models.folders import side_files_in
from ckpt_cli.core.models.side_files import SideFiles
from ckpt_cli.core.models.tokens import Tokens
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules


def map_trainer_names(draft: Draft) -> Draft:
    options = draft.options
    dialect = None if options.merge_lora else dialect_of(draft.table)
    if dialect is None:
        return draft
    table = dialect.with_settings(draft.table)
    if not (options.base or draft.destination.has_config or options.names == "hub"):
        return _unmapped(draft, table)
    chosen, config = with_rules(table, draft.rules), draft.side.config()
    if config is not None and config.model_type:
        return _mapped(draft, dialect, chosen)
    if (base := draft.side.base) is not None and dialect_of(base) is dialect:  # it only fills what was not saved
        return _unmapped(draft, table)
    is_needed = (
        options.is_for_shipping or options.base or options.names == "hub" or draft.destination.writer.embeds_config
    )
    try:
        mapped = _mapped_by_settings(draft, dialect, chosen)
        if not is_needed:
            options.gate.check([each for each in mapped.table.warnings if each not in chosen.warnings])
    except CkptError as error:
        if is_needed:
            raise
        note = f"The tensors keep {dialect.title}'s own names, since {error.path} {error.message}."
        way_out = f"--base FOLDER gives a {CONFIG}." if error.kind == "no-base" else "`ckpt export` says more."
        return _unmapped(draft, table).saying([f"{note} {way_out}"])
    return mapped


def _unmapped(draft: Draft, table: Checkpoint) -> Draft:
    return replace(draft, metadata={**draft.metadata, **settings_record(table)})


def _mapped_by_settings(draft: Draft, dialect: Dialect, table: Checkpoint) -> Draft:
    try:
        mapped = _mapped(_with_runs_config(draft, dialect, table), dialect, table)
    except CkptError as error:
        if error.kind != "base-differs" or draft.side.assignments:
            raise
        message = f"fits none of the mapped families. Of the nearest, {error.message.partition(': ')[2]}"
        hint = f"One file, written without --base, keeps {dialect.title}'s names."
        raise UnsupportedError("model-family", message, table.location, hint) from None
    # Nothing else ties this tokenizer to the run.
    last, rows = Tokens(side_files_in(draft.side.folders)).last_added, _config_of(mapped.side).vocabulary or 0
    if last < rows:
        return mapped
    message = f"has {rows:,} rows for tokens, and the tokenizer has the id {last:,}"
    return mapped.saying(
        warnings=[Problem("base-differs", message, table.path, "Give --base the run's own tokenizer.")]
    )


def _with_runs_config(draft: Draft, dialect: Dialect, table: Checkpoint) -> Draft:
    settings = dialect.describe(table)
    if settings is None:
        message = f"has {dialect.title}'s names, and neither a {CONFIG} nor settings that describe the whole model"
        hint = "Give the folder of the model that was trained as --base. One file keeps the names as they are."
        raise CkptError("no-base", message, table.location, hint)
    # A class's default ids are those of one release's tokenizer.
    tokens = Tokens(side_files_in(draft.side.folders))
    settings = {**settings, **{f"{role}_id": tokens.id_of(role) for role in ("bos_token", "eos_token", "pad_token")}}
    made = Made(f"the settings of {table.location}", json.dumps(settings, indent=2).encode())
    return replace(draft, side=replace(draft.side, made_config=made))


def _mapped(draft: Draft, dialect: Dialect, table: Checkpoint) -> Draft:
    # What the user sets comes after what the run says, as a longer context for serving may.
    given = _config_of(replace(draft.side, assignments={}))
    verdict, side = dialect.verdict_on(table, given), draft.side
    table = amended(table, notes=verdict.notes, warnings=verdict.problems)
    if side.config_file is not None:
        table = amended(table, warnings=unlike_run(dialect.verdict_on(table, _config_of(side)).changes, given))
    elif verdict.changes:
        side = replace(side, settings={**side.settings, **verdict.changes})
        table = amended(table, notes=[] if side.made_config else [_changed(verdict.changes, given)])
    table = dialect.to_transformers(table, _config_of(side))
    return replace(draft, table=table, side=side, rules=KeyRules(), has_mapped_names=True)


def _changed(changes: Settings, config: ModelConfig) -> str:
    return f"The config has the run's own settings: {settings_text(changes, config)}."


def _config_of(side: SideFiles) -> ModelConfig:
    config = side.config()
    assert config is not None
    return config
