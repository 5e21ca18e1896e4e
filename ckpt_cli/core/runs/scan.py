"""Every checkpoint under a path. Only folders are listed; no checkpoint is opened."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from ckpt_cli.core.errors import CkptError, DamagedError, Problem, if_readable, some_of
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.files import entry_point, is_sharded
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.runs.deleted import DELETED_FILE, read_deletion
from ckpt_cli.core.runs.metrics import BEST, metrics_of
from ckpt_cli.core.runs.tags import Latest, named_tag, tags_in, tracker_in
from ckpt_cli.core.trainers.huggingface import checkpoint_number
from ckpt_cli.core.trainers.names import (
    CLOSING_FILES,
    FSDP_MODEL,
    MAIN_ROLES,
    ONE_OF_SEVERAL_MODELS,
    OTHER_ROLES,
    POINTER_FILES,
    RESTORE_FILE,
    RESTORE_FOLDER,
    Generation,
    primary_of,
    tracked_as,
)

Listing = dict[str, Listed]

_BESIDE_TAGS = (*POINTER_FILES, "zero_to_fp32.py", "zero_to_torch.py")
COUNTED_FOLDER = re.compile(r"(checkpoint|ckpt|step|iter|epoch|global_step(?=_))[-_=]?(\d{1,18})")
_WEIGHTS_FILE = re.compile(
    r"(?!\.|training_args|optimizer|scheduler|scaler|rng_state|restore_ckpt).*\.(pt|pth|pth\.tar|safetensors|bin|ckpt)"
)
_COUNTED_FILE = re.compile(r".*(checkpoint|ckpt|step|iter|epoch)[-_=]?\d.*\.(pt|pth|pth\.tar)")
_PASSAGE = re.compile(r"checkpoints|lightning_logs|version_\d+")
# Where the weights lie if their folder has none: verl's hub weights or Megatron files, and torchtitan's hub shards.
_FURTHER_IN = ("huggingface", "model/huggingface", "model/dist_ckpt", "dist_ckpt", "sharded")
_DEEPEST_SEARCH = 3


class Standing(Enum):
    RESUME_POINT = "a tag, or a folder or file under a name that a framework resumes from"
    LOOSE = "a file of weights; beside resume points, it is an export"
    SHADOWED = "another model or tag in a framework's folder, whose state is not this one's alone"


@dataclass(frozen=True)
class Candidate:
    path: Location
    """What a resume is given, and what moves as one: a tag, a file, or a framework's folder."""
    primary: str
    """The name that `path` must have for a resume to find it."""
    generation: Generation
    source: Source | None
    """Its weights. None if they cannot even be found, and then `trouble` says why."""
    trouble: Problem | None = None
    is_unread: bool = False
    """The trouble is not damage."""
    is_wrapped: bool = False
    """`path` is a framework's folder, with files of its own beside the weights."""
    names: frozenset[str] = frozenset()
    """What that folder holds."""
    usual_names: frozenset[str] = frozenset()
    """What the same run's other such folders hold."""
    latest: Latest | None = None
    """The `latest` file among the tags that it is one of."""
    other_models: tuple[Source, ...] = ()
    """Those that were saved with it, as accelerate saves each of its models."""
    standing: Standing = Standing.RESUME_POINT
    is_crowded: bool = False
    """`path` holds other saves too."""
    also: tuple[Location, ...] = ()
    """Other nodes' folders, with more ranks of the same tag."""
    tracker: Latest | None = None
    """What names the newest step of its run, if it lies in a run under such a step's name."""

    @property
    def pointer_folder(self) -> Location | None:
        """Where the `latest` or the tracker lies that may name it."""
        return self.source.save_folder if self.source and self.tag else self.path.parent if self.tracker else None

    @property
    def role(self) -> str | None:
        """Such as "actor", in a save of several models."""
        inner = str(self.source.location).removeprefix(f"{self.path}/").partition("/")[0] if self.source else None
        return inner if self.is_wrapped and inner in (*MAIN_ROLES, *OTHER_ROLES) else None

    @property
    def tag(self) -> str | None:
        return self.source.name if self.source and self.source.is_tag else None

    @property
    def name(self) -> str:
        """What `--tag` takes it by."""
        return self.source.name if self.source and (self.is_crowded or not self.is_wrapped) else self.path.name

    @property
    def own_path(self) -> Location:
        """What holds this save and no other."""
        return self.source.location if self.source and self.is_crowded else self.path

    @property
    def is_latest(self) -> bool:
        return self.source is not None and self.source.is_latest

    @property
    def number(self) -> int | None:
        """The N of `checkpoint-N`."""
        return checkpoint_number(self.primary) if self.is_wrapped else None


