"""DeepSpeed's own saves: tags side by side, and a `latest` file that names one. Other trainers put a folder around."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ckpt_cli.core.errors import CkptError, DamagedError, Problem, if_readable
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.pointers import Pointer, read_pointer
from ckpt_cli.core.trainers.trainer import FileRole, Trainer

LATEST = "latest"
_LATEST_UNIVERSAL = "latest_universal"
_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")
_LONGEST_TAG = 255


class DeepSpeedEngine(Trainer):
    name = "deepspeed"
    title = "DeepSpeed"
    tag_pointers = (LATEST, _LATEST_UNIVERSAL)
    run_files = _SCRIPTS
    files: ClassVar = {LATEST: FileRole.POINTER, rf"{_LATEST_UNIVERSAL}|zero_to_(fp32|torch)\.py": FileRole.COPIED}

    def claims(self, name: str, is_folder: bool, names: Collection[str], role: str | None) -> bool:
        return any(each in names for each in (*self.tag_pointers, *_SCRIPTS))

    def is_conversion(self, name: str) -> bool:
        return name.endswith("universal")

    def expects_scheduler(self, table: Checkpoint, usual_names: Collection[str]) -> bool:
        return bool(_setting(table, "scheduler"))

    def settings(self, table: Checkpoint) -> list[Any]:
        return [_setting(table, "optimizer")]

    def pointer_for(self, table: Checkpoint) -> str:
        """The name of the file that must name this table's tag."""
        return _LATEST_UNIVERSAL if table.layout == "universal" else LATEST

    def tags_in(self, folder: Location, listing: Mapping[str, Listed]) -> tuple[list[Source], Pointer | None]:
        """The tags in the order of their numbers, and the file that names one of them."""
        file = next((name for name in self.tag_pointers if name in listing and not listing[name].is_folder), None)
        latest = None if file is None else read_pointer(folder / file)
        wanted = latest.target if latest else None
        names = []
        for name, listed in listing.items():
            with if_readable():  # such as lost+found
                if listed.is_folder and (name == wanted or _is_tag(folder / name)):
                    names.append(name)
        names.sort(key=by_numbers)
        tags = [Source(registry.TAGS, folder / name, name, folder, name == wanted) for name in names]
        if latest is None or latest.problem is not None or wanted in names:
            return tags, latest
        try:
            if wanted and (deeper := _below(folder, wanted, latest.file)):
                return [*tags, replace(deeper, is_latest=True)], latest
            message = f"names the tag '{latest.target[:200]}', but there is no such folder"
            problem = Problem(
                "bad-latest", message if wanted else "is empty; expected the name of a tag", str(latest.file)
            )
        except DamagedError as error:
            problem = error.problems[0]
        return tags, replace(latest, problem=problem)

    def named_tag(self, folder: Location, name: str) -> Source | None:
        """A tag that no listing shows, since a tag may have slashes in it."""
        try:
            return _below(folder, name, folder)
        except DamagedError:
            raise CkptError("usage", f"--tag {name} is not the name of a folder inside it", folder) from None


def _setting(table: Checkpoint, key: str) -> Any:
    return table.run.config.get(key) if isinstance(table.run.config, dict) else None


def _below(folder: Location, name: str, named_by: Location) -> Source | None:
    place = folder.inside(name, named_by)
    return Source(registry.TAGS, place, name, folder) if len(name) < _LONGEST_TAG and place.is_folder() else None


def _is_tag(folder: Location) -> bool:
    if folder.name.startswith("."):
        return False
    # A save that died at once leaves its folder empty.
    return number_after(folder.name, "global_step") is not None or registry.TAGS.holds(folder.listing())
