"""`--to --force`: an old copy may be the only sound one by now, so it gives way only to something as good."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.publish.tree import MayReplace
from ckpt_cli.core.runs.choose import ResumeChoice, reason_against
from ckpt_cli.core.runs.contents import differing_weights
from ckpt_cli.core.runs.health import Depth, Health
from ckpt_cli.core.runs.judge import judge
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.save import Save, Standing
from ckpt_cli.core.runs.scan import scan
from ckpt_cli.core.runs.state_files import optimizer_counts
from ckpt_cli.core.stream.engine import StreamOptions
from ckpt_cli.core.trainers.registry import POINTER_FILES, TAGGED, is_save_file, model_number


def only_if_superseded(to: Location, new: ResumeChoice, stream: StreamOptions) -> MayReplace:
    @cache  # publishing asks again just before the renames, when only a change is worth a second look
    def check(touched: frozenset[tuple[str, Listed]], dropped: frozenset[str]) -> None:
        _require_accounted_for(Location(str(to.real_path())), [name for name, _ in touched], dropped, new, stream)

    def may_replace(written: Collection[str], dropped: Collection[str]) -> None:
        _require_same_form(Location(str(to.real_path())), written, new.save)
        found = ((name, Location(str(to.real_path() / name)).describe()) for name in (*written, *dropped))
        check(frozenset((name, listed) for name, listed in found if listed), frozenset(dropped))

    return may_replace


def _require_same_form(top: Location, written: Collection[str], new: Save) -> None:
    """A plain copy is one step, and a resized one is a run. In one folder, either would hide the other."""
    if not new.is_wrapped or new.run is None:
        return
    is_run = any(Path(name).parts[0] == new.primary for name in written)
    for old in scan(top):
        if is_run and old.path == top and old.standing is Standing.RESUME_POINT:
            raise _would_lose(top, "is the copy of one step, and the new copy is a run with a step inside")
        if not is_run and old.run == top:
            raise _would_lose(top, f"is a run with {old.path.name} inside, and the new copy is one step")


def _require_accounted_for(
    top: Location, touched: Collection[str], dropped: Collection[str], new: ResumeChoice, stream: StreamOptions
) -> None:
    """`touched` are the old names that would be overwritten, or be `dropped`."""
    is_repointed = any(name in POINTER_FILES for name in touched)
    unowned = set(touched)
    for old, own in _owners(top, touched, new.save).items():
        is_demoted = is_repointed and old.is_latest and old.path.parent == top
        if (own or is_demoted) and old.standing is not Standing.SECONDARY:
            _require_superseded(old, [name for name in own if name in dropped], new, stream)
        unowned -= {name for name in own if not (name in dropped and model_number(name))}
    # A user's `model_2/` or `scaler.pkl` has a save's name, and is no part of one.
    if foreign := sorted(name for name in unowned if _is_of_a_save(name, dropped)):
        raise _would_lose(top, f"holds {some_of(foreign)}, which no earlier copy accounts for")


def _is_of_a_save(name: str, dropped: Collection[str]) -> bool:
    return name not in TAGGED.tag_pointers and (name in dropped or any(map(is_save_file, Path(name).parts)))


def _owners(top: Location, touched: Iterable[str], new: Save) -> Mapping[Save, set[str]]:
    """The old checkpoints, each with those of the names that it holds."""
    found = scan(top)
    if new.is_wrapped:
        # The copy of `step_10/` has lost the name that showed it to be one save.
        names = frozenset(top.listing())
        found = [
            replace(each, path=top, is_wrapped=True, names=names)
            if each.standing is Standing.LOOSE and each.path.name in new.names and len(found) == 1
            else each
            for each in found
        ]
    elif all(each.path != top / new.primary for each in found):  # a file may have any name
        found += [each for each in scan(top / new.primary) if each.path == top / new.primary]
    return {old: {name for name in touched if Path(top.path, name).is_relative_to(old.path.path)} for old in found}


def _require_superseded(old: Save, dropped: Collection[str], new: ResumeChoice, stream: StreamOptions) -> None:
    """The old one gets the benefit of any doubt."""
    held, source = judge(old, Depth.SAMPLES), new.save.path
    # `--model` lowers the level, and says nothing of what the files hold.
    offered = judge(new.save, Depth.DATA, stream) if new.level is Level.PARTIAL else new.health
    was, now = old.position, new.save.position
    if held.level is None and not held.is_damaged:
        raise _would_lose(old.path, "could not be checked, and may be healthy")
    # `Restorer` may count its steps anew, but then nothing shows which of two saves is the later.
    if was.step is not None and (now.step is None or now.step < was.step):
        theirs = "records no step" if now.step is None else f"is of step {now.step:,}"
        raise _would_lose(old.path, f"is of step {was.step:,}, and {source} {theirs}")
    if was.epoch is not None and now.epoch is not None and now.epoch < was.epoch:
        raise _would_lose(old.path, f"is of epoch {was.epoch:,}, and {source} of epoch {now.epoch:,}")
    if dropped and not (offered.is_intact and not offered.limits and was.step is not None):
        message = f"would lose files that {source} lacks: {some_of(sorted(dropped))}{_why(offered)}"
        raise _would_lose(old.path, message)
    if held.checkpoint is None or offered.checkpoint is None:
        return
    _require_as_much(held, offered)
    if was.step is None and any(each.is_in_the_way for each in new.skipped):
        raise _would_lose(old.path, f"records no step, and may be of one that was passed over for {source}")
    if was.step is None:
        counts = optimizer_counts(old, held.checkpoint), optimizer_counts(new.save, offered.checkpoint)
        for before, after in zip(*counts, strict=False):
            if before is not None and after is not None and after < before:
                raise _would_lose(old.path, f"has an optimizer of step {before:,}, and {source} one of step {after:,}")
    if was.step is None and held.is_intact and held.level is Level.WEIGHTS and offered.level is not Level.WEIGHTS:
        raise _would_lose(old.path, f"is a model that records no step, and may be later than {source}")
    if was.step is not None and was == now and (names := _other_weights(old, offered, stream)):
        raise _would_lose(old.path, f"is of the same step as {source}, but has other values in {some_of(names)}")


def _require_as_much(held: Health, offered: Health) -> None:
    old, new = held.save, offered.save
    assert held.checkpoint is not None
    assert offered.checkpoint is not None
    if held.level and offered.level and not offered.level.reaches(held.level):
        why = _why(offered)
        raise _would_lose(old.path, f"resumes at level `{held.level}`, and {new.path} only at `{offered.level}`{why}")
    if len(old.other_models) > len(new.other_models):
        message = f"holds {len(old.other_models) + 1} models, and {new.path} only {len(new.other_models) + 1}"
        raise _would_lose(old.path, message)
    sizes = {name: tensor.numel for name, tensor in offered.checkpoint.tensors.items()}
    if lacking := [name for name, tensor in held.checkpoint.tensors.items() if sizes.get(name, 0) < tensor.numel]:
        raise _would_lose(old.path, f"holds weights that {new.path} lacks, in whole or in part: {some_of(lacking)}")


def _other_weights(old: Save, new: Health, stream: StreamOptions) -> list[str]:
    """One step has one set of weights. So either is of another run, or has damage that no checksum shows."""
    sound = judge(old, Depth.DATA, stream)
    if sound.checkpoint is None or new.checkpoint is None or sound.without_masters != new.without_masters:
        return []
    return differing_weights(sound.checkpoint, new.checkpoint, stream)


def _why(health: Health) -> str:
    return f" ({reason_against(health)})" if health.problems else ""


def _would_lose(old: Location, reason: str) -> CkptError:
    hint = "Nothing was changed. Write to another folder, or move this one away first."
    return CkptError("would-lose", f"{reason}, so --force does not replace it", old, hint)
