"""Two tables of one model, brought under the same names so that they can be compared or joined."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace

from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.models.architecture import architecture_of
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.hub_names.mapping import to_hub, to_state_dict
from ckpt_cli.core.models.hub_names.saving import dropped_on_loading
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended
from ckpt_cli.core.table.select import without

_NAMINGS = {"hub": "the names that `save_pretrained` writes", "state-dict": "transformers' in-memory names"}


def comparable(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Both under one naming, and with the same tied names. The notes of each say what was done to it."""
    if _shapes(a) == _shapes(b):
        return a, b
    config_a, config_b = a.model.config, b.model.config
    config = config_b or config_a
    a, b = _without_unloaded(a, b, config_a), _without_unloaded(b, a, config_b)
    renamed = named_like(b, a, config)
    a, b = (named_like(a, b, config), b) if renamed is b else (a, renamed)
    a, b = _with_refusal_noted(a, b, config), _with_refusal_noted(b, a, config)
    return _with_ties_of(a, b, config_a), _with_ties_of(b, a, config_b)


def match_across(
    checkpoint: Checkpoint, model: Checkpoint, auto_rename: bool = False, config: ModelConfig | None = None
) -> Match:
    """As `match`, with what `from_pretrained` would do to the names first. `config` is that of a live model."""
    config = config or model.model.config or checkpoint.model.config
    model = _without_unloaded(model, checkpoint, model.model.config)
    named = named_like(checkpoint, model, config)
    one, other = (_with_refusal_noted(a, b, config) for a, b in ((named, model), (model, named)))
    found = match(_with_ties_marked(one, other, config), _with_ties_marked(other, one, config), auto_rename)
    # The namings show only once a wrapper's prefix is gone.
    if found.applied_renames and (later := named_like(found.checkpoint, model, config)) is not found.checkpoint:
        return replace(match(later, found.model), applied_renames=found.applied_renames, is_mapped=True)
    return replace(found, is_mapped=named is not checkpoint)


def namings_of(table: Checkpoint, other: Checkpoint, config: ModelConfig | None) -> Iterator[Checkpoint]:
    """`table` as it is, and then under each naming that `other` may have. One that cannot be had is left out."""
    yield table
    with contextlib.suppress(UnsupportedError):
        in_memory = to_state_dict(table, config, like=other)
        yield in_memory
        yield to_hub(in_memory, config, base=other)
        yield to_hub(in_memory, config)


def named_like(table: Checkpoint, other: Checkpoint, config: ModelConfig | None) -> Checkpoint:
    """`table` under the naming of `other`, with a note; `table` itself unless that pairs more of their tensors."""
    if config is None or _shapes(table) == _shapes(other):
        return table
    architecture = architecture_of(config, table.entries)
    if architecture is None:
        return table
    wanted = {(name.removeprefix(architecture.prefix), shape) for name, shape in _shapes(other).items()}
    names = {name for name, _ in wanted}

    def fit(rival: Checkpoint) -> tuple[int, int, int]:
        own = {(name.removeprefix(architecture.prefix), shape) for name, shape in _shapes(rival).items()}
        return (
            sum(name in names for name, _ in own),
            len(own & wanted),
            len(rival.entries.keys() & other.entries.keys()),
        )

    best = max(namings_of(table, other, config), key=fit)
    if best is table:
        return table
    own = _NAMINGS.get(table.model.under(config).naming, "the names of another release of transformers")
    note = f"It has {own} for {architecture.name}. Its tensors were compared as the other side names and shapes them."
    return amended(best, notes=[note])


def _with_refusal_noted(table: Checkpoint, other: Checkpoint, config: ModelConfig | None) -> Checkpoint:
    """Names that differ only for want of an operation must not pass for a difference between the models."""
    try:
        if not table.entries.keys() <= other.entries.keys():
            to_state_dict(table, config, like=other)
    except UnsupportedError as error:
        return amended(table, notes=[f"It was compared under its own names. It {error.message}."])
    return table


