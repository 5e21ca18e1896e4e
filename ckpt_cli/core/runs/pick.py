"""Which of the checkpoints under a path is meant, for the commands that read one. `choose` does it for a resume."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core import hints
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import CkptError, Problem, if_readable, some_of
from ckpt_cli.core.io.hub import as_id
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.files import ENTRY_POINTS
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.runs import scan
from ckpt_cli.core.runs.scan import Candidate, Standing
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.names import TRAINER_STATE, Generation, step_in_name


@dataclass(frozen=True)
class Located:
    root: Location
    pick: Candidate | None = None
    """None if there is `trouble`, or if only opening the `rivals` can decide."""
    rivals: Sequence[Candidate] = ()
    trouble: Problem | None = None
    latest: str | None = None
    everything: Sequence[Candidate] = ()
    is_named: bool = False
    """The user named this one, by its path or with --tag."""
    is_model_named: bool = False
    """They named its very tag or file, and not only the folder around it."""
    final: Candidate | None = None
    """A model that lies beside the run's `checkpoint-N` folders, and that may be meant instead."""
    counted: Sequence[Candidate] = ()
    """The `step_N` or `epoch_N` folders that lie beside the final model which was picked."""
    notes: list[str] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    @property
    def source(self) -> Source | None:
        return self.pick.source if self.pick else None

    @property
    def choices(self) -> list[Candidate]:
        """The checkpoints that lie side by side here. One file, or one model's folder, is no list."""
        listed = [each for each in self.everything if each.tag or each.standing is not Standing.LOOSE]
        if len(listed) == 1 and not listed[0].tag and (listed[0].path == self.root or not listed[0].is_wrapped):
            return []
        return [each for each in listed if each.source or each.is_wrapped]


def locate(path: Location, tag: str | None = None, as_plain_file: bool = False) -> Located:
    """`as_plain_file` takes a file by itself, even if it is one of a tag's."""
    found = path.describe()
    if found is None:
        hint = "If it is a model's id, hf://ID reads it from the hub, and `hf download ID` puts it in the local cache."
        is_like_an_id = as_id(path) and not path.parent.is_folder()
        raise CkptError("not-found", "no such file or folder", path, hint if is_like_an_id else None)
    if as_plain_file:
        folder = path if found.is_folder else None
    else:
        folder = (scan.whole_of(path) or path) if found.is_folder else scan.folder_meant_by(path)
    if folder is None:
        own = Candidate(path, path.name, Generation.PRIMARY, Source(registry.FILES, path, path.name, path.parent))
        return _itself(Located(path, own, is_named=True), tag)
    if registry.TAGS.holds(folder.listing()):
        return _tag_itself(folder, tag)
    # The backups of a checkpoint that is given by name are for a resume.
    everything = [each for each in scan.scan(folder) if each.path.parent != folder.parent or _is_in(each, folder)]
    if not everything:
        raise CkptError.of([no_checkpoint(folder)])
    located = Located(folder, everything=everything)
    if tag is None:
        return _by_default(located, everything, folder)
    if len(everything) == 1 and not located.choices and not everything[0].latest:
        return _itself(_by_default(located, everything, folder), tag)
    meant = scan.named(everything, tag, folder)
    newest = next((each for each in meant if each.tracker and each.tracker.tag == each.path.name), meant[-1])
    last = [each for each in meant if each.path == newest.path]
    # The name of a framework's folder means what that folder means by itself.
    is_folders_name = last[0].is_wrapped and (len(last) > 1 or last[0].tag != os.path.basename(os.path.normpath(tag)))
    located = _within(located, last) if is_folders_name or not last[0].source else replace(located, pick=last[0])
    if not is_folders_name and last[0].is_wrapped and last[0].path != folder and located.source:
        located.notes.append(f"Took {located.source.location}.")
    extra = [each for each in last if each not in everything]
    return replace(
        located,
        is_named=True,
        is_model_named=not is_folders_name,
        everything=[*everything, *extra],
        latest=_latest(last),
    )


def no_checkpoint(folder: Location) -> Problem:
    message = (
        "holds no checkpoint: expected `latest`, a tag folder, `checkpoint-N` or model weights, "
        f"found {some_of(folder.listing()) or 'an empty folder'}"
    )
    hint = "Give the folder that the run saves to: that of `save_checkpoint`, or Trainer's output folder."
    return Problem("no-checkpoint", message, str(folder), hint)


