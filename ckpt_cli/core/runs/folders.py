"""What one file or folder of a run holds: a save, several tags, or why no weights are found."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ckpt_cli.core.adapters.config import ADAPTER_CONFIG
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, some_of
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts import registry as layouts
from ckpt_cli.core.layouts.files import ADAPTER_FILES, entry_point, is_sharded
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.sources import file_source, tag_source
from ckpt_cli.core.runs.adapters import MODEL_CARD, is_trainers, named_adapters, with_adapters
from ckpt_cli.core.runs.save import Save, Standing
from ckpt_cli.core.table.optimizer_state import is_named_as_training_state
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.pointers import Pointer
from ckpt_cli.core.trainers.registry import TAGGED, primary_of
from ckpt_cli.core.trainers.trainer import FileRole, Generation, Trainer

Listing = Mapping[str, Listed]

_WEIGHTS_SUFFIX = re.compile(r".*\.(pt|pth|pth\.tar|safetensors|bin|ckpt)")
_KNOWN_SUFFIXES = (".json", ".txt", ".md", ".py", ".jinja", ".model", ".pt", ".pth", ".bin", ".tmp")


def may_be_weights(name: str, trainers: Iterable[Trainer]) -> bool:
    return bool(_WEIGHTS_SUFFIX.fullmatch(name)) and not any(each.rules_out_weights(name) for each in trainers)


def is_one_save(folder: Location, listing: Listing) -> bool:
    """Whether what a folder holds shows it to be one save, and not a run."""
    if layouts.layout_at(folder, listing) or _model_folders(folder, listing) or registry.inner_save(listing):
        return True
    if folder.name in (*registry.MAIN_MODELS, *registry.OTHER_MODELS) and _weights_folders(folder, listing):
        return True
    if any(listed.is_folder and registry.is_resume_point(name, True) for name, listed in listing.items()):
        return False  # a trainer may leave its final state in the output folder too
    return any(each.is_one_save(folder, listing) for each in registry.TRAINERS)


def saves_at(path: Location, listed: Listed, primary: str, generation: Generation) -> list[Save]:
    if not listed.is_folder:
        return [Save(path, primary, generation, file_source(path))]
    try:
        listing = path.listing()
    except CkptError as error:
        return [Save(path, primary, generation, None, error.problems[0], is_unread=True, is_wrapped=True)]
    if layouts.TAGS.holds(listing):
        return [Save(path, primary, generation, tag_source(path))]
    return saves_in_folder(path, listing, primary, generation)


def bare_tag(tag: Source, pointer: Pointer | None) -> Save:
    """A tag with no trainer's folder around it."""
    primary, generation = primary_of(tag.name)
    if tag.is_latest or generation is Generation.BACKUP:  # a tag may have any name
        primary, generation = tag.name, Generation.PRIMARY
    return Save(tag.location, primary, generation, tag, tag_pointer=pointer)


def saves_in_folder(
    folder: Location, listing: Listing, primary: str | None = None, generation: Generation = Generation.PRIMARY
) -> list[Save]:
    """One for each tag or model in a trainer's folder."""
    tags, pointer = TAGGED.tags_in(folder, listing)
    names = registry.inner_names(folder, listing).union(listing)
    empty = Save(folder, primary or folder.name, generation, None, is_wrapped=True, names=names, tag_pointer=pointer)
    saves = _tags_of(empty, tags) if tags else _models_of(empty, listing)
    models = [save.source for save in saves if save.source and (save.role or _is_numbered_model(save.source))]
    return [
        replace(save, other_models=tuple(other for other in models if other != save.source))
        if save.source in models
        else save
        for save in saves
    ]


def model_folder(folder: Location, listing: Listing) -> Save:
    """A folder that is taken for one model, whatever else it holds."""
    empty = Save(folder, folder.name, Generation.PRIMARY, None, is_wrapped=True, names=frozenset(listing))
    return _with_weights(empty, listing)


def adapters_beside(folder: Location, listing: Listing) -> list[Source]:
    """The named adapters of a folder that PEFT saved into. An adapter inside a whole model's folder is an export."""
    if is_sharded(listing):
        return []
    if entry := entry_point(folder, listing):
        is_pefts = bool(ADAPTER_FILES.fullmatch(entry))
    elif ADAPTER_CONFIG in listing:  # "default" has lost its weights, and no other adapter may pass for it
        is_pefts = False
    else:
        trainers = registry.claiming(folder.name, True, listing)
        has_weights = any(may_be_weights(name, trainers) for name in listing)
        is_pefts = MODEL_CARD in listing or (is_trainers(listing) and not has_weights)
    named = named_adapters(folder, listing) if is_pefts else []
    # An adapter may be called "policy" or "actor", as a model's folder is.
    return named if named and {each.adapter for each in named} >= {*_model_folders(folder, listing)} else []


def several_checkpoints(folder: Location, names: Iterable[str]) -> Problem:
    message = f"holds several checkpoints: {some_of(names)}"
    return Problem("ambiguous-path", message, str(folder), "Give the path of one.")


def _is_numbered_model(source: Source) -> bool:
    return registry.model_number(source.location.name) is not None


def _tags_of(empty: Save, tags: Sequence[Source]) -> list[Save]:
    # The closing files belong to one save: the one that the pointer names.
    has_owner = bool(empty.holding(FileRole.CLOSING)) and any(tag.is_latest for tag in tags)
    shares_folder = sum(registry.model_number(tag.name) is None for tag in tags) > 1
    saves = []
    for tag in tags:
        standing = Standing.SECONDARY if has_owner and not tag.is_latest else Standing.RESUME_POINT
        saves.append(replace(empty, source=tag, standing=standing, shares_folder=shares_folder))
    return saves