def scan(path: Location) -> list[Candidate]:
    """Empty if `path` is absent or holds nothing yet. One checkpoint, given by name, brings in its backups."""
    return [each for each in _under(path) if not _was_deleted(each)]


def _was_deleted(candidate: Candidate) -> bool:
    """A tag's names were not listed, and a store is not asked for each: `prune` works only on disks."""
    is_tag_on_disk = candidate.tag is not None and not candidate.path.is_remote
    may_be = DELETED_FILE in candidate.names or (is_tag_on_disk and (candidate.own_path / DELETED_FILE).is_file())
    deleted = read_deletion(candidate.own_path) if may_be else None
    if deleted is None:
        return False
    # A trainer may have saved there again.
    new = [path.rpartition("/")[2] for path in candidate.own_path.files() if path not in deleted.left]
    return not (registry.layout_in(new) or any(map(_WEIGHTS_FILE.fullmatch, new)))


def _under(path: Location) -> list[Candidate]:
    listed = path.describe()
    if listed is not None and (folder := whole_of(path) if listed.is_folder else folder_meant_by(path)):
        return _under(folder)
    if listed is None or not listed.is_folder:
        return _generations_of(path, listed)
    listing = path.listing()
    if _is_checkpoint_name(path.name) and not any(checkpoint_number(name) is not None for name in listing):
        return _generations_of(path, listed)
    if registry.TAGS.holds(listing):
        return [each for each in around_tag(path) if each.source and each.source.location.name == path.name]
    return _with_usual_names(_in_run(path, listing, 0))


def find_candidates(run: Location, tag: str | None = None) -> list[Candidate]:
    """What might be resumed from. `tag` keeps only the tag, folder or file of that name."""
    found = scan(run)
    # A lone `.bin` is as likely to be a data set.
    loose = [each for each in found if each.standing is Standing.LOOSE and not _is_any_bin(each.primary)]
    found = [each for each in found if each.standing is Standing.RESUME_POINT] or loose
    if found and found[0].trouble and found[0].trouble.kind == "ambiguous-path" and not found[0].is_wrapped:
        raise CkptError.of([found[0].trouble])
    return found if tag is None or not found else named(found, tag, run)


def named(candidates: Sequence[Candidate], tag: str, run: Location) -> list[Candidate]:
    """`tag` may be typed as a shell completes it: with a slash at its end, or as a path."""
    name, place = os.path.normpath(tag), os.path.abspath(tag)

    def is_meant(each: Candidate) -> bool:
        locations = [each.path, *([each.source.location] if each.source else [])]
        names = (each.tag, each.role, each.path.name, each.source.name if each.source else None)
        return name in names or any(not at.is_remote and os.path.abspath(at.path) == place for at in locations)

    if found := [each for each in candidates if tag and is_meant(each)]:
        return found
    if tag and any(each.tag or each.latest for each in candidates) and (deeper := named_tag(run, name)):
        return [_bare(deeper, next((each.latest for each in candidates if each.latest), None))]
    if name.lower() == BEST:
        return _best(candidates, run)
    choices = some_of(dict.fromkeys(name for each in candidates for name in (each.path.name, each.tag) if name), 12)
    raise CkptError("no-such-tag", f"has no tag or checkpoint '{tag}'", run, f"Choose from: {choices}")


def _best(candidates: Sequence[Candidate], run: Location) -> list[Candidate]:
    called = [each.path for each in candidates if each.path.name.lower().partition(".")[0] == BEST]
    best = list(dict.fromkeys(called or metrics_of(candidates).best))
    if len(best) == 1 and (found := [each for each in candidates if each.path == best[0]]):
        return found
    if len(best) > 1:
        raise CkptError("ambiguous-path", f"has several best checkpoints: {some_of(best)}", run, "Name one of them.")
    message = f"its best checkpoint, {best[0].name}, is gone" if best else "its trainer recorded no best checkpoint"
    raise CkptError("no-such-tag", message, run, f"Choose from: {some_of((each.name for each in candidates), 12)}")


