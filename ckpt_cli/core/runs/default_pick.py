"""Which save a folder means when no `--tag` says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.files import ENTRY_POINTS
from ckpt_cli.core.numbering import numbered, step_in_name
from ckpt_cli.core.runs.folders import several_checkpoints
from ckpt_cli.core.runs.located import Located, pointed_name
from ckpt_cli.core.runs.order import as_named, newest_first, newest_of
from ckpt_cli.core.runs.position import step_beside
from ckpt_cli.core.runs.save import Save, Standing
from ckpt_cli.core.runs.scan import no_checkpoint
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.pointers import Pointer
from ckpt_cli.core.trainers.trainer import Generation


def by_default(located: Located, saves: Sequence[Save], folder: Location) -> Located:
    """The folder itself; else its tags; else the newest of its steps, or its final model; else its only checkpoint."""
    if own := [
        save for save in saves if save.path == folder and save.is_wrapped and save.standing is not Standing.LOOSE
    ]:
        return within(located, own)
    here = [save for save in saves if folder in (save.path, save.home)]
    if tags := [save for save in here if not save.is_wrapped and (save.tag or save.tag_pointer)]:
        return _among_tags(located, tags, here)
    here = [save for save in here if save.generation is Generation.PRIMARY] or here
    return _among_steps(located, here, folder) or _only_one(located, saves, here, folder)


def within(located: Located, saves: Sequence[Save]) -> Located:
    """`saves` are the tags of one folder, or what one trainer's folder holds."""
    first, tags = saves[0], [save for save in saves if save.tag]
    pointer = next((save.tag_pointer for save in saves if save.tag_pointer), None)
    located = replace(located, latest=pointed_name(saves))
    if pointer is not None and pointer.problem is not None:
        if tags or first.source is None:
            return replace(located, trouble=pointer.problem)
        return replace(located, pick=first, warnings=_for_lost_tag(pointer, first.source.location))
    if first.source is None:
        return replace(located, trouble=_trouble_with(first, located.root))
    if pointer is not None or not tags:
        return replace(located, pick=next((save for save in tags if save.is_latest), first))
    if len(tags) > 1:
        return replace(located, rivals=tags)
    return replace(located, pick=first, notes=[f"There is no `latest` file; took the only tag, {first.tag}."])


def _among_tags(located: Located, tags: Sequence[Save], here: Sequence[Save]) -> Located:
    """If only their pointer is left, a model beside it stands in for the tags."""
    exports = [save for save in here if save.is_wrapped or save.path.name in ENTRY_POINTS]
    if exports and not any(save.tag or save.number is not None for save in here):
        return within(located, [replace(_as_loaders_would(exports), tag_pointer=tags[0].tag_pointer)])
    return within(located, tags)


def _among_steps(located: Located, here: Sequence[Save], folder: Location) -> Located | None:
    """None if the folder has neither a series of steps nor a model of its own."""
    exports = [save for save in here if save.path.name in ENTRY_POINTS or (save.path == folder and save.is_wrapped)]
    final = _as_loaders_would(exports) if exports else None
    if steps := [save for save in here if save.number is not None]:
        return replace(_as_pointed(located, steps) or _newest(located, steps), final=final)
    counted = [save for save in here if _is_counted(save)]
    if final is not None:
        return replace(within(located, [final]), counted=counted)
    if pointed := _as_pointed(located, here):
        return pointed
    if counted and all(_is_counted(save) or save.path == folder for save in here):
        return _newest(located, counted)
    return None


def _only_one(located: Located, saves: Sequence[Save], here: Sequence[Save], folder: Location) -> Located:
    """The one checkpoint in the folder, or what the one folder further in means."""
    rest = [save for save in here if not _is_counted(save) and save.path != folder]
    deeper = [save for save in saves if save.path != folder]
    paths = list(dict.fromkeys([save.path for save in rest] or [save.home for save in deeper]))
    names = [str(path).removeprefix(f"{folder}/") for path in paths]
    if len(paths) > 1:
        raise CkptError.of([several_checkpoints(folder, names)])
    if not paths:
        raise CkptError.of([saves[0].trouble or no_checkpoint(folder)])
    located = within(located, rest) if rest else by_default(located, deeper, paths[0])
    return located.noting(f"Took {names[0]}, the only checkpoint in {folder}.")


def _as_pointed(located: Located, saves: Sequence[Save]) -> Located | None:
    pointer = next((save.run_pointer for save in saves if save.run_pointer), None)
    if pointer is None:
        return None
    if pointer.problem is not None:
        return replace(located, trouble=pointer.problem, latest=pointer.target)
    meant = [save for save in saves if save.path.name == pointer.target]
    return within(located, meant).noting(f"Took {pointer.target}, which {pointer.file.name} names.") if meant else None


def _newest(located: Located, steps: Sequence[Save]) -> Located:
    paths = list(dict.fromkeys(save.path for save in steps))
    if len({field.word for save in steps if (field := numbered(save.primary))}) > 1:  # such as steps and epochs
        raise CkptError.of([several_checkpoints(located.root, (path.name for path in paths))])
    main = [save for save in steps if save.standing is not Standing.SECONDARY]
    newest, highest = newest_of(main), newest_first(as_named(main))[0]
    name = newest.path.name
    located = within(located, [save for save in steps if save.path == newest.path])
    if highest.path != newest.path:  # a count may have started anew, or a folder may have been renamed
        message = f"has its highest step in {name}, but {highest.path.name} has a higher number"
        flags = hints.arguments("--tag", name), hints.arguments("--tag", highest.path.name)
        doubt = Problem("newer-checkpoint", message, str(located.root), f"Say which is meant: {flags[0]} or {flags[1]}")
        located = replace(located, warnings=[*located.warnings, doubt])
    return located.noting(
        f"Took {name}, the newest of {len(paths)} checkpoints." if len(paths) > 1 else f"Took {name}."
    )


def _is_counted(save: Save) -> bool:
    return save.is_wrapped and numbered(save.primary) is not None and registry.is_resume_point(save.primary, True)


def _as_loaders_would(exports: Sequence[Save]) -> Save:
    return min(exports, key=lambda save: -1 if save.is_wrapped else ENTRY_POINTS.index(save.path.name))


def _for_lost_tag(pointer: Pointer, weights: Location) -> list[Problem]:
    assert pointer.problem is not None
    message = f"{pointer.problem.message}, so the weights are those of {weights.name} beside it"
    found = [Problem("weights-only", message, str(pointer.file))]
    lost, own = step_in_name(pointer.target), step_beside(weights.parent)
    if lost is not None and own is not None and own < lost:
        message = f"names step {lost:,}, which is lost, and {weights.name} is of step {own:,}"
        hint = "Give that file's path to say that it is meant."
        found.append(Problem("newer-checkpoint", message, str(pointer.file), hint))
    return found


def _trouble_with(save: Save, root: Location) -> Problem:
    """Raises if the path that was given is no save at all, rather than a damaged one."""
    assert save.trouble is not None
    trouble = no_checkpoint(save.path) if save.trouble.kind == "no-weights" else save.trouble
    if save.path == root and (save.is_unread or trouble.kind == "no-checkpoint"):
        raise CkptError.of([trouble])
    return trouble
