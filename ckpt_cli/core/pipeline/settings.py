"""The steps that make a folder's settings those of the trained model."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.made import Made
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.folders import TOKENIZER, side_files_in
from ckpt_cli.core.models.side_files import SideFiles
from ckpt_cli.core.models.timm import class_changes, classifiers_of
from ckpt_cli.core.models.tokens import GENERATION_CONFIG, Tokens, id_changes
from ckpt_cli.core.names import EMBEDDING
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.transforms.mending import Evidence, Mended, mended_config

_GENERATING = re.compile(r"\w+(ForCausalLM|LMHeadModel|ForConditionalGeneration)")
_PROCESSOR = re.compile(r"(video_)?preprocessor_config\.json|processor_config\.json")
_OF_IMAGES_OR_SOUND = {"image_size", "num_mel_bins", "conv_stride", "vision_config", "audio_config", "backbone_config"}


def mend_config(draft: Draft) -> Draft:
    if draft.config is None or not draft.destination.has_config:
        return draft
    mended = mending_for(draft, draft.config)
    return replace(_with_changes(draft, mended.changes), rival_classes=mended.rivals).saying(mended.notes)


def mending_for(draft: Draft, config: ModelConfig) -> Mended:
    table, side, keys = draft.table, draft.side, draft.options.keys
    if config.model_type is None:
        changes = {} if side.config_file else class_changes(table, config)
        reasons = [f"has {changes['num_classes']:,} classes"] if changes else []
        return Mended(changes, reasons, is_complete=bool(changes) and _has_all_of_base(draft, config))
    last = Tokens(side_files_in(table.model.folders)).last_added
    evidence = Evidence(
        _fixed(side, config),
        last + 1 if last >= 0 else None,
        table.run.is_deepspeed and table.run.excludes_frozen is False and not (keys.include or keys.exclude),
        side.base.entries if side.base else (),
    )
    return mended_config(table, config, evidence)


def _fixed(side: SideFiles, config: ModelConfig) -> set[str]:
    if side.config_file is not None:
        return {*config.settings, "architectures", "id2label", "tie_word_embeddings", "vocab_size"}
    keys = {key.partition(".")[0] for key in side.assignments}
    return keys | {"id2label"} if "num_labels" in keys else keys


def _has_all_of_base(draft: Draft, config: ModelConfig) -> bool:
    heads, own = tuple(f"{name}." for name in classifiers_of(config)), draft.table.tensors
    base = draft.side.base.tensors if draft.side.base else {}
    return all(name in own and (own[name].shape == each.shape or name.startswith(heads)) for name, each in base.items())


def _with_changes(draft: Draft, changes: Mapping[str, Any]) -> Draft:
    if not changes:
        return draft
    side = replace(draft.side, settings={**draft.side.settings, **changes})
    return replace(draft, side=side, config=side.config())


def follow_tokenizer(draft: Draft) -> Draft:
    """Trainer gives a running model its tokenizer's ids, but an adapter's checkpoint holds only the tokenizer."""
    config, files = draft.config, draft.files.by_name
    if config is None or config.model_type is None:
        return draft
    generating = GENERATION_CONFIG in files or _GENERATING.fullmatch(config.class_name or "")
    own_folders = draft.table.model.folders
    tokens = Tokens({name: file for name, file in files.items() if file.parent in own_folders})
    end = _with_row(tokens.id_of("eos_token"), config) if generating else None
    # A classifier finds its last token by the padding id, so the run's own config must keep the one that it had.
    pad = None if config.location.parent in own_folders else _new_pad(tokens, draft, config)
    text = config.settings.get("text_config")
    changes = id_changes(config.settings, end, pad, keeps_ends=False)
    if isinstance(text, dict):
        changes = {key: value for key, value in changes.items() if config.settings.get(key) is not None}
        if inner := id_changes(text, end, pad, keeps_ends=False):
            changes["text_config"] = text | inner
    generation = Tokens(files).settings_in(GENERATION_CONFIG)
    asked = {key: value for key, value in draft.side.assignments.items() if key in ("eos_token_id", "pad_token_id")}
    generated = id_changes(generation, end, pad, keeps_ends=True) | asked if generation else {}
    before = config.settings
    draft = _with_changes(draft, {} if draft.side.config_file else changes)
    if any(generation.get(key) != value for key, value in generated.items()):
        made = _made(files[GENERATION_CONFIG], {**generation, **generated})
        draft = replace(draft, files=replace(draft.files, by_name=files | {GENERATION_CONFIG: made}))
    was_deciding = generation or (text if isinstance(text, dict) else before)
    if "eos_token_id" not in asked and id_changes(was_deciding, end, None, keeps_ends=True):
        return draft.saying([f"The model now stops at token {end}, the end token of the run's tokenizer."])
    return draft


def _with_row(token: int | None, config: ModelConfig) -> int | None:
    return None if token is None or token >= (config.vocabulary or token + 1) else token


def _new_pad(tokens: Tokens, draft: Draft, config: ModelConfig) -> int | None:
    """Some releases disagree with their own tokenizers, and count positions from the config's id."""
    pad, base = _with_row(tokens.id_of("pad_token"), config), draft.side.base
    if pad is None or base is None or config.settings.get("pad_token_id") is None:
        return pad
    return None if pad == Tokens(side_files_in(base.model.folders)).id_of("pad_token") else pad


def _made(source: Location, settings: Mapping[str, Any]) -> Made:
    return Made(str(source), (json.dumps(settings, indent=2) + "\n").encode())


def note_missing_tokenizer(draft: Draft) -> Draft:
    out = draft.destination.location
    if draft.config is None or draft.architecture is None or not draft.destination.is_folder:
        return draft
    names = [*draft.files.by_name, *(out.listing() if out.is_folder() else [])]
    lacking = []
    if any(map(EMBEDDING.search, draft.table.entries)) and not any(map(TOKENIZER.fullmatch, names)):
        lacking.append("tokenizer")
    if draft.config.settings.keys() & _OF_IMAGES_OR_SOUND and not any(map(_PROCESSOR.fullmatch, names)):
        lacking.append("processor")
    if not lacking:
        return draft
    return draft.saying([f"Found no {' or '.join(lacking)}, which this model needs; --base FOLDER supplies one."])