def _shapes(table: Checkpoint) -> dict[str, object]:
    return {name: getattr(entry, "shape", None) for name, entry in table.entries.items()}


def _is_saved(table: Checkpoint) -> bool:
    """Whether `save_pretrained` may have written it, which no longer writes pickles."""
    return bool(table.files) and all(file.location.name.endswith((".safetensors", ".json")) for file in table.files)


def _without_unloaded(table: Checkpoint, other: Checkpoint, config: ModelConfig | None) -> Checkpoint:
    """A run cannot hold what transformers drops on loading, so an export that has it does not differ by that."""
    architecture = architecture_of(config, table.entries) if _is_saved(table) and not _is_saved(other) else None
    names = dropped_on_loading(table, architecture) - other.entries.keys() if architecture else set()
    note = f"Not compared, as transformers drops them on loading: {folded_text(sorted(names), 3)}."
    return amended(without(table, names), notes=[note]) if names else table


def _tied_by_config(table: Checkpoint, names: Collection[str], config: ModelConfig | None) -> dict[str, str]:
    """For those of `names` that loading would tie to another tensor of `table`: that tensor's name."""
    architecture = architecture_of(config, table.entries) if names else None
    if architecture is None or not architecture.has_ties:
        return {}
    try:
        names = set(names)
        probe = {name: next(iter(table.tensors.values())) for name in names}
        marked = {name: replace(entry, tied_to=None, states={}) for name, entry in (probe | table.tensors).items()}
        loaded = to_state_dict(replace(table, entries=marked), config)
    except (UnsupportedError, StopIteration):
        return {}
    # A tensor that is only renamed stays the same object, which tells what it was called.
    given = {id(entry): name for name, entry in marked.items()}
    spelled = {
        spelling: given[id(entry)]
        for name, entry in loaded.entries.items()
        if id(entry) in given
        for spelling in {name, architecture.spelled(name)}
    }
    groups: dict[str, list[str]] = {}
    for target, sources in architecture.ties(spelled).items():
        if len(set(twins := [spelled[each] for each in sources])) == 1:
            groups.setdefault(twins[0], twins[:1]).append(spelled[target])
    return {
        name: held
        for group in groups.values()
        for name in group
        if name in names and (held := next((each for each in group if each not in names), None))
    }


def _with_ties_marked(table: Checkpoint, other: Checkpoint, config: ModelConfig | None) -> Checkpoint:
    """safetensors records no ties, so a copy that `other` leaves out would be taken for a weight of its own."""
    tensors = table.tensors
    spare = [name for name, each in tensors.items() if name not in other.entries and each.tied_to is None]
    marked = {
        name: replace(tensors[name], tied_to=tensors[twin].tied_to or twin)
        for name, twin in _tied_by_config(table, spare, config).items()
        if len(set(samples([tensors[name].data, tensors[twin].data]))) == 1
    }
    return amended(table, {**table.entries, **marked}) if marked else table


def _with_ties_of(table: Checkpoint, other: Checkpoint, config: ModelConfig | None) -> Checkpoint:
    """`table`, with the tied names that `other` has and that it leaves out. `config` is that of `table`."""
    lacking = [name for name in other.tensors if name not in table.entries]
    if not lacking:
        return table
    firsts = {name: tensor.tied_to or name for name, tensor in other.tensors.items()}
    held = {firsts[name]: name for name in reversed(firsts) if name in table.tensors}
    twins = {name: held[firsts[name]] for name in lacking if firsts[name] in held}
    if config is not None and config.settings.get("tie_word_embeddings") is False:
        twins = {name: twin for name, twin in twins.items() if name.rpartition(".")[0].rpartition(".")[2] != "lm_head"}
    twins = _tied_by_config(table, lacking, config) | twins
    added: dict[str, Tensor] = {
        name: replace(table.tensors[twin], tied_to=table.tensors[twin].tied_to or twin) for name, twin in twins.items()
    }
    note = f"It leaves out tied names, so their twins were compared in their place: {folded_text(added, 3)}."
    return amended(table, {**table.entries, **added}, [note]) if added else table
