"""The steps that turn codes into numbers, or else keep them with their scales and their config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.matching.align import align
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.model_files import QUANTIZATION_FILES
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.quantization import reading, soundness
from ckpt_cli.core.quantization.settings import (
    METHODS_WITH_CODES,
    READ_METHODS,
    changes_for,
    method_in,
    plain_config,
    quantization_in,
)
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, with_config
from ckpt_cli.core.table.schemes import Scheme
from ckpt_cli.core.table.select import without
from ckpt_cli.core.transforms.base import fill_from_base

# Where MLX and early compressed-tensors say it.
_OTHER_SETTINGS = {"quantization", "compression_config"}
_OWN = "Put the config of the quantized model beside the checkpoint."


def _dequantize_hint() -> str:
    return f"Run the same command with {hints.arguments('--dequantize')} for the plain model."


def dequantize(draft: Draft) -> Draft:
    """A merge decodes what it needs by itself, and an adapter holds none of its base."""
    if draft.options.merge_lora or draft.destination.writer.is_adapter:
        return draft
    if not draft.wants_numbers:
        return _with_base_to_match(draft)
    table = reading.dequantized(draft.table, draft.side.config())
    if schemes := reading.schemes_in(table):
        note = f"Dequantized {counted(schemes.total(), 'weight')} from {reading.schemes_text(table)}."
        draft = replace(draft, table=table).saying([note])
    return _with_base_to_match(draft)


def _with_base_to_match(draft: Draft) -> Draft:
    """A base's codes stay codes only where no plain weight of the checkpoint stands in the place of any."""
    table, base = draft.table, draft.side.base
    if base is None:
        return draft
    if not reading.codes_in(base):
        return _with_plain_base_beside_codes(draft, base) if reading.codes_in(table) else draft
    own, offered = soundness.forms_in(table), soundness.forms_in(base)
    if own and offered and own.isdisjoint(offered):
        return _with_plain_base_beside_codes(draft, reading.dequantized(base))
    if reading.codes_in(table) or any(table.tensors[name].dtype.is_float8 for name in reading.unpaired(table)):
        return draft
    plain = reading.as_numbers_if_read(base)
    if plain is base:
        plain = _without_codes_held(base, table, draft.wants_numbers)
    elif not draft.wants_numbers:
        alignment = align(plain, table)
        if not any(alignment.a.tensors[name].decoded_from for name in alignment.pairs):
            return draft
    return replace(draft, side=replace(draft.side, base=plain))


def _without_codes_held(base: Checkpoint, table: Checkpoint, wants_numbers: bool) -> Checkpoint:
    """For a base whose numbers are not read. That is no loss if the checkpoint has all of those weights itself."""
    rest = without(base, {name for name, each in base.tensors.items() if each.is_quantized})
    modules = {name.rpartition(".")[0] for name in reading.codes_in(base)}
    stand_ins = {f"{module}.weight": next(iter(base.tensors.values())) for module in modules}
    alignment = align(replace(rest, entries={**rest.entries, **stand_ins}), table)
    names = [name for name in alignment.names if name not in rest.entries]
    held = [name for name in names if alignment.names[name] in table.tensors]
    if len(held) == len(names) and method_in(base.model.config) in (None, *METHODS_WITH_CODES):
        return with_config(rest, plain_config(base.model.config))
    if wants_numbers or any(name in alignment.pairs for name in names):
        return reading.dequantized(base)  # raises, and names the scheme
    return base


def _with_plain_base_beside_codes(draft: Draft, base: Checkpoint) -> Draft:
    """Such a base may give its tokenizer. Its weights would be plain where the config says that they are not."""
    plain = reading.as_numbers_if_read(draft.table)
    if plain is draft.table or not draft.options.base:
        return draft
    filled = fill_from_base(plain, base, draft.rules, draft.options.new_keys)
    taken = [name for name, each in filled.tensors.items() if name not in plain.tensors and each.role is Role.FROZEN]
    if not taken:
        found = [each for each in filled.warnings if each not in plain.warnings]
        return replace(draft, side=replace(draft.side, base=None)).saying(warnings=found)
    message = f"is quantized, and lacks weights that the base does not have in that form: {folded_text(taken, 3)}"
    raise UnsupportedError("quantized", message, draft.table.location, _dequantize_hint(), tensors=taken)


