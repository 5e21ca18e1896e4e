"""Everything in a run that might be resumed from. Only folders are listed; no checkpoint is opened."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass, replace

from ckpt_cli.core.errors import CkptError, DamagedError, Problem, some_of
from ckpt_cli.core.frameworks.huggingface import checkpoint_number
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts.dcp import holds_dcp_files
from ckpt_cli.core.layouts.deepspeed.tag_files import holds_tag_files, is_tag_file
from ckpt_cli.core.layouts.files import ENTRY_POINTS, NUMBERED_SHARD
from ckpt_cli.core.runs.locate import LATEST_FILES, Kind, Source, locate, read_latest, tags_in
from ckpt_cli.core.runs.names import RESTORE_FILE, RESTORE_FOLDER, STEP_FILE, TRAINER_STATE, Generation, primary_of

# What a framework writes last, or nearly, beside the weights.
CLOSING_FILES = (TRAINER_STATE, "random_states_0.pkl", STEP_FILE)
_COUNTED_FOLDER = re.compile(r"(checkpoint|ckpt|step|iter|epoch)[-_=]?\d+")
_LOOSE_FILE = re.compile(
    r"(?!training_args|optimizer|scheduler|scaler|rng_state|restore_ckpt)(.*\.(pt|pth|pth\.tar|safetensors)|.*model\.bin)"
)
_PASSAGE = re.compile(r"checkpoints|lightning_logs|version_\d+")
_DEEPEST_SEARCH = 3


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
    also: tuple[Location, ...] = ()
    """Other nodes' folders, with more ranks of the same tag."""

    @property
    def tag(self) -> str | None:
        return self.source.name if self.source and self.source.kind is Kind.TAG else None

    @property
    def is_latest(self) -> bool:
        return self.source is not None and self.source.is_latest

    @property
    def number(self) -> int | None:
        """The N of `checkpoint-N`."""
        return checkpoint_number(self.primary) if self.is_wrapped else None


def find_candidates(run: Location, tag: str | None = None) -> list[Candidate]:
    """Empty if `run` is absent or holds nothing yet. `tag` keeps only the tag, folder or file of that name."""
    found = _find(run)
    if tag is None or not found:
        return _with_usual_names(found)
    named = [each for each in _with_usual_names(found) if tag in (each.tag, each.path.name)]
    if not named and "/" in tag:
        named = [_bare(source) for source in locate(run, tag).choices if source.name == tag]
    if not named:
        choices = some_of(dict.fromkeys(each.path.name for each in found), 12)
        raise CkptError("no-such-tag", f"has no tag or checkpoint '{tag}'", run, f"Choose from: {choices}")
    return named


def _find(run: Location) -> list[Candidate]:
    listed = run.describe()
    if listed is not None and not listed.is_folder and (is_tag_file(run.name) or run.name in LATEST_FILES):
        return _find(run.parent)
    if listed is None or not listed.is_folder or _is_checkpoint_name(run.name):
        return _generations_of(run, listed)
    listing = run.listing()
    if holds_tag_files(listing):
        return [each for each in _around_tag(run) if each.source and each.source.location.name == run.name]
    return _in_run(run, listing, 0)


def _around_tag(tag: Location) -> list[Candidate]:
    folder = tag.parent
    listing = folder.listing()
    if _is_checkpoint_name(folder.name) or _is_wrapper(listing):
        return _wrapped(folder, listing, folder.name, Generation.PRIMARY)
    return [_bare(source) for source in _tags(folder, listing)[0]]


def _is_checkpoint_name(name: str) -> bool:
    """A folder of any other name is a run, and `a.old` beside the run `a` is none of our business."""
    primary = primary_of(name)[0]
    return primary == RESTORE_FOLDER or primary.endswith(".ckpt") or checkpoint_number(primary) is not None


def _is_wrapper(listing: dict[str, Listed]) -> bool:
    if any(listed.is_folder and _is_checkpoint_name(name) for name, listed in listing.items()):
        return False  # Trainer leaves its final state in the output folder too
    is_lightning = "checkpoint" in listing and listing["checkpoint"].is_folder and "latest" in listing
    return is_lightning or any(name in listing for name in CLOSING_FILES) or holds_dcp_files(listing)


def _generations_of(path: Location, listed: Listed | None) -> list[Candidate]:
    """One checkpoint, given by name: itself, and its backup and leftovers."""
    found = [] if listed is None else _entry(path, listed, path.name, Generation.PRIMARY)
    with contextlib.suppress(CkptError):  # a parent that is absent, or that we may not list
        for name, other in path.parent.listing().items():
            primary, generation = primary_of(name)
            if primary == path.name and generation is not Generation.PRIMARY:
                found += _entry(path.parent / name, other, primary, generation)
    return found