def surprises(located: Located, pick: Candidate, checkpoint: Checkpoint) -> list[Problem]:
    """Refusals where the pick may not be the one that the user has in mind."""
    found, source = [], pick.source
    assert source is not None
    if pick.other_models and not located.is_model_named and not pick.role:
        others = [each.location.name for each in pick.other_models]
        message = f"holds several models: {some_of(sorted([source.location.name, *others]))}"
        hint = f"Say which is meant, as with {hints.arguments('--tag', min(source.location.name, *others))}"
        found.append(Problem("several-models", message, str(pick.path), hint))
    step = checkpoint.run.step if checkpoint.run.is_deepspeed else None
    newer = [each for each in located.everything if step is not None and (each.number or 0) > step]
    if newer and not located.is_named and pick.number is None:
        name = max(newer, key=lambda each: each.number or 0).path.name
        message = f"has its own save, {source.name}, of step {step:,}, and {name} is newer"
        hint = f"Say which is meant: {hints.arguments('--tag', name)} or {hints.arguments('--tag', source.name)}"
        found.append(Problem("newer-checkpoint", message, str(located.root), hint))
    return found


def other_roles(located: Located, pick: Candidate) -> list[str]:
    """Nearly everyone wants the actor, so the critic gets a note, and no warning."""
    others = [each.role for each in located.everything if each.path == pick.path and each.source in pick.other_models]
    if not pick.role or not others or located.is_model_named:
        return []
    return [f"Took the {pick.role}. The step also holds the {some_of(others)}, in {pick.path / (others[0] or '')}."]


def step_beside(folder: Location) -> int | None:
    """That of the model which Trainer saved into this folder, if it saved its state there too."""
    with if_readable():
        state = read_settings(folder / TRAINER_STATE)
        return integer(state.get("global_step")) if isinstance(state, dict) else None
    return None


def _is_in(candidate: Candidate, folder: Location) -> bool:
    return candidate.path == folder or folder.parent == folder or folder.name != candidate.primary


def _latest(candidates: Sequence[Candidate]) -> str | None:
    trackers = (each.tracker.tag for each in candidates if each.tracker and each.tracker.tag)
    return next((each.latest.tag for each in candidates if each.latest), next(trackers, None))


def _itself(located: Located, tag: str | None) -> Located:
    source = located.source
    if tag is not None and source is not None and os.path.normpath(tag) not in (source.name, source.location.name):
        raise CkptError("usage", "has no tags to choose from", located.root, "Leave out --tag.")
    return located


def _tag_itself(folder: Location, tag: str | None) -> Located:
    """A tag folder means itself, but its neighbours are worth listing. DeepSpeed's script calls it the tag ""."""
    if tag and os.path.basename(os.path.normpath(tag)) != folder.name:
        message = f"is the folder of the tag {folder.name}, not of {tag}"
        raise CkptError("usage", message, folder, "Give the folder above it.")
    own = Candidate(folder, folder.name, Generation.PRIMARY, Source(registry.TAGS, folder, folder.name, folder.parent))
    around: list[Candidate] = []
    with if_readable():  # a folder that we may not list
        around = scan.around_tag(folder)
    pick = next((each for each in around if each.tag == folder.name), own)
    return Located(
        folder.parent,
        pick,
        latest=_latest(around),
        everything=around if pick.latest else [pick],
        is_named=True,
        is_model_named=True,
    )


