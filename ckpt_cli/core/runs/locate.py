"""Works out which checkpoints a path holds, and which of them it means. Opens none of them."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field, replace
from enum import Enum

from ckpt_cli.core.containers.settings import decoded
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, some_of
from ckpt_cli.core.frameworks.huggingface import numbered_folders
from ckpt_cli.core.io.location import COPY_AGAIN, Listed, Location
from ckpt_cli.core.layouts.dcp import holds_dcp_files
from ckpt_cli.core.layouts.deepspeed.tag_files import SWAP_FOLDER, UNIVERSAL_FOLDER, holds_tag_files, is_tag_file
from ckpt_cli.core.layouts.files import ENTRY_POINTS, NUMBERED_SHARD

LATEST_FILES = ("latest", "latest_universal")
_BESIDE_TAGS = (*LATEST_FILES, "zero_to_fp32.py", "zero_to_torch.py")
_WEIGHTS_NAME = re.compile(
    r"(?!\.|training_args|optimizer|scheduler|scaler|rng_state).*\.(safetensors|pt|pth|bin|ckpt)"
)
_LONGEST_TAG = 4096
_DEEPEST_SEARCH = 3


class Kind(Enum):
    TAG = "tag"
    DCP = "dcp"
    FILE = "file"  # a torch or safetensors file, or an index


@dataclass(frozen=True)
class Source:
    kind: Kind
    location: Location
    name: str
    """A tag's name; otherwise that of the file or of its `checkpoint-N`."""
    save_folder: Location
    is_latest: bool = False


@dataclass(frozen=True)
class Located:
    root: Location
    choices: list[Source] = field(default_factory=list)
    """The tags, or the numbered checkpoints, that lie side by side here."""
    pick: Source | None = None
    """None if there is `trouble`, or if only opening the `rivals` can decide."""
    rivals: list[Source] = field(default_factory=list)
    latest: str | None = None
    trouble: Problem | None = None
    notes: list[str] = field(default_factory=list)


def locate(location: Location, tag: str | None = None, as_plain_file: bool = False) -> Located:
    """`as_plain_file` takes a file by itself, even if it is one of a tag's."""
    found = location.describe()
    if found is None:
        hint = (
            None
            if location.is_remote or "/" not in location.path or location.parent.is_folder()
            else ("If it names a model on a hub, download it first (`hf download NAME`) and give the folder.")
        )
        raise CkptError("not-found", "no such file or folder", location, hint)
    folder = location if found.is_folder else None if as_plain_file else _folder_meant_by(location)
    located = _locate_folder(folder, tag, 0) if folder else _only(Kind.FILE, location, location.parent)
    if tag is not None and located.pick is not None and located.pick.kind is not Kind.TAG and located.pick.name != tag:
        raise CkptError("usage", "has no tags to choose from", location, "Leave out --tag.")
    return located


def _only(kind: Kind, location: Location, save_folder: Location) -> Located:
    return Located(location, pick=Source(kind, location, location.name, save_folder))


def _folder_meant_by(file: Location) -> Location | None:
    folder = file.parent
    if is_tag_file(file.name) or file.name in _BESIDE_TAGS or holds_dcp_files([file.name]):
        return folder
    with contextlib.suppress(CkptError):  # a folder that we may not list
        for inner in (folder, folder.parent):
            if inner.name in (UNIVERSAL_FOLDER, SWAP_FOLDER) and holds_tag_files(inner.parent.listing()):
                return inner.parent
    return None


def _locate_folder(folder: Location, tag: str | None, depth: int) -> Located:
    listing = folder.listing()
    if holds_tag_files(listing):
        return _locate_beside(folder, tag)
    if holds_dcp_files(name for name in listing if not listing[name].is_folder):
        return _only(Kind.DCP, folder, folder.parent)
    if (located := _locate_tag(folder, listing, tag)) is not None:
        return located
    folders = [name for name in listing if listing[name].is_folder]
    if numbered := numbered_folders(folders):
        return _locate_numbered(folder, numbered, tag, depth)
    indexes = [name for name in listing if name.endswith((".safetensors.index.json", ".bin.index.json"))]
    if entry := next((name for name in ENTRY_POINTS if name in listing), indexes[0] if len(indexes) == 1 else None):
        return _only(Kind.FILE, folder / entry, folder)
    if shard := next(filter(None, map(NUMBERED_SHARD.fullmatch, listing)), None):
        raise DamagedError("missing-index", f"has shards, but no {shard[1]}{shard[2]}.index.json", folder, COPY_AGAIN)
    inside = [name for name in listing if _WEIGHTS_NAME.fullmatch(name)]
    inside = inside or [name for name in folders if name in ("checkpoints", "pytorch_model_fsdp_0")]
    if len(inside) == 1 and depth < _DEEPEST_SEARCH:
        inner = folder / inside[0]
        located = _locate_folder(inner, tag, depth + 1) if inside[0] in folders else _only(Kind.FILE, inner, folder)
        return replace(located, notes=[f"Took {inside[0]}, the only checkpoint in {folder}.", *located.notes])
    if inside:
        raise CkptError(
            "ambiguous-path", f"holds several checkpoints: {some_of(inside)}", folder, "Give the path of one."
        )
    raise CkptError(
        "no-checkpoint",
        "holds no checkpoint: expected `latest`, a tag folder, `checkpoint-N` or model weights, "
        f"found {some_of(listing) or 'an empty folder'}",
        folder,
        "Give the folder that was passed to `save_checkpoint`, or Trainer's output folder.",
    )


