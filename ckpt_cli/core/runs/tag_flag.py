"""Which saves `--tag` means."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.runs.folders import bare_tag
from ckpt_cli.core.runs.metrics import metrics_of
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.trainers.registry import TAGGED

BEST = "best"


def named(saves: Sequence[Save], tag: str, run: Location) -> list[Save]:
    """`tag` may be typed as a shell completes it: with a slash at its end, or as a path."""
    name, place = os.path.normpath(tag), os.path.abspath(tag)

    def is_meant(save: Save) -> bool:
        names, locations = [save.role, save.path.name], [save.path]
        if save.source:
            names.append(save.source.name)
            locations.append(save.source.location)
        return name in names or any(not at.is_remote and os.path.abspath(at.path) == place for at in locations)

    if found := [save for save in saves if tag and is_meant(save)]:
        return found
    if tag and any(save.tag or save.tag_pointer for save in saves) and (deeper := TAGGED.named_tag(run, name)):
        return [bare_tag(deeper, next((save.tag_pointer for save in saves if save.tag_pointer), None))]
    if name.lower() == BEST:
        return _best(saves, run)
    choices = some_of(dict.fromkeys(name for save in saves for name in (save.path.name, save.tag) if name), 12)
    raise CkptError("no-such-tag", f"has no tag or checkpoint '{tag}'", run, f"Choose from: {choices}")


def _best(saves: Sequence[Save], run: Location) -> list[Save]:
    called = [save.path for save in saves if save.path.name.lower().partition(".")[0] == BEST]
    best = list(dict.fromkeys(called or metrics_of(saves).best))
    if len(best) == 1 and (found := [save for save in saves if save.path == best[0]]):
        return found
    if len(best) > 1:
        raise CkptError("ambiguous-path", f"has several best checkpoints: {some_of(best)}", run, "Name one of them.")
    message = f"its best checkpoint, {best[0].name}, is gone" if best else "its trainer recorded no best checkpoint"
    raise CkptError("no-such-tag", message, run, f"Choose from: {some_of((save.name for save in saves), 12)}")
