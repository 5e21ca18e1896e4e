"""The steps that fit the weights to their next loader: its config, its dtypes and its checks."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.architecture import Architecture, derived
from ckpt_cli.core.models.config import CONFIG, ModelConfig
from ckpt_cli.core.models.families import dialect_of
from ckpt_cli.core.models.hub_names import to_state_dict
from ckpt_cli.core.models.hub_names.fitting import (
    adapter_misfit,
    base_misfits,
    is_value_head,
    misfits,
    tie_misfits,
    unwrapped,
)
from ckpt_cli.core.models.hub_names.loading import LoadReport, load_report, without_bare_models
from ckpt_cli.core.models.hub_names.saving import (
    dropped_on_loading,
    kept_in_fp32,
)
from ckpt_cli.core.models.side_files import missing_code
from ckpt_cli.core.names import find_prefixes
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.table.checkpoint import Checkpoint, with_config
from ckpt_cli.core.table.select import without
from ckpt_cli.core.transforms.cast import in_dtype

_HUGGING_FACE = ("trainer", "accelerate")


def choose_side_files(draft: Draft) -> Draft:
    destination = draft.destination
    if not destination.is_folder or destination.writer.is_adapter:
        return draft
    side = replace(draft.side, globs=draft.options.side_file).with_config_in(destination.location)
    files, table = side.chosen(draft.table, destination.location)
    return replace(draft, table=table, side=side, files=files)


def find_config(draft: Draft) -> Draft:
    """The config that the output will be loaded by."""
    destination, names, table = draft.destination, draft.options.names, draft.table
    if destination.writer.is_adapter or not (destination.has_config or names == "hub"):
        return draft
    config = draft.side.config()
    if config is not None and config.model_type is not None:
        wants_hub_names = names == "hub" or (names is None and destination.writer.has_hub_names)
        return replace(draft, config=config, wants_hub_names=wants_hub_names)
    if config is None and draft.side.assignments:
        message = f"--set changes a {CONFIG}, and there is none beside the checkpoint"
        raise CkptError("usage", message, table.location, "--base FOLDER or --config FILE gives one.")
    if names == "hub":
        message = f"--names hub needs a transformers {CONFIG}, and there is none beside the checkpoint"
        raise CkptError("usage", message, table.location, "--base FOLDER gives one.")
    if config is None and table.framework in _HUGGING_FACE:
        return draft.saying([f"Found no {CONFIG}, which `from_pretrained` needs; --base FOLDER has one."])
    return replace(draft, config=config)


def find_code(draft: Draft) -> Draft:
    """A run that used transformers' own class keeps its config's `auto_map`, but saves none of that code."""
    config, missing = draft.config, draft.files.missing_code
    if config is None:
        return draft
    draft = replace(draft, is_remote_code=_is_remote_code(draft.table, config, draft.side.release()))
    is_built_in = config.class_name in derived()["classes"] and not draft.is_remote_code
    spare = [name for name, named_by in missing.items() if is_built_in and named_by == config.location]
    if spare:
        draft = draft.saying(
            [f"Found no {some_of(spare)}, so load it as transformers' own class, without `trust_remote_code`."]
        )
    return draft.saying(warnings=missing_code({name: by for name, by in missing.items() if name not in spare}))


def _is_remote_code(table: Checkpoint, config: ModelConfig, release: Checkpoint | None) -> bool:
    """Many configs name code of their own though transformers has the model, and the run may have used either."""
    classes = [name for auto, name in config.remote_classes.items() if auto.startswith("AutoModel")]
    if not classes or config.class_name not in derived()["classes"]:
        return bool(classes)
    if release is not None:
        return table.entries.keys() <= release.entries.keys()
    # Only a model that was built from remote code saves that code with itself.
    return any((config.location.parent / f"{name.rpartition('.')[0]}.py").is_file() for name in classes)


def find_architecture(draft: Draft) -> Draft:
    config, table = draft.config, draft.table
    if config is None:
        return draft
    if config.is_a_models and (problem := adapter_misfit(table, config)):
        return replace(draft, is_unmerged_adapter=True).saying(warnings=[problem])
    if draft.is_remote_code:
        return draft
    table = with_config(table, config)
    if draft.wants_hub_names:
        table = unwrapped(table)
    return replace(draft, table=table, architecture=table.model.architecture)


def cast(draft: Draft) -> Draft:
    dtype = draft.dtype
    if dtype is None or draft.destination.writer.embeds_config:  # such a format has a type for each tensor
        return draft
    if draft.fp8 is not None and not draft.matrices:  # the codes are made first, of weights that are not yet rounded
        return draft
    kept: Collection[str] = ()
    is_as_trained = draft.options.is_for_shipping and draft.options.dtype is None
    if is_as_trained or (draft.config is not None and draft.config.is_a_models):
        kept = kept_in_fp32(draft.table, dtype, draft.architecture, draft.side.base)
    if dtype is not FLOAT32 and (dialect := dialect_of(draft.table)):
        tensors = draft.table.tensors
        biases = [name for name in dialect.router_biases(draft.table) if tensors[name].dtype is FLOAT32]
        kept = dict.fromkeys([*kept, *biases])
    if kept:
        draft = draft.saying([f"Kept in fp32, as the model holds them so: {folded_text(kept, 3)}."])
    return replace(draft, table=in_dtype(draft.table, dtype, kept))


def check_fit(draft: Draft) -> Draft:
    """Whether the loader will find the keys and shapes that it needs."""
    config, architecture, table = draft.config, draft.architecture, draft.table
    if config is None or draft.is_unmerged_adapter:
        return draft
    if architecture is None:
        is_mapping_due = draft.wants_hub_names and not draft.is_remote_code
        return draft.saying(warnings=list(_unknown_misfits(table, config, draft.side.base, is_mapping_due)))
    if (release := draft.side.release()) is not None:
        with contextlib.suppress(UnsupportedError):
            draft = replace(draft, release=to_state_dict(release, config, like=table))
    heads = [name for name in table.tensors if is_value_head(name) and not architecture.may_have(name)]
    if heads:
        draft = draft.saying([f"{architecture.name} has no value head, so it will not load {folded_text(heads, 3)}."])
    return draft.saying(warnings=_misfits(without(table, set(heads)), config, architecture, draft))


def _misfits(table: Checkpoint, config: ModelConfig, architecture: Architecture, draft: Draft) -> list[Problem]:
    try:
        in_memory = to_state_dict(table, config)
    except UnsupportedError as error:
        if error.kind == "missing-weights":
            return list(error.problems)
        return list(_unknown_misfits(table, config, draft.side.base, is_mapping_due=False))
    base = draft.release
    in_release = base.entries if base else ()
    report = without_bare_models(load_report(in_memory, architecture, in_release), architecture)
    if draft.rival_classes:
        return [_several_classes(config, draft.rival_classes)]
    problems = [] if report.is_proven else list(misfits(in_memory, architecture, in_release, report.confirms))
    problems += tie_misfits(in_memory, architecture)
    if base is not None:
        dropped = dropped_on_loading(base, base.model.architecture or architecture)
        dropped |= {
            name for name in base.entries if not any(map(report.expected.has_place_for, architecture.spellings(name)))
        }
        problems += base_misfits(in_memory, without(base, dropped), architecture)
    if report.fault_count and not problems:
        problems.append(_load_fault(report, architecture))
    return problems


def _several_classes(config: ModelConfig, names: Sequence[str]) -> Problem:
    message = f"does not name the class of these weights, and they fit more than one: {some_of(names)}"
    choices = (hints.arguments("--set", f"architectures={name}") for name in names)
    return Problem("config-misfit", message, str(config.location), f"Add {' or '.join(choices)}.")


def _load_fault(report: LoadReport, architecture: Architecture) -> Problem:
    message = f"describes a {architecture.name}, for which `from_pretrained` would {report}"
    advice = ["If the model was trained with other settings, give them with --set KEY=VALUE or --config FILE."]
    if report.missing:
        advice.append(
            "--base MODEL supplies weights that were frozen. Any that began at random must come from the run."
        )
    if report.unexpected:
        advice.append("--exclude GLOB leaves out what the model does without.")
    if arguments := _constructor_arguments(report, architecture):
        advice = [f"No config records {arguments}. If the model was built so, accept this, and load it with the same."]
    names = (*report.missing, *report.unexpected, *(name for name, _, _ in report.reshaped))
    return Problem("config-misfit", message, str(architecture.config.location), " ".join(advice), names)


def _constructor_arguments(report: LoadReport, architecture: Architecture) -> str:
    """Those of a model without a head that would explain every fault."""
    if report.reshaped or architecture.name != derived()["auto"]["MAPPING"].get(architecture.config.model_type):
        return ""
    pooler = {name for name in report.expected.shapes if name.startswith("pooler.")}
    if set(report.missing) not in (set(), pooler) or set(report.unexpected) - {"embeddings.mask_token"}:
        return ""
    faults = {"`add_pooling_layer=False`": report.missing, "`use_mask_token=True`": report.unexpected}
    return " or ".join(argument for argument, names in faults.items() if names)


def _unknown_misfits(
    table: Checkpoint, config: ModelConfig, base: Checkpoint | None, is_mapping_due: bool
) -> Iterator[Problem]:
    """Without the model's own names, only a base can show whether the table's are right."""
    if base is not None and config.is_a_models and not base.run.is_deepspeed:
        # `from_pretrained` takes a base model's weights into a model with a head.
        counts = find_prefixes(table.tensors, base.tensors.__contains__, deepest=1)
        if config.model_type and (prefix := max(counts, key=counts.__getitem__, default="")):
            base = replace(base, entries={prefix + name: entry for name, entry in base.entries.items()})
        yield from base_misfits(table, base, None)
    elif is_mapping_due and not str(config.settings.get("transformers_version", "4")).startswith(("2", "3", "4")):
        message = (
            f"is for '{config.model_type}', which transformers {derived()['transformers']} does not have, "
            "so the names were kept, and may not be those that `save_pretrained` writes"
        )
        hint = "--base MODEL compares them with a release's, and --names state-dict says that they are meant."
        yield Problem("unknown-model", message, str(config.location), hint)