def folder_meant_by(file: Location) -> Location | None:
    """One file of a checkpoint that is a folder stands for all of it."""
    folder = file.parent
    if file.name in _BESIDE_TAGS or registry.layout_in([file.name]):
        return folder
    return whole_of(folder) or whole_of(folder.parent)


def whole_of(folder: Location) -> Location | None:
    """The checkpoint that this folder is a part of, such as one rank's."""
    with if_readable():  # a folder that we may not list
        if any(layout.is_inner(folder.name) for layout in registry.LAYOUTS):
            layout = registry.layout_at(folder.parent, folder.parent.listing())
            return folder.parent if layout and layout.is_inner(folder.name) else None
    return None


def around_tag(tag: Location) -> list[Candidate]:
    """A tag and those beside it."""
    folder = tag.parent
    listing = folder.listing()
    if _is_checkpoint_name(folder.name) or _is_wrapper(folder, listing):
        found = _with_usual_names(_wrapped(folder, listing, folder.name, Generation.PRIMARY))
    else:
        tags, latest = tags_in(folder, listing)
        found = [_bare(source, latest) for source in tags]
    return [each for each in found if not _was_deleted(each)]


def _is_any_bin(name: str) -> bool:
    return name.endswith(".bin") and not name.endswith("model.bin")


def _is_checkpoint_name(name: str) -> bool:
    """A folder of any other name is a run, and `a.old` beside the run `a` is none of our business."""
    primary = primary_of(name)[0]
    return primary == RESTORE_FOLDER or primary.endswith(".ckpt") or checkpoint_number(primary) is not None


def is_resume_point(name: str, is_folder: bool) -> bool:
    primary = primary_of(name)[0]
    if is_folder:
        return _is_checkpoint_name(name) or bool(COUNTED_FOLDER.fullmatch(primary))
    return primary == RESTORE_FILE or primary.endswith(".ckpt")


def _is_wrapper(folder: Location, listing: Listing) -> bool:
    is_role = folder.name in (*MAIN_ROLES, *OTHER_ROLES)
    if registry.layout_at(folder, listing) or _roles(folder, listing) or (is_role and _further_in(folder, listing)):
        return True
    if any(listed.is_folder and is_resume_point(name, True) for name, listed in listing.items()):
        return False  # Trainer leaves its final state in the output folder too
    is_lightning = "checkpoint" in listing and listing["checkpoint"].is_folder and "latest" in listing
    return is_lightning or any(name in listing for name in (*CLOSING_FILES, FSDP_MODEL))


def _roles(folder: Location, listing: Listing) -> list[str]:
    """The models of one step, the main one first. Folders of these names that hold tags are runs of their own."""
    names = [name for name in (*MAIN_ROLES, *OTHER_ROLES) if name in listing and listing[name].is_folder]
    if not names or names[0] not in MAIN_ROLES:
        return []
    main, inner = folder / names[0], (folder / names[0]).listing()
    is_step = tracked_as(primary_of(folder.name)[0]) is not None or _is_wrapper(main, inner)
    return names if is_step and not tags_in(main, inner)[0] and not registry.TAGS.holds(inner) else []


def _further_in(folder: Location, listing: Listing) -> list[str]:
    for name in _FURTHER_IN:
        if name.partition("/")[0] in listing and (folder / name).is_folder():
            inner = (folder / name).listing()
            if registry.layout_at(folder / name, inner) or is_sharded(inner) or entry_point(folder / name, inner):
                return [name]
    return []


def _tracked(candidates: list[Candidate], tracker: Latest) -> list[Candidate]:
    def marked(each: Candidate) -> Candidate:
        is_named = each.source and each.path.name == tracker.tag and each.standing is Standing.RESUME_POINT
        source = replace(each.source, is_latest=True) if each.source and is_named else each.source
        return replace(each, source=source, tracker=tracker)

    return [
        marked(each) if each.is_wrapped and not each.tag and tracked_as(each.primary) else each for each in candidates
    ]


def _files(listing: Listing) -> list[str]:
    return [name for name, listed in listing.items() if not listed.is_folder]