def _models_of(empty: Save, listing: Listing) -> list[Save]:
    """A folder without tags: the main model, and then the others."""
    folder, main = empty.path, _with_weights(empty, listing)
    if empty.tag_pointer is not None and empty.tag_pointer.problem is not None:
        main = replace(main, trouble=empty.tag_pointer.problem, is_unread=False)
    if main.source is None or main.adapters:
        return [main]
    others = []
    for name in (*filter(registry.model_number, listing), *_model_folders(folder, listing)[1:]):
        try:
            others.append(_source_at(folder / name, folder, name))
        except DamagedError as error:
            main = replace(main, trouble=error.problems[0])
    return [main, *(replace(main, source=other, standing=Standing.SECONDARY) for other in others)]


def _with_weights(empty: Save, listing: Listing) -> Save:
    """The save with its main model and its adapters, or with why there are none."""
    folder = empty.path
    if layout := layouts.layout_at(folder, listing):
        return replace(empty, source=Source(layout, folder, folder.name, folder.parent))
    try:
        if adapters := adapters_beside(folder, listing):
            default = entry_point(folder, listing)
            source = _source_at(folder / default, folder, folder.name) if default else None
            return with_adapters(replace(empty, source=source), adapters)
        places = _places_of_weights(empty, listing)
        if len(places) == 1:
            return replace(empty, source=_source_at(folder / places[0], folder, folder.name))
    except CkptError as error:
        return replace(empty, trouble=error.problems[0], is_unread=not isinstance(error, DamagedError))
    if places:
        return replace(empty, trouble=several_checkpoints(folder, places), is_unread=True)
    # Files that we do not know may be some other library's whole checkpoint.
    is_foreign = any(_is_foreign(empty, name, listed) for name, listed in listing.items())
    message = f"holds no weights: found {some_of(listing) or 'an empty folder'}"
    return replace(empty, trouble=Problem("no-weights", message, str(folder)), is_unread=is_foreign)


def _places_of_weights(save: Save, listing: Listing) -> list[str]:
    """By the surest sign that the folder gives."""
    entry = entry_point(save.path, listing)
    if models := _model_folders(save.path, listing):
        return models[:1]
    if entry:
        return [entry]
    if named := [name for name in listing if any(name in each.weights_names for each in save.trainers)]:
        return named
    if inner := registry.inner_save(listing):
        return [inner]
    files = [name for name in listing if may_be_weights(name, save.trainers)]
    known = _weights_folders(save.path, listing)
    if any(trainer.is_marked(listing) for trainer in save.trainers):
        return known or files
    return files or known or _checkpoints_below(save, listing)


def _checkpoints_below(save: Save, listing: Listing) -> list[str]:
    """For a trainer that is not known: the folders of a step that are checkpoints, and no optimizer's."""
    found = []
    for name, listed in listing.items():
        is_known = name in registry.OTHER_MODELS or any(name in trainer.own_folders for trainer in save.trainers)
        if listed.is_folder and not (is_known or name.startswith(".") or is_named_as_training_state(name)):
            inner = (save.path / name).listing()
            if layouts.layout_at(save.path / name, inner) or is_sharded(inner) or entry_point(save.path / name, inner):
                found.append(name)
    return found


def _model_folders(folder: Location, listing: Listing) -> list[str]:
    """The models of one step, the main one first. Folders of these names that hold tags are runs of their own."""
    known = (*registry.MAIN_MODELS, *registry.OTHER_MODELS)
    names = [name for name in known if name in listing and listing[name].is_folder]
    if not names or names[0] not in registry.MAIN_MODELS:
        return []
    main, inner = folder / names[0], (folder / names[0]).listing()
    name = primary_of(folder.name)[0]
    is_step = any(each.holds_models(name, listing) for each in registry.TRAINERS)
    if not is_step and any(names[0] in each.main_models and each.has_default_model for each in registry.TRAINERS):
        is_step = registry.can_be_pointed_at(name) or is_one_save(main, inner)
    return names if is_step and not TAGGED.tags_in(main, inner)[0] and not layouts.TAGS.holds(inner) else []


def _weights_folders(folder: Location, listing: Listing) -> list[str]:
    """The first folder further in that holds weights, if one does."""
    for name in registry.WEIGHTS_FOLDERS:
        if name.partition("/")[0] in listing and (folder / name).is_folder():
            inner = (folder / name).listing()
            if layouts.layout_at(folder / name, inner) or is_sharded(inner) or entry_point(folder / name, inner):
                return [name]
    return []


def _source_at(location: Location, save_folder: Location, name: str) -> Source:
    if not location.is_folder():
        return Source(layouts.FILES, location, name, save_folder)
    inner = saves_in_folder(location, location.listing())[0]
    if inner.source is None:
        assert inner.trouble is not None
        raise DamagedError.of([inner.trouble])
    if inner.source.adapter:  # its config is not found from further out
        return replace(inner.source, adapter=None, save_folder=inner.source.location.parent)
    return inner.source if inner.source.is_tag else replace(inner.source, name=name, save_folder=save_folder)


def _is_foreign(save: Save, name: str, listed: Listed) -> bool:
    if name.startswith(".") or name in registry.TAG_NAMES:
        return False
    if listed.is_folder:
        return not any(name in trainer.own_folders for trainer in save.trainers)
    return listed.nbytes > 0 and not name.endswith(_KNOWN_SUFFIXES) and save.file_role(name) is None
