"""Every save under a path. Only folders are listed; no checkpoint is opened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckpt_cli.core.errors import CkptError, Problem, if_readable, some_of
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts import registry as layouts
from ckpt_cli.core.layouts.files import ADAPTER_FILES, is_sharded
from ckpt_cli.core.numbering import epoch_in_name, step_in_name, without_numbers
from ckpt_cli.core.runs.deleted import DELETED_FILE, read_deletion
from ckpt_cli.core.runs.folders import (
    Listing,
    adapters_beside,
    bare_tag,
    is_one_save,
    may_be_weights,
    model_folder,
    saves_at,
    saves_in_folder,
)
from ckpt_cli.core.runs.save import Save, Standing
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.pointers import Pointer
from ckpt_cli.core.trainers.registry import TAGGED, primary_of
from ckpt_cli.core.trainers.trainer import Generation

_DEEPEST_SEARCH = 3
_TORCH_SUFFIXES = (".pt", ".pth", ".pth.tar")


def scan(path: Location) -> list[Save]:
    """Empty if `path` is absent or holds nothing yet. One save, given by name, brings in its backups."""
    return [save for save in _under(path) if not _was_deleted(save) and not _is_rotated_away(save)]


def resume_points(run: Location) -> list[Save]:
    """What might be resumed from. Plain files of weights count only where there is nothing else."""
    found = scan(run)
    loose = [save for save in found if save.standing is Standing.LOOSE and not _may_be_data(save.primary)]
    found = [save for save in found if save.standing is Standing.RESUME_POINT] or loose
    if found and found[0].trouble and found[0].trouble.kind == "ambiguous-path" and not found[0].is_wrapped:
        raise CkptError.of([found[0].trouble])
    return found


def no_checkpoint(path: Location) -> Problem:
    if not path.is_folder():
        return Problem("not-found", "no such file or folder", str(path))
    message = (
        "holds no checkpoint: expected `latest`, a tag folder, `checkpoint-N` or model weights, "
        f"found {some_of(path.listing()) or 'an empty folder'}"
    )
    hint = "Give the folder that the run saves to: that of `save_checkpoint`, or the trainer's. Or name one save."
    return Problem("no-checkpoint", message, str(path), hint)


def folder_meant_by(file: Location) -> Location | None:
    """One file of a checkpoint that is a folder stands for all of it."""
    folder = file.parent
    if file.name in (*registry.POINTER_FILES, *registry.RUN_FILES) or layouts.layout_in([file.name]):
        return folder
    return whole_of(folder) or whole_of(folder.parent)


def whole_of(folder: Location) -> Location | None:
    """The checkpoint that this folder is a part of, such as one rank's."""
    with if_readable():  # a folder that we may not list
        if any(layout.is_inner(folder.name) for layout in layouts.LAYOUTS):
            layout = layouts.layout_at(folder.parent, folder.parent.listing())
            return folder.parent if layout and layout.is_inner(folder.name) else None
    return None


def around_tag(tag: Location) -> list[Save]:
    """A tag and those beside it."""
    folder = tag.parent
    listing = folder.listing()
    if registry.is_save_name(folder.name) or is_one_save(folder, listing):
        found = _with_usual_names(saves_in_folder(folder, listing))
    else:
        tags, pointer = TAGGED.tags_in(folder, listing)
        found = [bare_tag(source, pointer) for source in tags]
    return [save for save in found if not _was_deleted(save)]


def _under(path: Location) -> list[Save]:
    listed = path.describe()
    if listed is not None and (folder := whole_of(path) if listed.is_folder else folder_meant_by(path)):
        return _under(folder)
    if listed is None or not listed.is_folder:
        return _generations_of(path, listed)
    listing = path.listing()
    if registry.is_save_name(path.name) and all(registry.save_number(name) is None for name in listing):
        return _generations_of(path, listed)
    if layouts.TAGS.holds(listing):
        return [save for save in around_tag(path) if save.source and save.source.location.name == path.name]
    return _with_usual_names(_in_run(path, listing, 0))


def _generations_of(path: Location, listed: Listed | None) -> list[Save]:
    found = [] if listed is None else saves_at(path, listed, path.name, Generation.PRIMARY)
    with if_readable():  # a parent that is absent, or that we may not list
        for name, other in path.parent.listing().items():
            primary, generation = primary_of(name)
            if primary == path.name and generation is not Generation.PRIMARY:
                found += saves_at(path.parent / name, other, primary, generation)
    return _with_usual_names(found)


def _in_run(run: Location, listing: Listing, depth: int) -> list[Save]:
    if is_one_save(run, listing):
        return saves_in_folder(run, listing)
    tags, tag_pointer = TAGGED.tags_in(run, listing)
    found = [bare_tag(source, tag_pointer) for source in tags]
    if tag_pointer is not None and tag_pointer.problem is not None:
        file = tag_pointer.file
        found.append(Save(file, file.name, Generation.PRIMARY, None, tag_pointer.problem, tag_pointer=tag_pointer))
    tag_names = {tag.name for tag in tags}
    rest = {name: listed for name, listed in listing.items() if name[0] != "." and name not in tag_names}
    pointer = registry.run_pointer_in(run, listing)
    steps = {name for name in rest if registry.is_resume_point(name, rest[name].is_folder)}
    if pointer is not None and pointer.target in rest:
        steps.add(pointer.target)
    for save in _entries(run, rest, sorted(sorted(steps), key=by_numbers)):
        found.append(save if tags else _as_step_of(run, pointer, save))
    loose = _loose_weights(run, listing, [name for name in rest if name not in steps])
    if not found:
        found = _in_passages(run, rest, depth)
    if not found and not is_sharded(rest):
        found = _in_other_folders(run, rest, loose, depth)
    return [*found, *_with_final_adapters(run, listing, found, loose)]


