"""`load-mismatch ADAPTER BASE`: the adapter's keys against those that PEFT would look for on that base."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.finding import config_around, with_saved_embeddings
from ckpt_cli.core.adapters.health import untrained, without_alpha, zero_layers
from ckpt_cli.core.adapters.keys import PREFIX, adapter_names, in_adapter_file, is_adapter_key, rooted
from ckpt_cli.core.adapters.layers import Adapter, adapter_of
from ckpt_cli.core.adapters.placement import Fit, fit_to
from ckpt_cli.core.data.computed import NoValues
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.layouts.files import ADAPTER_FILES
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.matching.report import RENAMES, Cause, Match
from ckpt_cli.core.models.model import BuiltModule, Model
from ckpt_cli.core.names import is_vocabulary
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Tensor, amended

_MISSING = Cause(
    "adapter",
    "Layers that the adapter's config asks for, and that it has no weights for",
    "PEFT would leave them untrained. The base may be a deeper model, or the save incomplete.",
)
_UNEXPECTED = Cause(
    "adapter",
    "Adapter weights that the base, or the adapter's config, has no place for",
    "PEFT would skip them. Check that this is the base, and the config, that training began with.",
)
_OTHER_SHAPE = Cause(
    "shape",
    "Shapes that do not fit the base, or the config's rank",
    "Check that this is the base that training began with. If tokens were added, it must have them too.",
)


def adapter_match(checkpoint: Checkpoint, base: Checkpoint, auto_rename: bool) -> Match | None:
    """None unless `checkpoint` is one LoRA adapter without its base, and `base` is a plain model."""
    names = adapter_names(checkpoint.entries)
    if len(names) > 1 or not any(map(is_adapter_key, checkpoint.entries)) or any(map(is_adapter_key, base.entries)):
        return None
    name, is_file = next(iter(names), None), bool(ADAPTER_FILES.fullmatch(checkpoint.location.name))
    file = config_around(checkpoint, name) or config_around(checkpoint, None)
    checkpoint = with_saved_embeddings(checkpoint)
    adapter = adapter_of(checkpoint, name, AdapterConfig.read(file) if file else None)
    if adapter.has_whole_base or not any(layer.factors for layer in adapter.layers):
        return None
    config = base.model.config
    fit = fit_to(adapter, base)
    wanted = dict(_wanted(fit, config.class_name if config else None))
    entries: dict[str, Entry] = {key: Tensor(shape, NoValues(FLOAT32, prod(shape))) for key, shape in wanted.items()}
    entries |= dict(_lacking(fit))
    # A running model's keys lose their wrappers when PEFT saves them. A file's are looked up as they stand,
    # which in PEFT 0.22 also finds those which still have the name "default" in them.
    if name is not None and (not is_file or name == "default"):
        own = [*(key for layer in adapter.layers for key in layer.keys.values()), *adapter.copies.values()]
        own += [key for plain, key in adapter.held.items() if key in checkpoint.tensors]
        saved = {key: key.replace(".default", "") if is_file else _in_file(adapter, key) for key in own}
        checkpoint = amended(checkpoint, {new: checkpoint.entries[key] for key, new in saved.items()})
    notes = [
        f"It has {fit.shape_of(each)[0]:,} rows in {each}, so call `resize_token_embeddings` before loading it."
        for each, tensor in fit.base.tensors.items()
        if is_vocabulary(each) and not tensor.tied_to and fit.shape_of(each) != tensor.shape
    ]
    notes = notes[:1]
    if is_file and name == "default":
        notes.append("Its keys have `.default` in them, which not every loader takes; --format peft drops that.")
    model = Checkpoint(
        base.location,
        base.layout,
        entries,
        base.files,
        notes=base.notes,
        warnings=base.warnings,
        model=Model(built=BuiltModule()),
    )
    checkpoint = amended(
        checkpoint, notes=notes, warnings=[*without_alpha(adapter.config), *untrained(adapter, zero_layers(adapter))]
    )
    return _explained(match(checkpoint, model, auto_rename))


def _in_file(adapter: Adapter, key: str) -> str:
    return rooted(key) if adapter.name is None else in_adapter_file(key) or key


def _wanted(fit: Fit, base_class: str | None) -> Iterator[tuple[str, Shape]]:
    """Each key of the adapter that has a place, with the name and shape that PEFT needs it to have."""
    adapter, config = fit.adapter, fit.adapter.config
    shapes: dict[str, Shape | None] = {
        key: tensor.shape for key, tensor in adapter.checkpoint.tensors.items() if key not in adapter.outside
    }
    if config is not None:
        shapes |= _shapes_by_config(fit, config)
    shapes |= {each.key: each.wanted for each in fit.misfits}
    # An adapter of the model without its head is loaded into that, whatever class the base was saved from.
    mapping = config["auto_mapping"] if config else None
    is_headless = config is None or config["task_type"] == "FEATURE_EXTRACTION"
    is_headless |= isinstance(mapping, dict) and mapping.get("base_model_class") != base_class
    for key, shape in shapes.items():
        if shape is not None:
            inner = _in_file(adapter, key).removeprefix(PREFIX)
            yield PREFIX + (inner if is_headless and not fit.added else fit.home(inner)), shape


def _shapes_by_config(fit: Fit, config: AdapterConfig) -> dict[str, Shape | None]:
    """The shapes of A and B at the config's rank. None for the keys of a layer that the config does not target."""
    shapes: dict[str, Shape | None] = {}
    for placement in (each for ways in fit.ways for each in ways[0]):
        (key_a, key_b), rank = placement.layer.factors, config.value_for("r", placement.settings_name)
        if isinstance(rank, int):
            shape_a, shape_b = fit.adapter.tensor(key_a).shape, fit.adapter.tensor(key_b).shape
            width = rank * placement.experts
            shapes |= {key_a: (width, *shape_a[1:]), key_b: (shape_b[0], width, *shape_b[2:])}
        if placement in fit.untargeted:
            shapes |= dict.fromkeys(placement.layer.keys.values())
    return shapes


def _lacking(fit: Fit) -> Iterator[tuple[str, Tensor]]:
    config = fit.adapter.config
    for name in fit.lacking:
        assert config is not None
        module, shape = name.rpartition(".")[0], fit.shape_of(name)
        shapes = {name: shape}
        if not config.saves_copy_of(name):
            rank = int(config.value_for("r", module) or 1)
            shapes = {f"{module}.lora_A.weight": (rank, *shape[1:]), f"{module}.lora_B.weight": (shape[0], rank)}
        for key, each in shapes.items():
            yield PREFIX + key, Tensor(each, NoValues(FLOAT32, prod(each)))


def _explained(found: Match) -> Match:
    """A model's usual causes, such as a new head, are not an adapter's."""

    def cause(own: Cause, other: Cause) -> Cause:
        return own if own.kind in (*RENAMES, "hollow") else other

    return replace(
        found,
        missing=[replace(key, cause=cause(key.cause, _MISSING)) for key in found.missing],
        unexpected=[replace(key, cause=cause(key.cause, _UNEXPECTED)) for key in found.unexpected],
        shape_mismatch=[replace(key, cause=cause(key.cause, _OTHER_SHAPE)) for key in found.shape_mismatch],
        dtype_mismatch=[],
        if_renamed=found.if_renamed and _explained(found.if_renamed),
        is_adapter=True,
    )
