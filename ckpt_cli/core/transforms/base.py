"""`--base`: fills the weights that a checkpoint never saved from the model that training began with."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.finding import with_saved_embeddings
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.adapters.placement import shape_misfits
from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.hub import shown
from ckpt_cli.core.layouts.nested import other_weights
from ckpt_cli.core.matching.align import Alignment, align
from ckpt_cli.core.matching.unused import trained_among, trained_unused
from ckpt_cli.core.models.families import renames_mislead
from ckpt_cli.core.models.ties import equal_matrices, recorded_ties
from ckpt_cli.core.names import is_vocabulary
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Role, Tensor, amended
from ckpt_cli.core.table.keys import KeyRules, rekeyed
from ckpt_cli.core.table.likeness import differing


def fill_from_base(checkpoint: Checkpoint, base: Checkpoint, keys: KeyRules, new_keys: Sequence[str]) -> Checkpoint:
    """Keys that are listed as never trained are filled. So are unlisted ones, if the save may have left keys out.

    `keys` are the rules that apply afterwards; `new_keys` are globs of trained keys that the base is known to lack.
    """
    checkpoint = with_saved_embeddings(checkpoint)
    entries, run = dict(checkpoint.entries), checkpoint.run
    may_omit = not run.is_deepspeed or run.excludes_frozen is not False
    if not may_omit and not checkpoint.absent:
        return checkpoint
    alignment = _aligned(base, checkpoint)
    base, unplaced = alignment.a, set(alignment.unplaced)
    held = {keys.new_name(name) for name in entries if keys.keeps(name)}
    # `save_pretrained` keeps one name of a tied weight. The other must not get the base's untrained copy.
    ties = {} if run.is_deepspeed else alignment.twins_of_leftovers([*recorded_ties(base), *equal_matrices(base)])
    filled: dict[str, Entry] = {}
    for name, own_name in alignment.names.items():
        if name in unplaced:
            continue
        own, tensor = entries.get(own_name), base.tensors[name]
        is_omitted = own is None and may_omit and keys.new_name(own_name) not in held
        if is_omitted and own_name in ties:
            entries[own_name] = replace(checkpoint.tensors[ties[own_name]], tied_to=ties[own_name])
        elif is_omitted or (isinstance(own, Absent) and own.is_untrained):
            twin = alignment.names.get(tensor.tied_to or "")
            filled[own_name] = replace(tensor, role=Role.FROZEN, tied_to=twin if twin in filled else None)
    guessed = {name: entry for name, entry in filled.items() if name not in entries and keys.keeps(name)}
    _require_all_used(alignment, guessed, keys, new_keys)
    entries |= filled
    for name, entry in entries.items():
        first = entries.get(entry.tied_to or "") if isinstance(entry, Absent) else None
        if isinstance(entry, Absent) and isinstance(first, Tensor):
            entries[name] = replace(first, tied_to=entry.tied_to)
    order, last = alignment.modules.listed, len(alignment.modules.listed)
    in_order = sorted(entries, key=lambda name: order.get(name.rpartition(".")[0], last)) if filled else entries
    note = f"Took {counted(len(filled), 'tensor')} from {shown(base.location)}"
    notes = [f"{note}: {folded_text(filled, 4)}."] if filled else []
    notes += [
        f"{name} is tied to {first} in the base, so it has that one's trained values."
        for name, first in ties.items()
        if name in entries and name not in filled
    ]
    return amended(
        replace(checkpoint, files=[*checkpoint.files, *base.files]),
        rekeyed({name: entries[name] for name in in_order}, lambda name: name),
        notes,
        list(_warnings(alignment, bool(filled))),
    )


def _aligned(base: Checkpoint, checkpoint: Checkpoint) -> Alignment:
    """Raises unless the base fits into the checkpoint in exactly one way."""
    alignment = align(base, checkpoint)
    if base.entries.keys().isdisjoint(checkpoint.entries) and not alignment.is_mapped and alignment.obstacle:
        raise alignment.obstacle
    if not alignment.shift.shared_modules:
        hint = "Give the model that training began with."
        raise CkptError("base-differs", "has no key in common with the checkpoint", base.location, hint)
    if alignment.doubts:
        raise CkptError.of(alignment.doubts)
    return alignment


def _require_all_used(
    alignment: Alignment, filled: Mapping[str, Entry], keys: KeyRules, new_keys: Sequence[str]
) -> None:
    """Raises if the checkpoint may hold the values of `filled`: under other names, fused, or in other files."""
    if not filled:
        return
    base, checkpoint = alignment.a, alignment.b
    if parts := checkpoint.parts:
        message = f"{parts[0].message}, so what it lacks may be trained, and is not taken from {base.location}"
        raise CkptError.of([replace(parts[0], message=message, tensors=tuple(filled))])
    matched = {keys.new_name(name) for name in alignment.names.values()}
    modules = {name.rpartition(".")[0] for name in filled}

    def is_accounted_for(name: str) -> bool:
        module = name.rpartition(".")[0]
        # A listed module is the running model's own, whatever the base has, unless it computes a weight of the base's.
        is_own = module in alignment.modules.listed and module.partition(".parametrizations.")[0] not in modules
        is_new = is_own or is_adapter_key(name) or any(fnmatchcase(name, glob) for glob in new_keys)
        return is_new or not keys.keeps(name) or keys.new_name(name) in matched

    unmatched = {name: entry for name, entry in checkpoint.entries.items() if not is_accounted_for(name)}
    unused = trained_among(unmatched, filled)
    endings = {
        (".".join(name.split(".")[-2:]), each.shape) for name, each in filled.items() if isinstance(each, Tensor)
    }
    elsewhere = other_weights(checkpoint.client_state) if not checkpoint.run.is_deepspeed else {}
    unused += [
        f"{key}.{name}"
        for key, weights in elsewhere.items()
        for name, shape in weights.items()
        if (".".join(name.split(".")[-2:]), shape) in endings
    ]
    if unused:
        hint = (
            f"If they are, leave out --base, or make the names match: "
            f"{hints.command('load-mismatch', *checkpoint.arguments, base.location)} suggests how. "
            "If training added them to the base, say so with --new-keys GLOB."
        )
        raise CkptError.of([trained_unused(unused, list(filled), base.location, checkpoint.location, hint)])


def _likely_rename(alignment: Alignment) -> str:
    """The rule, if one top module of the base is unplaced, and some of the run have the same modules inside it."""
    base, unplaced = alignment.a, alignment.unplaced
    roots = {name.partition(".")[0] for name in unplaced}
    inner = {name.partition(".")[2].rpartition(".")[0] for name in unplaced}
    taken = {name.partition(".")[0] for name in base.entries}
    tops = [top for top in alignment.modules.listed if top and "." not in top and top not in taken]
    fitting = [top for top in tops if all(f"{top}.{each}".rstrip(".") in alignment.modules.listed for each in inner)]
    if len(roots) != 1 or not fitting:
        return "."
    module, choice = (
        (fitting[0], "") if len(fitting) == 1 else ("MODULE", f", with one of {some_of(fitting)} as MODULE")
    )
    rule = rf"^{re.escape(roots.pop())}\.={module}."
    return f": {hints.command('convert-zero', base.location, 'renamed.safetensors', '--rename', rule)}{choice}"


def _warnings(alignment: Alignment, is_used: bool) -> Iterator[Problem]:
    base, checkpoint, unplaced = alignment.a, alignment.b, alignment.unplaced
    if reshaped := shape_misfits(alignment):
        message = f"differs in shape from the checkpoint, so it may be another model: {folded_text(reshaped, 3)}"
        yield Problem("base-differs", message, str(base.location))
    if unplaced and checkpoint.run.excludes_frozen:
        message = f"has weights that fit no module of the checkpoint, and were not used: {folded_text(unplaced)}"
        hint = (
            "If they are frozen weights that the running model holds under other names, the output would lack them. "
            "Give as --base a copy under the run's names, which convert-zero writes with --rename"
        )
        hint += _likely_rename(alignment)
        if renames_mislead(base, checkpoint):
            hint = "The base and the run may order their rows otherwise. Give as --base one in the run's own format."
        yield Problem("base-unused", message, str(base.location), hint, tuple(unplaced))
    frozen = {
        own_name: (own, base.tensors[name])
        for name, own_name in alignment.pairs.items()
        if (own := checkpoint.tensors.get(own_name)) and own.role is Role.FROZEN and not is_vocabulary(name)
        if own.shape == base.tensors[name].shape and own.holds_numbers and base.tensors[name].holds_numbers
    }
    if is_used and (names := differing(frozen)):
        message = f"is not what training began with: the run had other frozen weights in {folded_text(names, 4)}"
        yield Problem("base-differs", message, str(base.location), None, tuple(names))
