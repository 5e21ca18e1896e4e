"""The adapters of one save. PEFT writes "default" into the save's folder, and each other into a folder of its name."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, DEFAULT_ADAPTER
from ckpt_cli.core.errors import CkptError, Problem, if_readable, some_of
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts import registry as layouts
from ckpt_cli.core.layouts.files import ADAPTER_FILES
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.runs.located import Located
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.trainers import registry

MODEL_CARD = "README.md"
"""PEFT writes it once for each save, beside the folders of the adapters."""


def named_adapters(folder: Location, listing: Mapping[str, Listed]) -> list[Source]:
    """Those in the folders inside `folder`. A trainer's frozen copy comes last."""
    found = (_adapter_in(folder / name) for name in sorted(listing) if listing[name].is_folder)
    return sorted(filter(None, found), key=lambda source: source.adapter in registry.REFERENCE_ADAPTERS)


def with_adapters(save: Save, named: Sequence[Source]) -> Save:
    """The save's own source, if it has one, is the adapter "default"."""
    if not named:
        return save
    if save.source is not None:
        return replace(save, source=replace(save.source, adapter=DEFAULT_ADAPTER), other_models=tuple(named))
    return replace(save, source=named[0], other_models=tuple(named[1:]), trouble=None, is_unread=False)


def adapter_at(path: Location) -> Source | None:
    """The named adapter whose folder or file this is, if it lies in a save. Its tokenizer lies there."""
    folder = path.parent if ADAPTER_FILES.fullmatch(path.name) else path
    is_in_step = registry.is_save_name(folder.parent.name)
    if (folder.is_remote and not is_in_step) or not folder.is_folder() or not (source := _adapter_in(folder)):
        return None
    with if_readable():  # a parent that we may not list
        if is_in_step or is_trainers(names := folder.parent.listing()) or ADAPTER_CONFIG in names:
            return source if path == folder else replace(source, location=path)
    return None


def is_trainers(names: Collection[str]) -> bool:
    return any(trainer.is_marked(names) for trainer in registry.TRAINERS)


def taking_adapter(located: Located, name: str) -> Located:
    """With that adapter as the main model of each save that has it."""

    def taken(save: Save) -> Save:
        source = save.adapters.get(name)
        others = tuple(each for each in save.sources if each != source)
        return save if source is None else replace(save, source=source, other_models=others)

    pick, final = located.pick and taken(located.pick), located.final and taken(located.final)
    if pick is not None and pick.adapters and name not in pick.adapters:
        hint = f"The adapters are: {some_of(pick.adapters)}"
        raise CkptError("no-such-key", f"there is no adapter '{name}'", pick.path, hint)
    return replace(
        located,
        pick=pick,
        final=final,
        everything=[taken(save) for save in located.everything],
        counted=[taken(save) for save in located.counted],
        is_model_named=located.is_model_named or (pick is not None and name in pick.adapters),
    )


def adapter_doubts(located: Located, pick: Save) -> list[Problem]:
    """No file says which adapter was trained. A save that died may lack the very one."""
    if located.is_model_named:
        return []
    candidates = _candidates(pick)
    if len(candidates) > 1:
        last, path = candidates[-1], pick.adapters[candidates[-1]].location
        hint = f"Say which is meant: give a path such as {path}, or convert with {hints.arguments('--adapter', last)}"
        return [Problem("several-models", f"holds several adapters: {some_of(candidates)}", str(pick.path), hint)]
    earlier = [save for save in located.everything if save.number is not None and save.number < (pick.number or 0)]
    usual = [set(_candidates(save)) for save in earlier]
    if not usual or pick.tag or not (lost := set.intersection(*usual) - {*(pick.adapters or [DEFAULT_ADAPTER])}):
        return []
    message = f"lacks the adapter {some_of(sorted(lost))}, which the run's earlier checkpoints hold"
    hint = "Choose another checkpoint with --tag, or give the path of the adapter's file that is meant."
    return [Problem("several-models", message, str(pick.path), hint)]


def adapter_notes(located: Located, pick: Save) -> list[str]:
    candidates = _candidates(pick)
    copies = [name for name in pick.adapters if name not in candidates]
    if located.is_model_named or len(candidates) != 1 or not copies:
        return []
    return [f"Took the adapter {candidates[0]}, and not {some_of(copies)}, the trainer's frozen reference."]


def _candidates(save: Save) -> list[str]:
    """The adapters that may have been trained."""
    return [name for name in save.adapters if name not in registry.REFERENCE_ADAPTERS] or list(save.adapters)


def _adapter_in(folder: Location) -> Source | None:
    """A folder with a card, a tokenizer or a trainer's state is an export or a save of its own."""
    name = folder.name
    if name in ("", DEFAULT_ADAPTER) or name.startswith(".") or registry.is_resume_point(name, is_folder=True):
        return None
    with if_readable():  # such as lost+found
        names = set(folder.listing())
        weights = sorted(filter(ADAPTER_FILES.fullmatch, names), reverse=True)  # PEFT prefers safetensors
        rest = names - {*weights, ADAPTER_CONFIG}
        if rest != names and MODEL_CARD not in rest and not any(map(registry.role_of, rest)):
            file = folder / next(iter(weights), ADAPTER_WEIGHTS)
            return Source(layouts.FILES, file, name, folder.parent, adapter=name)
    return None