def _with_final_adapters(run: Location, listing: Listing, steps: Sequence[Save], loose: list[Save]) -> list[Save]:
    """`loose`, with the folder's own adapters as one save. One that no step has is an export, and not the run's."""
    usual = {name for save in steps for name in save.names}
    own = {name: listed for name, listed in listing.items() if not listed.is_folder or not steps or name in usual}
    others = [save for save in loose if not ADAPTER_FILES.fullmatch(save.path.name)]
    if (loose and others == loose) or not adapters_beside(run, own):
        return loose
    return [replace(model_folder(run, own), standing=Standing.LOOSE), *others]


def _entries(run: Location, listing: Listing, names: Iterable[str]) -> list[Save]:
    return [save for name in names for save in saves_at(run / name, listing[name], *primary_of(name))]


def _as_step_of(run: Location, pointer: Pointer | None, save: Save) -> Save:
    if not save.is_wrapped or save.tag or not registry.can_be_pointed_at(save.primary):
        return save
    source = save.source
    if source and pointer and save.path.name == pointer.target and save.standing is Standing.RESUME_POINT:
        source = replace(source, is_latest=True)
    return replace(save, source=source, run=run, run_pointer=pointer)


def _loose_weights(run: Location, listing: Listing, names: Sequence[str]) -> list[Save]:
    """`names` are those of the run's entries that are no resume points."""
    if is_sharded(names):
        found = [model_folder(run, listing)]
    else:
        trainers = registry.claiming("", True, listing)
        files = (name for name in names if not listing[name].is_folder)
        found = _entries(run, listing, (name for name in files if may_be_weights(primary_of(name)[0], trainers)))
    return [replace(save, standing=Standing.LOOSE) for save in found]


def _in_passages(run: Location, listing: Listing, depth: int) -> list[Save]:
    if depth >= _DEEPEST_SEARCH:
        return []
    found = []
    for name, listed in listing.items():
        if listed.is_folder and any(trainer.is_passage(name) for trainer in registry.TRAINERS):
            found += _in_run(run / name, (run / name).listing(), depth + 1)
    return found


def _in_other_folders(run: Location, listing: Listing, loose: Sequence[Save], depth: int) -> list[Save]:
    """A folder of any name that holds saves is the run, unless it has a rival."""
    folders = [name for name, listed in listing.items() if listed.is_folder and _holds_saves(run / name)]
    if not folders:
        return []
    # Such a folder may be a teacher's, and is no more the run than a loop's own files beside it.
    counted = [save.primary for save in loose if _is_counted_file(save.primary)]
    if counted or len({primary_of(name)[0] for name in folders}) > 1:
        message = f"holds several runs: {some_of([*folders, *counted])}"
        problem = Problem("ambiguous-path", message, str(run), "Give the path of one.")
        return [Save(run, run.name, Generation.PRIMARY, None, problem, is_unread=True)]
    if len(folders) == 1 and primary_of(folders[0])[1] is Generation.PRIMARY and depth < _DEEPEST_SEARCH:
        return _in_run(run / folders[0], (run / folders[0]).listing(), depth + 1)
    return _entries(run, listing, folders)


def _holds_saves(folder: Location) -> bool:
    with if_readable():  # such as lost+found
        listing = folder.listing()
        if any(name in listing for name in TAGGED.tag_pointers):
            return True
        if (pointer := registry.run_pointer_in(folder, listing)) and pointer.target:
            return True
        return is_one_save(folder, listing) or bool(TAGGED.tags_in(folder, listing)[0])
    return False


def _is_counted_file(name: str) -> bool:
    return name.endswith(_TORCH_SUFFIXES) and (step_in_name(name), epoch_in_name(name)) != (None, None)


def _may_be_data(name: str) -> bool:
    """A lone `.bin` is as likely to be a data set."""
    return name.endswith(".bin") and not name.endswith("model.bin")


def _with_usual_names(saves: list[Save]) -> list[Save]:
    def series(save: Save) -> tuple[Location, str]:
        return save.path.parent, without_numbers(save.primary)

    usual: defaultdict[tuple[Location, str], set[str]] = defaultdict(set)
    for save in saves:
        usual[series(save)] |= save.names
    frozen = {key: frozenset(names) for key, names in usual.items()}
    return [replace(save, usual_names=frozen[series(save)]) for save in saves]


def _is_rotated_away(save: Save) -> bool:
    """A step that the run's pointer names is lost, whatever is left of it."""
    is_named = save.run_pointer is not None and save.run_pointer.target == save.path.name
    return not is_named and any(trainer.is_rotated_away(save.names) for trainer in save.trainers)


def _was_deleted(save: Save) -> bool:
    """A tag's names were not listed, and a store is not asked for each: `prune` works only on disks."""
    is_tag_on_disk = save.tag is not None and not save.path.is_remote
    may_be = DELETED_FILE in save.names or (is_tag_on_disk and (save.own_path / DELETED_FILE).is_file())
    deleted = read_deletion(save.own_path) if may_be else None
    if deleted is None:
        return False
    # A trainer may have saved there again.
    new = [path.rpartition("/")[2] for path in save.own_path.files() if path not in deleted.left]
    return not (layouts.layout_in(new) or any(may_be_weights(name, save.trainers) for name in new))
