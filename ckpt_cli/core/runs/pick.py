"""Which of the saves under a path is meant, for the commands that read one. `choose` does it for a resume."""

from __future__ import annotations

import os
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, Problem, if_readable, some_of
from ckpt_cli.core.io.hub import as_id
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry as layouts
from ckpt_cli.core.layouts.sources import file_source, tag_source
from ckpt_cli.core.runs import scan
from ckpt_cli.core.runs.adapters import adapter_at, adapter_doubts
from ckpt_cli.core.runs.default_pick import by_default, within
from ckpt_cli.core.runs.located import Located, pointed_name
from ckpt_cli.core.runs.order import as_named, newest_first
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.tag_flag import named
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.registry import OTHER_MODELS
from ckpt_cli.core.trainers.trainer import Generation


def locate(path: Location, tag: str | None = None, as_plain_file: bool = False) -> Located:
    """`as_plain_file` takes a file by itself, even if it is one of a tag's."""
    folder = _folder_meant_by(path, as_plain_file)
    if adapter := adapter_at(path):
        return _itself(Located(path, Save.of(adapter), is_named=True, is_model_named=True), tag)
    if folder is None:
        return _itself(Located(path, Save.of(file_source(path)), is_named=True), tag)
    if layouts.TAGS.holds(folder.listing()):
        return _tag_itself(folder, tag)
    # The backups of a save that is given by name are for a resume.
    everything = [save for save in scan.scan(folder) if save.path.parent != folder.parent or _is_in(save, folder)]
    if not everything:
        raise CkptError.of([scan.no_checkpoint(folder)])
    located = Located(folder, everything=everything)
    if tag is None:
        return by_default(located, everything, folder)
    if len(everything) == 1 and not located.choices and not everything[0].tag_pointer:
        return _itself(by_default(located, everything, folder), tag)
    return _by_tag(located, tag)


def surprises(located: Located, pick: Save, checkpoint: Checkpoint) -> list[Problem]:
    """Refusals where the pick may not be the one that the user has in mind."""
    found, source = adapter_doubts(located, pick), pick.source
    assert source is not None
    # A model that this save has lost may be the one that is meant.
    usual = pick.usual_names.intersection(OTHER_MODELS) if pick.role else frozenset()
    if (pick.other_models or usual) and not (located.is_model_named or pick.is_default_model or pick.adapters):
        models = sorted(usual.union(replace(pick, source=each).role or each.location.name for each in pick.sources))
        models.sort(key=lambda name: name != pick.role)
        hint = f"Say which is meant, as with {hints.arguments('--tag', models[0])}"
        found.append(Problem("several-models", f"holds several models: {some_of(models)}", str(pick.path), hint))
    step = checkpoint.step if pick.tag else None
    newer = [save for save in located.everything if step is not None and (save.number or 0) > step]
    if newer and not located.is_named and pick.number is None:
        name = newest_first(as_named(newer))[0].path.name
        message = f"has its own save, {source.name}, of step {step:,}, and {name} is newer"
        hint = f"Say which is meant: {hints.arguments('--tag', name)} or {hints.arguments('--tag', source.name)}"
        found.append(Problem("newer-checkpoint", message, str(located.root), hint))
    return found


def other_roles(located: Located, pick: Save) -> list[str]:
    """Nearly everyone wants the actor, so the critic gets a note, and no warning."""
    others = [save.role for save in located.everything if save.path == pick.path and save.source in pick.other_models]
    if not pick.role or not others or located.is_model_named:
        return []
    return [f"Took the {pick.role}. The step also holds the {some_of(others)}, in {pick.path / (others[0] or '')}."]


def _folder_meant_by(path: Location, as_plain_file: bool) -> Location | None:
    """None for a file that stands for itself."""
    listed = path.describe()
    if listed is None:
        hint = "If it is a model's id, hf://ID reads it from the hub, and `hf download ID` puts it in the local cache."
        is_like_an_id = as_id(path) and not path.parent.is_folder()
        raise CkptError("not-found", "no such file or folder", path, hint if is_like_an_id else None)
    if as_plain_file:
        return path if listed.is_folder else None
    return (scan.whole_of(path) or path) if listed.is_folder else scan.folder_meant_by(path)


def _by_tag(located: Located, tag: str) -> Located:
    """A name that several folders hold, such as `critic`, means that of the folder which the run's pointer names."""
    meant = named(located.everything, tag, located.root)
    pointed = (save for save in meant if save.run_pointer and save.run_pointer.target == save.path.name)
    path = next(pointed, meant[-1]).path
    meant = [save for save in meant if save.path == path]
    first = meant[0]
    # The name of a trainer's folder means what that folder means by itself.
    is_folders_name = first.is_wrapped and (len(meant) > 1 or first.tag != os.path.basename(os.path.normpath(tag)))
    if first.role == os.path.normpath(tag) and not first.is_default_model:
        is_folders_name = False
    doubts = _lost_from_newest(located, first, first.role) if first.role == os.path.normpath(tag) else []
    if is_folders_name or first.source is None:
        located = within(located, meant)
    else:
        located = replace(located, pick=first)
        if first.is_wrapped and path != located.root:
            located = located.noting(f"Took {first.source.location}.")
    return replace(
        located,
        warnings=[*located.warnings, *doubts],
        is_named=True,
        is_model_named=not is_folders_name,
        everything=list(dict.fromkeys([*located.everything, *meant])),
        latest=pointed_name(meant),
    )


def _lost_from_newest(located: Located, found: Save, model: str) -> list[Problem]:
    """A model's name says nothing of the step, so an older step's model must not stand in for a lost one."""
    steps = [save for save in located.everything if save.home == found.home and save.generation is Generation.PRIMARY]
    counted = newest_first(as_named(save for save in steps if save.is_wrapped and save.named_position.step is not None))
    newest = (found.run_pointer and found.run_pointer.target) or (counted[0].path.name if counted else None)
    if newest in (None, found.path.name):
        return []
    message = f"has no whole {model} in {newest}, and the last one is in {found.path.name}"
    hint = f"If that one is meant, give its path in place of the run and --tag: {hints.arguments(found.path / model)}"
    return [Problem("newer-checkpoint", message, str(located.root), hint)]


def _is_in(save: Save, folder: Location) -> bool:
    return save.path == folder or folder.parent == folder or folder.name != save.primary


def _itself(located: Located, tag: str | None) -> Located:
    source = located.source
    if tag is not None and source is not None and os.path.normpath(tag) not in (source.name, source.location.name):
        raise CkptError("usage", "has no tags to choose from", located.root, "Leave out --tag.")
    return located


def _tag_itself(folder: Location, tag: str | None) -> Located:
    """A tag folder means itself, but its neighbours are worth listing. `zero_to_fp32` calls it the tag ""."""
    if tag and os.path.basename(os.path.normpath(tag)) != folder.name:
        message = f"is the folder of the tag {folder.name}, not of {tag}"
        raise CkptError("usage", message, folder, "Give the folder above it.")
    around: list[Save] = []
    with if_readable():  # a folder that we may not list
        around = scan.around_tag(folder)
    pick = next((save for save in around if save.tag == folder.name), Save.of(tag_source(folder)))
    return Located(
        folder.parent,
        pick,
        latest=pointed_name(around),
        everything=around if pick.tag_pointer else [pick],
        is_named=True,
        is_model_named=True,
    )