def _locate_beside(tag_folder: Location, tag: str | None) -> Located:
    """A tag folder means itself, but its neighbours are worth listing."""
    save_folder = tag_folder.parent
    own = Source(Kind.TAG, tag_folder, tag_folder.name, save_folder)
    around = None
    with contextlib.suppress(CkptError):
        listing = save_folder.listing()
        if tag is not None or listing.keys() & set(LATEST_FILES):
            around = _locate_tag(save_folder, listing, tag or own.name)
    if tag not in (None, own.name):
        raise CkptError(
            "usage", f"is the folder of the tag {own.name}, not of {tag}", tag_folder, "Give the folder above it."
        )
    return around or Located(save_folder, [own], own)


def read_latest(folder: Location, listing: dict[str, Listed]) -> tuple[Location, str] | None:
    for name in LATEST_FILES:
        if name in listing and not listing[name].is_folder:
            file = (folder / name).open()
            return file.location, decoded(file.read(0, min(file.nbytes, _LONGEST_TAG))).strip().rstrip("/")
    return None


def tags_in(folder: Location, listing: dict[str, Listed], latest: str | None) -> list[Source]:
    tags = []
    for name, listed in listing.items():
        with contextlib.suppress(CkptError):  # such as lost+found
            # A save that died at once leaves its folder empty.
            if listed.is_folder and (
                re.fullmatch(r"global_step\d+", name) or name == latest or holds_tag_files((folder / name).listing())
            ):
                tags.append(Source(Kind.TAG, folder / name, name, folder, name == latest))
    return sorted(
        tags,
        key=lambda tag: [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", tag.name))],
    )


def _locate_tag(folder: Location, listing: dict[str, Listed], tag: str | None) -> Located | None:
    latest_file, latest = read_latest(folder, listing) or (None, None)
    tags = tags_in(folder, listing, latest)
    if latest is None and not tags:
        return None
    located = Located(folder, tags, latest=latest)
    wanted = latest if tag is None else tag
    if wanted is None:
        if len(tags) > 1:
            return replace(located, rivals=tags)
        return replace(located, pick=tags[0], notes=[f"There is no `latest` file; took the only tag, {tags[0].name}."])
    if pick := next((each for each in tags if each.name == wanted), None):
        return replace(located, pick=pick)
    try:
        named = folder.inside(wanted, latest_file or folder) if wanted else None
    except DamagedError as error:
        if tag is not None:
            raise CkptError("usage", f"--tag {tag} is not the name of a folder inside it", folder) from None
        return replace(located, trouble=error.problems[0])
    if named is not None and len(wanted) < 255 and named.is_folder():  # a tag may have slashes in it
        pick = Source(Kind.TAG, named, wanted, folder, wanted == latest)
        return replace(located, pick=pick, choices=[*tags, pick])
    if tag is not None:
        hint = f"Its tags are: {some_of((each.name for each in tags), 12) or 'none'}"
        raise CkptError("no-such-tag", f"has no tag '{tag}'", folder, hint)
    message = (
        f"names the tag '{wanted[:200]}', but there is no such folder"
        if wanted
        else "is empty; expected the name of a tag"
    )
    return replace(located, trouble=Problem("bad-latest", message, str(latest_file)))


def _locate_numbered(folder: Location, names: list[str], tag: str | None, depth: int) -> Located:
    """Trainer's and accelerate's output folders."""
    inner: dict[str, Located] = {}
    for name in names:
        try:
            inner[name] = _locate_folder(folder / name, None, depth + 1) if depth < _DEEPEST_SEARCH else Located(folder)
        except CkptError as error:
            inner[name] = Located(folder / name, trouble=error.problems[0])
        pick = inner[name].pick
        if pick is not None and pick.kind is not Kind.TAG:
            inner[name] = replace(inner[name], pick=replace(pick, name=name), choices=[replace(pick, name=name)])
    choices = [source for located in inner.values() for source in located.choices]
    if tag is None or tag in inner:
        name = tag or names[-1]
        note = (
            []
            if tag
            else [f"Took {name}, the newest of {len(names)} checkpoints." if len(names) > 1 else f"Took {name}."]
        )
        return replace(inner[name], root=folder, choices=choices, notes=[*note, *inner[name].notes])
    named = [source for source in choices if source.name == tag]
    if not named:
        hint = f"Choose from: {some_of(dict.fromkeys([*names, *(each.name for each in choices)]), 12)}"
        raise CkptError("no-such-tag", f"has no tag or checkpoint '{tag}'", folder, hint)
    return Located(folder, choices, named[-1], notes=[f"Took {named[-1].location}."])