def _generations_of(path: Location, listed: Listed | None) -> list[Candidate]:
    found = [] if listed is None else _entry(path, listed, path.name, Generation.PRIMARY)
    with if_readable():  # a parent that is absent, or that we may not list
        for name, other in path.parent.listing().items():
            primary, generation = primary_of(name)
            if primary == path.name and generation is not Generation.PRIMARY:
                found += _entry(path.parent / name, other, primary, generation)
    return _with_usual_names(found)


def _in_run(run: Location, listing: Listing, depth: int) -> list[Candidate]:
    if _is_wrapper(run, listing):
        return _wrapped(run, listing, run.name, Generation.PRIMARY)
    tags, latest = tags_in(run, listing)
    found = [_bare(source, latest) for source in tags]
    if latest is not None and latest.problem is not None:
        found.append(Candidate(latest.file, "latest", Generation.PRIMARY, None, latest.problem, latest=latest))
    rest = {name: each for name, each in listing.items() if name[0] != "." and name not in {tag.name for tag in tags}}

    def take(names: Iterable[str]) -> list[Candidate]:
        return [each for name in names for each in _entry(run / name, rest[name], *primary_of(name))]

    tracker = tracker_in(run, listing)
    points = [name for name in rest if is_resume_point(name, rest[name].is_folder) or name == tracker.tag]
    points.sort(key=by_numbers)
    found += take(points) if tags else _tracked(take(points), tracker)
    if is_sharded(rest):
        loose = [_weights_only(run, listing)]
    else:
        loose = take(
            name for name in _files(rest) if name not in points and _WEIGHTS_FILE.fullmatch(primary_of(name)[0])
        )
    folders = [name for name in rest if rest[name].is_folder]
    for name in filter(_PASSAGE.fullmatch, folders if not found and depth < _DEEPEST_SEARCH else ()):
        found += _in_run(run / name, (run / name).listing(), depth + 1)
    saves = [] if found or is_sharded(rest) else [name for name in folders if _is_save_folder(run / name)]
    # A folder of any name, such as a teacher's, is no more the run than a loop's own files beside it.
    counted = [each.primary for each in loose if saves and _COUNTED_FILE.fullmatch(each.primary)]
    if counted or len({primary_of(name)[0] for name in saves}) > 1:
        message = f"holds several runs: {some_of([*saves, *counted])}"
        problem = Problem("ambiguous-path", message, str(run), "Give the path of one.")
        found = [Candidate(run, run.name, Generation.PRIMARY, None, problem, is_unread=True)]
    elif len(saves) == 1 and primary_of(saves[0])[1] is Generation.PRIMARY and depth < _DEEPEST_SEARCH:
        found = _in_run(run / saves[0], (run / saves[0]).listing(), depth + 1)
    else:
        found += take(saves)
    return [*found, *(replace(each, standing=Standing.LOOSE) for each in loose)]


def _is_save_folder(folder: Location) -> bool:
    with if_readable():  # such as lost+found
        listing = folder.listing()
        has_pointer = "latest" in listing or bool(tracker_in(folder, listing).tag)
        return has_pointer or _is_wrapper(folder, listing) or bool(tags_in(folder, listing)[0])
    return False


def _bare(tag: Source, latest: Latest | None) -> Candidate:
    primary, generation = primary_of(tag.name)
    if tag.is_latest or generation is Generation.BACKUP:  # a tag may have any name
        primary, generation = tag.name, Generation.PRIMARY
    return Candidate(tag.location, primary, generation, tag, latest=latest)


def _entry(path: Location, listed: Listed, primary: str, generation: Generation) -> list[Candidate]:
    if not listed.is_folder:
        return [Candidate(path, primary, generation, Source(registry.FILES, path, path.name, path.parent))]
    try:
        listing = path.listing()
    except CkptError as error:
        return [Candidate(path, primary, generation, None, error.problems[0], is_unread=True, is_wrapped=True)]
    if registry.TAGS.holds(listing):
        return [Candidate(path, primary, generation, Source(registry.TAGS, path, path.name, path.parent))]
    return _wrapped(path, listing, primary, generation)