def _in_run(run: Location, listing: dict[str, Listed], depth: int) -> list[Candidate]:
    if _is_wrapper(listing):
        return _wrapped(run, listing, run.name, Generation.PRIMARY)
    tags, trouble = _tags(run, listing)
    found = [_bare(source) for source in tags]
    if trouble is not None:
        found.append(Candidate(run / Location(trouble.path or "").name, "latest", Generation.PRIMARY, None, trouble))
    rest = {name: each for name, each in listing.items() if name[0] != "." and name not in {tag.name for tag in tags}}

    def take(names: list[str]) -> list[Candidate]:
        return [each for name in names for each in _entry(run / name, rest[name], *primary_of(name))]

    found += take([name for name in rest if _is_resume_point(name, rest[name])])
    if found:
        return found
    # Only now do other names count: beside real checkpoints, a `model.pt` is an export.
    folders = [name for name in rest if rest[name].is_folder]
    for name in filter(_PASSAGE.fullmatch, folders if depth < _DEEPEST_SEARCH else ()):
        found += _in_run(run / name, (run / name).listing(), depth + 1)
    if found:
        return found
    if any((name.endswith(".index.json") and name in ENTRY_POINTS) or NUMBERED_SHARD.fullmatch(name) for name in rest):
        return _wrapped(run, listing, run.name, Generation.PRIMARY)
    saves = [name for name in folders if _is_save_folder(run / name)]
    if len({primary_of(name)[0] for name in saves}) > 1:
        raise CkptError("ambiguous-path", f"holds several runs: {some_of(saves)}", run, "Give the path of one.")
    if len(saves) == 1 and primary_of(saves[0])[1] is Generation.PRIMARY and depth < _DEEPEST_SEARCH:
        return _in_run(run / saves[0], (run / saves[0]).listing(), depth + 1)
    return take(saves or [name for name in rest if name not in folders and _LOOSE_FILE.fullmatch(primary_of(name)[0])])


def _is_resume_point(name: str, listed: Listed) -> bool:
    primary = primary_of(name)[0]
    if listed.is_folder:
        return _is_checkpoint_name(name) or bool(_COUNTED_FOLDER.fullmatch(primary))
    return primary == RESTORE_FILE or primary.endswith(".ckpt")


def _is_save_folder(folder: Location) -> bool:
    try:
        listing = folder.listing()
        return "latest" in listing or _is_wrapper(listing) or bool(tags_in(folder, listing, None))
    except CkptError:  # such as lost+found
        return False


def _tags(folder: Location, listing: dict[str, Listed]) -> tuple[list[Source], Problem | None]:
    """The tags in a save folder, and what is wrong with its `latest`."""
    latest_file, latest = read_latest(folder, listing) or (None, None)
    tags = [tag for tag in tags_in(folder, listing, latest) if not tag.name.startswith(".") or tag.is_latest]
    if latest is None or any(tag.is_latest for tag in tags):
        return tags, None
    located = locate(folder)  # it follows a tag with slashes in it, and has the words for a bad one
    if located.pick is not None:
        return [*tags, located.pick], None
    return tags, located.trouble and replace(located.trouble, path=str(latest_file))


def _bare(tag: Source) -> Candidate:
    primary, generation = primary_of(tag.name)
    if tag.is_latest or generation is Generation.BACKUP:  # a tag may have any name
        primary, generation = tag.name, Generation.PRIMARY
    return Candidate(tag.location, primary, generation, tag)


def _entry(path: Location, listed: Listed, primary: str, generation: Generation) -> list[Candidate]:
    if not listed.is_folder:
        return [Candidate(path, primary, generation, Source(Kind.FILE, path, path.name, path.parent))]
    try:
        listing = path.listing()
    except CkptError as error:
        return [Candidate(path, primary, generation, None, error.problems[0], is_unread=True, is_wrapped=True)]
    if holds_tag_files(listing):
        return [Candidate(path, primary, generation, Source(Kind.TAG, path, path.name, path.parent))]
    return _wrapped(path, listing, primary, generation)


def _wrapped(folder: Location, listing: dict[str, Listed], primary: str, generation: Generation) -> list[Candidate]:
    empty = Candidate(folder, primary, generation, None, is_wrapped=True, names=frozenset(listing))
    try:
        tags, trouble = _tags(folder, listing)
        if any(name in listing for name in CLOSING_FILES):  # they belong to one save: the one that `latest` names
            tags = [tag for tag in tags if tag.is_latest] or tags
        if tags:
            return [replace(empty, source=tag) for tag in tags]
        if exported := next((name for name in ENTRY_POINTS if name in listing), None):
            return [replace(empty, source=Source(Kind.FILE, folder / exported, folder.name, folder), trouble=trouble)]
        return [replace(empty, source=None if trouble else locate(folder).pick, trouble=trouble)]
    except CkptError as error:
        if error.kind == "no-checkpoint":
            message = f"holds no weights: found {some_of(listing) or 'an empty folder'}"
            # Files that we do not know may be some other library's whole checkpoint.
            is_foreign = any(not name.startswith(".") and _is_foreign(name, listing[name]) for name in listing)
            return [replace(empty, trouble=Problem("no-weights", message, str(folder)), is_unread=is_foreign)]
        return [replace(empty, trouble=error.problems[0], is_unread=not isinstance(error, DamagedError))]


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
    return [replace(each, usual_names=frozenset(usual[series(each)])) for each in candidates]