def _by_default(located: Located, found: Sequence[Candidate], folder: Location) -> Located:
    """The folder's own tags; else its highest `checkpoint-N`; else its one file; else whatever is counted highest."""
    if own := [
        each for each in found if each.path == folder and each.standing is not Standing.LOOSE and each.is_wrapped
    ]:
        return _within(located, own)
    here = [each for each in found if each.path == folder or _save_folder(each) == folder]
    if tags := [each for each in here if not each.is_wrapped and (each.tag or each.latest)]:
        exports = [each for each in here if each.is_wrapped or each.path.name in ENTRY_POINTS]
        is_gone = not any(each.tag or each.number is not None for each in here)
        return _within(located, [replace(_entry(exports), latest=tags[0].latest)] if is_gone and exports else tags)
    here = [each for each in here if each.generation is Generation.PRIMARY] or here
    exports = [each for each in here if each.path.name in ENTRY_POINTS or (each.path == folder and each.is_wrapped)]
    if numbered := [each for each in here if each.number is not None]:
        return replace(_highest(located, numbered), final=_entry(exports) if exports else None)
    counted = [each for each in here if each.is_wrapped and scan.COUNTED_FOLDER.fullmatch(each.primary)]
    if exports:
        return replace(_within(located, [_entry(exports)]), counted=counted)
    tracker = next((each.tracker for each in here if each.tracker), None)
    if tracker is not None and tracker.problem is not None:
        return replace(located, trouble=tracker.problem, latest=tracker.tag)
    if tracker is not None and (steps := [each for each in here if each.path.name == tracker.tag]):
        located = _within(located, steps)
        return replace(located, notes=[f"Took {tracker.tag}, which {tracker.file.name} names.", *located.notes])
    rest = [each for each in here if each not in counted and each.path != folder]
    if counted and not rest:
        return _highest(located, counted)
    paths = list(dict.fromkeys(each.path for each in rest))
    if not paths:
        deeper = [each for each in found if each.path != folder]
        paths = list(dict.fromkeys(map(_save_folder, deeper)))
        if len(paths) == 1:
            return _noted(_by_default(located, deeper, paths[0]), paths[0], folder)
    if len(paths) == 1:
        return _noted(_within(located, rest), paths[0], folder)
    names = [str(path).removeprefix(f"{folder}/") for path in paths]
    raise CkptError.of(
        [scan.several_checkpoints(folder, names) if paths else found[0].trouble or no_checkpoint(folder)]
    )


def _save_folder(candidate: Candidate) -> Location:
    """The folder that it lies in. A tag with slashes in its name lies deeper than that."""
    source = candidate.source
    return source.save_folder if source and source.is_tag and not candidate.is_wrapped else candidate.path.parent


def _entry(exports: Sequence[Candidate]) -> Candidate:
    return min(exports, key=lambda each: -1 if each.is_wrapped else ENTRY_POINTS.index(each.path.name))


def _noted(located: Located, path: Location, folder: Location) -> Located:
    note = f"Took {str(path).removeprefix(f'{folder}/')}, the only checkpoint in {folder}."
    return replace(located, notes=[note, *located.notes])


def _highest(located: Located, counted: Sequence[Candidate]) -> Located:
    series = {each.path: scan.COUNTED_FOLDER.fullmatch(each.primary) for each in counted}
    if len({match[1] for match in series.values() if match}) > 1:  # such as steps and epochs
        raise CkptError.of([scan.several_checkpoints(located.root, (path.name for path in series))])
    path = max(reversed(series), key=lambda path: int(match[2]) if (match := series[path]) else 0)
    note = f"Took {path.name}, the newest of {len(series)} checkpoints." if len(series) > 1 else f"Took {path.name}."
    located = _within(located, [each for each in counted if each.path == path])
    return replace(located, notes=[note, *located.notes])


def _within(located: Located, found: Sequence[Candidate]) -> Located:
    """`found` are the tags of one save folder, or what one framework's folder holds."""
    first, latest = found[0], next((each.latest for each in found if each.latest), None)
    located = replace(located, latest=_latest(found))
    tags = [each for each in found if each.tag]
    if latest is not None and latest.problem is not None:
        if tags or first.source is None:
            return replace(located, trouble=latest.problem)
        message = f"{latest.problem.message}, so the weights are those of {first.source.location.name} beside it"
        found_out = [Problem("weights-only", message, str(latest.file))]
        named, own = step_in_name(latest.tag), step_beside(first.source.location.parent)
        if named is not None and own is not None and own < named:
            message = f"names step {named:,}, which is lost, and {first.source.location.name} is of step {own:,}"
            hint = "Give that file's path to say that it is meant."
            found_out.append(Problem("newer-checkpoint", message, str(latest.file), hint))
        return replace(located, pick=first, warnings=found_out)
    if first.source is None:
        assert first.trouble is not None
        trouble = no_checkpoint(first.path) if first.trouble.kind == "no-weights" else first.trouble
        if first.path == located.root and (first.is_unread or trouble.kind == "no-checkpoint"):
            raise CkptError.of([trouble])
        return replace(located, trouble=trouble)
    if latest is not None or not tags:
        return replace(located, pick=next((each for each in tags if each.is_latest), first))
    if len(tags) > 1:
        return replace(located, rivals=tags)
    return replace(located, pick=first, notes=[f"There is no `latest` file; took the only tag, {first.tag}."])
