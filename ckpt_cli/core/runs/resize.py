"""A copy of a checkpoint for another world size or ZeRO stage, with what its framework keeps beside the tag."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ckpt_cli.core.containers.copies import checked_copy, files_below
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import DamagedError, UnsupportedError, some_of
from ckpt_cli.core.health.finite import damaged_in, not_finite
from ckpt_cli.core.health.spot_check import disagreements
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.layout import Resized, Source
from ckpt_cli.core.layouts.options import FOR_RESUME, ResizeOptions
from ckpt_cli.core.models.folders import side_files_in
from ckpt_cli.core.publish.transaction import SUFFIX
from ckpt_cli.core.publish.tree import MayReplace
from ckpt_cli.core.publish.write import Published, WriteOptions, publish_tree
from ckpt_cli.core.runs.doubts import for_a_resume
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Checkpoint, Role
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.trainers.huggingface import checkpoint_number
from ckpt_cli.core.trainers.names import LATEST_FILES, RANDOM_STATE, STEP_FILE, TRAINER_STATE

_BESIDE_ANY_TAG = ("zero_to_fp32.py", "zero_to_torch.py", STEP_FILE)


@dataclass(frozen=True)
class _Lazily:
    """The plans of the files for thousands of ranks would not fit in memory together."""

    makers: Sequence[Callable[[], OutputFile]]

    def __iter__(self) -> Iterator[OutputFile]:
        return (make() for make in self.makers)


def resize(
    candidate: Candidate,
    table: Checkpoint,
    to: Location,
    options: ResizeOptions,
    write: WriteOptions,
    gate: Gate,
    may_replace: MayReplace = lambda *_: None,
) -> Resized:
    """Write a folder that stock `load_checkpoint` resumes from under `options`.

    `table` is the candidate, opened for a resume.
    Raises UnsupportedError or RefusedError before writing, and DamagedError before publishing.
    """
    source = candidate.source
    assert source is not None
    read = replace(FOR_RESUME, also=candidate.also)
    checkpoints, plans = [table, *(open_source(each, read) for each in candidate.other_models)], []
    for each, checkpoint in zip((source, *candidate.other_models), checkpoints, strict=True):
        if checkpoint.is_slimmed:
            message = "was slimmed to its weights, which load at any world size as they are"
            raise UnsupportedError("slimmed", message, each.location)
        if checkpoint.problems:
            raise DamagedError.of(checkpoint.problems)
        plans.append(plan := each.layout.resize(each, checkpoint, read, options))
        plan.warnings[:0] = for_a_resume([*checkpoint.warnings, *disagreements(checkpoint)])
    remarks = gate.check(warning for each in plans for warning in each.warnings)
    plan = plans[0]
    plan.kept |= _beside_tag(source, checkpoints[0], plan, to)
    _correct_trainer_state(plan)
    kept = {name: file.open() for each in plans for top in each.kept.items() for name, file in files_below(*top[::-1])}
    makers = [make for each in plans for make in each.files] + [partial(checked_copy, *each) for each in kept.items()]
    makers.append(partial(OutputFile.of, "latest", os.fsencode(source.name)))

    def approve(published: Published) -> None:
        # A flat tensor has many parameters, so it takes a second look to name and to judge them.
        for checkpoint, each in zip(checkpoints, plans, strict=True):
            is_cleared = each.watches_weights and not published.non_finite
            unseen = {
                name: one for name, one in checkpoint.tensors.items() if one.role is Role.BUFFER or not is_cleared
            }
            with Stream(write.stream, checkpoint.is_remote) as stream:
                names = damaged_in(unseen, stream)
            if names:
                raise DamagedError.of([not_finite(names, checkpoint.location)])

    made_from = [file for each in checkpoints for file in each.files]
    inputs = [*made_from, *kept.values()]
    publish_tree(_Lazily(makers), to, inputs, write, approve, may_replace, made_from)
    notes = dict.fromkeys([*(note for each in plans for note in each.notes), *remarks.notes])
    return Resized(plan.world_size, plan.stage, notes=list(notes), warnings=list(remarks.warnings))


def _correct_trainer_state(plan: Resized) -> None:
    """On resuming, Trainer 4 takes the batch size from this file, whatever its arguments say."""
    if TRAINER_STATE not in plan.kept:
        return
    state = read_settings(plan.kept[TRAINER_STATE])
    if plan.micro_batch_size and state.get("train_batch_size") not in (None, plan.micro_batch_size):
        content = json.dumps(state | {"train_batch_size": plan.micro_batch_size}, indent=2) + "\n"
        plan.files.append(partial(OutputFile.of, TRAINER_STATE, content.encode()))
        del plan.kept[TRAINER_STATE]


def _beside_tag(source: Source, checkpoint: Checkpoint, plan: Resized, to: Location) -> dict[str, Location]:
    folder, run = source.save_folder, checkpoint.run
    listing = folder.listing()
    if not run.is_deepspeed or checkpoint.framework not in ("trainer", "accelerate"):
        # A plain save folder serves all its tags and may hold anything, so only what is known comes along.
        found = {name: folder / name for name in _BESIDE_ANY_TAG if name in listing} | side_files_in([folder])
        left = [name for name in listing if not listing[name].is_folder and name not in (*found, *LATEST_FILES)]
        if left and listing.keys() & set(LATEST_FILES):
            plan.notes.append(f"Left behind, as no part of the checkpoint: {some_of(left)}.")
        return found

    def belongs(name: str) -> bool:
        if not listing[name].is_folder:
            return name not in LATEST_FILES and not RANDOM_STATE.fullmatch(name)
        inner = folder / name
        is_output = not (to.is_remote or inner.is_remote) and to.real_path().is_relative_to(inner.real_path())
        is_checkpoint = checkpoint_number(name) is not None or "latest" in (held := inner.listing())
        return not (is_output or is_checkpoint or registry.TAGS.holds(held) or name.endswith(SUFFIX))

    processes = plan.world_size * run.tensor_parallel * run.pipeline_parallel
    return {name: folder / name for name in listing if belongs(name)} | _random_states(folder, listing, processes, plan)


def _random_states(folder: Location, names: Iterable[str], processes: int, plan: Resized) -> dict[str, Location]:
    """One file for each process of the new run. Processes that the old run lacked take the others' in turn."""
    found = {}
    for prefix in ("rng_state", "random_states"):
        matches = (RANDOM_STATE.fullmatch(name) for name in names if name.startswith(prefix))
        saved = {int(match[1] or match[2] or 0): folder / match[0] for match in matches if match}
        donors = [saved[process] for process in sorted(saved)]
        for process in range(processes) if saved else ():
            trainers = "rng_state.pth" if processes == 1 else f"rng_state_{process}.pth"
            name = trainers if prefix == "rng_state" else f"random_states_{process}.pkl"
            found[name] = saved.get(process, donors[process % len(donors)])
        if saved and saved.keys() != set(range(processes)):
            plan.notes.append("Random states are per process, so dropout will not draw as the old run would have.")
    return found