def _wrapped(folder: Location, listing: Listing, primary: str, generation: Generation) -> list[Candidate]:
    tags, latest = tags_in(folder, listing)
    if tags:
        empty = Candidate(folder, primary, generation, None, is_wrapped=True, names=frozenset(listing), latest=latest)
        # The closing files belong to one save: the one that `latest` names.
        has_owner = any(name in listing for name in CLOSING_FILES) and any(tag.is_latest for tag in tags)
        standings = [Standing.SHADOWED if has_owner and not tag.is_latest else Standing.RESUME_POINT for tag in tags]
        is_crowded = sum(not ONE_OF_SEVERAL_MODELS.fullmatch(tag.name) for tag in tags) > 1
        found = [
            replace(empty, source=tag, standing=each, is_crowded=is_crowded)
            for tag, each in zip(tags, standings, strict=True)
        ]
    else:
        own = replace(_weights_only(folder, listing), primary=primary, generation=generation, latest=latest)
        if latest is not None and latest.problem is not None:
            own = replace(own, trouble=latest.problem, is_unread=False)
        further = (name for name in listing if (match := ONE_OF_SEVERAL_MODELS.fullmatch(name)) and int(match[1] or 0))
        others = []
        for name in (*further, *_roles(folder, listing)[1:]) if own.source else ():
            try:
                others.append(_source_at(folder / name, folder, name))
            except DamagedError as error:
                own = replace(own, trouble=error.problems[0])
        found = [own, *(replace(own, source=other, standing=Standing.SHADOWED) for other in others)]
    models = [
        each.source
        for each in found
        if each.source and (each.role or ONE_OF_SEVERAL_MODELS.fullmatch(each.source.location.name))
    ]
    return [
        replace(each, other_models=tuple(other for other in models if other != each.source))
        if each.source in models
        else each
        for each in found
    ]


def _weights_only(folder: Location, listing: Listing) -> Candidate:
    """A folder without tags: its weights, or why there are none."""
    empty = Candidate(folder, folder.name, Generation.PRIMARY, None, is_wrapped=True, names=frozenset(listing))
    if layout := registry.layout_at(folder, listing):
        return replace(empty, source=Source(layout, folder, folder.name, folder.parent))
    try:
        entry = entry_point(folder, listing)
        inside = [entry] if entry else [name for name in listing if name == FSDP_MODEL or _WEIGHTS_FILE.fullmatch(name)]
        inside = _roles(folder, listing)[:1] or inside or _further_in(folder, listing)
        if len(inside) == 1:
            return replace(empty, source=_source_at(folder / inside[0], folder, folder.name))
    except CkptError as error:
        return replace(empty, trouble=error.problems[0], is_unread=not isinstance(error, DamagedError))
    if inside:
        return replace(empty, trouble=several_checkpoints(folder, inside), is_unread=True)
    # Files that we do not know may be some other library's whole checkpoint.
    is_foreign = any(not name.startswith(".") and _is_foreign(name, listing[name]) for name in listing)
    message = f"holds no weights: found {some_of(listing) or 'an empty folder'}"
    return replace(empty, trouble=Problem("no-weights", message, str(folder)), is_unread=is_foreign)


def several_checkpoints(folder: Location, names: Iterable[str]) -> Problem:
    return Problem(
        "ambiguous-path", f"holds several checkpoints: {some_of(names)}", str(folder), "Give the path of one."
    )


def _source_at(location: Location, save_folder: Location, name: str) -> Source:
    if not location.is_folder():
        return Source(registry.FILES, location, name, save_folder)
    inner = _wrapped(location, location.listing(), location.name, Generation.PRIMARY)[0]
    if inner.source is None:
        assert inner.trouble is not None
        raise DamagedError.of([inner.trouble])
    return inner.source if inner.source.is_tag else replace(inner.source, name=name, save_folder=save_folder)


def _is_foreign(name: str, listed: Listed) -> bool:
    known = (".json", ".txt", ".md", ".py", ".jinja", ".model", ".pt", ".pth", ".bin", ".pkl", ".tmp")
    return name != "checkpoint" and (listed.is_folder or (listed.nbytes > 0 and not name.endswith(known)))


def _with_usual_names(candidates: list[Candidate]) -> list[Candidate]:
    """A file that a save died before writing leaves no trace, except that the other saves have it."""

    def series(candidate: Candidate) -> tuple[Location, str]:
        return candidate.path.parent, re.sub(r"\d+", "", candidate.primary)

    usual: defaultdict[tuple[Location, str], set[str]] = defaultdict(set)
    for each in candidates:
        usual[series(each)] |= each.names
    frozen = {key: frozenset(names) for key, names in usual.items()}
    return [replace(each, usual_names=frozen[series(each)]) for each in candidates]