def require_scales(draft: Draft) -> Draft:
    """Codes without their scales, and scales beside a plain weight, both load as weights of another size."""
    table = draft.table
    companions = {name: each for name, each in table.tensors.items() if each.is_quantized and each.scheme is None}
    held, needed, bare = {id(each.data) for each in companions.values()}, set(), []
    for name, codes in reading.codes_in(table).items():
        assert codes.quantization is not None
        scales = {id(each.data) for each in codes.quantization.scales.values() if each.is_quantized}
        needed |= scales
        if scales - held and (codes.quantization.scheme.is_read or scales.isdisjoint(held)):
            bare.append(name)
    if bare:
        message = f"would be written with codes that lack their scales: {folded_text(bare, 3)}"
        raise UnsupportedError("quantized", message, table.location, _dequantize_hint(), tensors=bare)
    strays = []
    for name, tensor in companions.items():
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        weights = (table.tensors.get(each) for each in (f"{module}.weight", name.rpartition("_scale")[0]))
        if id(tensor.data) not in needed and any(each and each.holds_numbers for each in weights):
            strays.append(name)
    if strays:
        message = f"would be written with scales beside plain weights: {folded_text(strays, 3)}"
        raise UnsupportedError("quantized", message, table.location, _dequantize_hint(), tensors=strays)
    return draft


def refuse_broken(draft: Draft) -> Draft:
    """Codes are copied without being decoded, so nothing later would see that a weight is lost."""
    table, base = draft.table, draft.side.base
    if draft.options.allow_missing:
        return draft
    problem = soundness.broken_weights(table, table.model.config or (base.model.config if base else None))
    if problem is None:
        return draft
    if base is not None and not any(name in draft.source_names for name in problem.tensors):
        problem = replace(problem, path=str(base.location))
    raise UnsupportedError.of([problem])


def match_config(draft: Draft) -> Draft:
    """Makes the config say whether the weights are quantized, where the files settle how."""
    table, config, base = draft.table, draft.config, draft.side.base
    if config is None or not (draft.destination.is_folder or draft.destination.writer.embeds_config):
        return draft
    if reading.is_plain_despite(table, config):
        by_name = {name: each for name, each in draft.files.by_name.items() if not QUANTIZATION_FILES.fullmatch(name)}
        draft = with_quantization(replace(draft, files=replace(draft.files, by_name=by_name)), None)
        if draft.wants_numbers or draft.merge:
            return draft
        return draft.saying([f"The weights are plain, so the config no longer says {method_in(config)}."])
    if _describes(config, draft):
        if method_in(config) in READ_METHODS and (reason := soundness.other_blocks(table, config)):
            misfit = Problem("config-misfit", f"gives other blocks than those of {reason}", str(config.location), _OWN)
            return draft.saying(warnings=[misfit])
        return draft
    if base and quantization_in(base.model.config) and reading.schemes_in(base) == reading.schemes_in(table):
        note = f"The config now has the `quantization_config` of {base.location}."
        return with_quantization(draft, quantization_in(base.model.config)).saying([note])
    held = reading.schemes_text(table) or "codes without scales"
    message = f"describes {method_in(config) or 'plain'} weights, and these are {held}"
    hint = f"{_dequantize_hint()} Or put the config of the quantized model beside the checkpoint."
    if reading.unpaired(table):
        hint = "Give all of the model's files, with the scales."
    elif reading.why_not_read(with_config(table, table.model.config or config)):
        hint = _OWN
    return draft.saying(warnings=[Problem("config-misfit", message, str(config.location), hint)])


def _describes(config: ModelConfig, draft: Draft) -> bool:
    """False only if it is known not to."""
    table, method = draft.table, method_in(config)
    schemes = {each.scheme for each in reading.codes_in(table).values() if each.scheme} - {Scheme.OTHER}
    if method in READ_METHODS:
        if any(table.tensors[name].dtype.is_float8 for name in reading.unpaired(table)):
            return False
        return not schemes or any(soundness.takes(config, form) for form in soundness.forms_in(table))
    if method is not None or not schemes or not config.is_a_models:
        return True
    return bool(config.settings.keys() & _OTHER_SETTINGS) or any(map(QUANTIZATION_FILES.fullmatch, draft.files.by_name))


def with_quantization(draft: Draft, quantization: Mapping[str, Any] | None) -> Draft:
    """The output's config says this, or with None that its model is plain."""
    assert draft.config is not None
    changes = changes_for(draft.config, quantization)
    side = replace(draft.side, settings={**draft.side.settings, **changes})
    return replace(draft, side=side, config=replace(draft.config, settings={**draft.config.settings, **changes}))
