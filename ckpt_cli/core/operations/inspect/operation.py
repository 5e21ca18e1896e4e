"""Gathers what `inspect` reports. Damage is a finding here, not an error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import ckpt_cli
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.data.ggml import GgmlNumbers
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError, if_readable
from ckpt_cli.core.health.finite import damaged_in, not_finite
from ckpt_cli.core.health.spot_check import disagreements, disagreements_of_counts, mixed_saves
from ckpt_cli.core.health.verify import Verification, verify
from ckpt_cli.core.health.zeroed import zeroed_files
from ckpt_cli.core.io.hub import input_location
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.kinds import UNSOUND
from ckpt_cli.core.layouts.files import entry_point, read_file
from ckpt_cli.core.layouts.nested import EVERY_MODEL
from ckpt_cli.core.layouts.options import FOR_RESUME, ReadOptions
from ckpt_cli.core.operations.inspect.statistics import statistics_of
from ckpt_cli.core.operations.inspect.summary import Inspection, with_checkpoint
from ckpt_cli.core.options.reading import InspectOptions
from ckpt_cli.core.quantization.reading import as_numbers_if_read, why_not_read
from ckpt_cli.core.quantization.soundness import broken_weights
from ckpt_cli.core.runs.health import Depth, Health, State
from ckpt_cli.core.runs.identity import of_other_runs
from ckpt_cli.core.runs.judge import judge_for_list
from ckpt_cli.core.runs.located import Located
from ckpt_cli.core.runs.metrics import metrics_of
from ckpt_cli.core.runs.missing import diagnose_hollow, missing_weights, with_frozen_noted
from ckpt_cli.core.runs.opening import PathLike, locate_for, open_pick, require_flags_used, settled
from ckpt_cli.core.runs.save import Save, Standing
from ckpt_cli.core.runs.series import one_for_each_step, saves_of
from ckpt_cli.core.runs.state_files import lowered_for_damage
from ckpt_cli.core.runs.status import statuses_of
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, amended
from ckpt_cli.core.table.gate import as_note, sort_findings
from ckpt_cli.core.table.select import with_rules
from ckpt_cli.core.trainers.registry import progress_warnings

_SPARE_FILES = 64
"""How many files of a run's other checkpoints are opened although their listing looks right."""


def inspect(path: PathLike, options: InspectOptions) -> Inspection:
    read = replace(options.read, thorough=True)
    located = Located(input_location(path))
    try:
        located = _locate(path, read)
        located = settled(located, read)
        checkpoint = _open(located, read)
    except DamagedError as error:
        own = Health(located.pick, Depth.HEADERS, problems=error.problems) if located.pick else None
        return _with_run(replace(_begun(located), notes=located.notes, problems=error.problems), located, own, options)
    assert located.pick is not None
    assert located.pick.source is not None
    require_flags_used([checkpoint], read)
    if options.keys and (unused := options.keys.unused(checkpoint.entries)):
        raise CkptError.of(unused)
    health = _health_of_pick(located, checkpoint, read, options)
    checkpoint = with_frozen_noted(checkpoint)
    found = [*checkpoint.warnings, *missing_weights(checkpoint)]
    found += [] if options.verify else disagreements_of_counts(checkpoint)
    found += zeroed_files(checkpoint) if options.verify or options.stats else []
    problems = [*checkpoint.problems, *(each for each in found if each.kind in UNSOUND)]
    if not problems and (broken := broken_weights(checkpoint, checkpoint.model.config)) is not None:
        problems.append(broken)
    # To describe one of several models misleads nobody.
    notes = [*checkpoint.notes, *(as_note(each) for each in found if each.kind == "several-models")]
    found = [each for each in found if each.kind not in (*UNSOUND, "several-models")]
    found += [*_hollow_exports(checkpoint, located.root), *progress_warnings(checkpoint)]
    nbytes = _where_the_bytes_are(checkpoint)
    checkpoint = with_rules(checkpoint, options.keys)
    adapters, about_adapters = _adapters(checkpoint)
    verification, statistics = None, None
    if options.verify:
        verification = _verify_every_model(checkpoint, located.pick, read, options.stream)
        differing = [each for each in verification.problems if each.kind == "masters-differ-from-copy"]
        torn, doubts = mixed_saves(checkpoint, differing)
        problems = list(dict.fromkeys([*problems, *torn, *verification.problems]))
        found += [each for each in doubts if each not in problems]
    non_finite = verification.non_finite if verification else []
    checkpoint = as_numbers_if_read(checkpoint, keeps_accessories=True)
    if verification is not None and not problems:
        with Stream(options.stream, checkpoint.is_remote) as stream:
            decoded = {name: each for name, each in checkpoint.tensors.items() if each.decoded_from}
            non_finite = [*non_finite, *damaged_in(decoded, stream)]
    if options.stats:
        if (unread := why_not_read(checkpoint)) is not None:
            notes.append(f"Its quantized weights have no statistics. It {unread.message}.")
        try:
            statistics = statistics_of(checkpoint, options.stream)
            suspects = {name: checkpoint.tensors[name] for name, each in statistics.items() if each.nan or each.inf}
            with Stream(options.stream, checkpoint.is_remote) as stream:
                non_finite = non_finite or damaged_in(suspects, stream)
        except DamagedError as error:
            problems += [problem for problem in error.problems if problem not in problems]
    problems += [not_finite(non_finite, checkpoint.location)] if non_finite else []
    if health is not None:
        health = _with_findings(health, problems, Depth.DATA if options.verify else Depth.HEADERS)
        if not located.is_model_named:
            damage = (each for each in health.beside_weights if each not in health.absences)
            problems += [each for each in damage if each not in problems]
    remarks = sort_findings([*found, *about_adapters])
    notes += remarks.notes
    inspection = replace(
        with_checkpoint(_begun(located), checkpoint),
        bytes=nbytes,
        statistics=statistics,
        verify=verification,
        adapters=adapters,
        notes=notes,
        warnings=remarks.warnings,
        problems=problems,
    )
    return _with_run(inspection, located, health, options)


def _health_of_pick(located: Located, table: Checkpoint, read: ReadOptions, options: InspectOptions) -> Health | None:
    """None for a file or a model's folder that is no save of a run."""
    pick = located.pick
    assert pick is not None
    is_trainers_folder = pick.is_wrapped and pick.standing is not Standing.LOOSE
    if not is_trainers_folder and pick not in located.choices:
        return None
    # A reader may be content with less than a resume is, and the judge must then open the save itself.
    is_all = not (read.key or read.without_masters or any(each.kind == "weights-only" for each in table.warnings))
    health = judge_for_list(pick, read.also, table if is_all else None)
    if options.verify and health.checkpoint is not None and not health.is_slimmed and not located.is_model_named:
        return lowered_for_damage(health, health.checkpoint, options.stream)
    return health


def _with_findings(health: Health, problems: Sequence[Problem], depth: Depth) -> Health:
    """The verdict, with the damage that the report's own reading has found."""
    return replace(health, depth=depth, problems=list(dict.fromkeys([*problems, *health.problems])))


def _begun(located: Located) -> Inspection:
    """What is known before the checkpoint is opened."""
    path = located.source.location if located.source else located.root
    return Inspection(located.root, str(path), located.pick.tag if located.pick else None, located.latest)


def _adapters(checkpoint: Checkpoint) -> tuple[Sequence[ckpt_cli.AdapterSummary], list[Problem]]:
    if not any(map(is_adapter_key, checkpoint.entries)):
        return (), []
    from ckpt_cli.core.adapters.health import adapters_in  # start-up counts

    return adapters_in(checkpoint)


def _locate(path: PathLike, read: ReadOptions) -> Located:
    """A command that writes must be told which of Lightning's files is meant. To look at a run, the newest will do."""
    try:
        return locate_for(path, read)
    except CkptError as error:
        run, saves = input_location(path), []
        with if_readable():
            saves = saves_of(run) if error.kind == "ambiguous-path" and read.tag is None else []
        if len(saves) < 2 or any(save.step is None for save in saves):
            raise
        everything = [replace(save, standing=Standing.RESUME_POINT) for save in saves]  # so all are listed
        note = f"Took {saves[-1].name}, the newest of {len(saves)}."
        newest = locate_for(path, replace(read, tag=str(everything[-1].path)))
        return replace(newest, everything=everything, is_named=False, notes=[note])


def _with_run(inspection: Inspection, located: Located, own: Health | None, options: InspectOptions) -> Inspection:
    """Adds what concerns the run's other checkpoints."""
    metrics = metrics_of(located.choices or located.everything)
    tags = statuses_of(located.choices, own, metrics, options.read.also, 0 if located.is_named else _SPARE_FILES)
    inspection = replace(inspection, tags=tags, metric_name=metrics.name)
    if not options.history:
        return inspection
    from ckpt_cli.core.operations.inspect.history import history_of

    unfinished = {each.save.path for each in tags if each.state is State.BEING_WRITTEN}

    saves = one_for_each_step(saves_of(located.root))
    anchor = next((save for save in saves if located.pick and save.path == located.pick.path), saves[-1])
    others = of_other_runs(anchor, saves, saves)

    def open_save(save: Save) -> Checkpoint | Problem:
        source = save.source
        if save in others:
            return Problem("several-runs", f"is of another run than {anchor.name}: {others[save]}", str(save.path))
        if source is None or save.path in unfinished:
            return save.trouble or Problem("still-growing", "is being written", str(save.path))
        try:
            table = open_source(source, replace(options.read, merge_tensor_parallel=False))
            unsound = (each for each in (*table.warnings, *disagreements(table)) if each.kind == "mixed-steps")
            return next(unsound, None) or as_numbers_if_read(with_rules(table, options.keys))
        except (DamagedError, UnsupportedError) as error:
            return error.problems[0]

    history = history_of(saves, open_save, metrics, options.stream)
    warnings = [replace(each, hint="It is left out of the history.") for each in history.left_out]
    if (first := history.first_non_finite) is not None:
        warnings.append(not_finite(first.non_finite, first.name))
    return replace(inspection, history=history, warnings=[*inspection.warnings, *warnings])


def _open(located: Located, read: ReadOptions) -> Checkpoint:
    try:
        return open_pick(located, read)
    except CkptError as error:
        if error.kind == "tp-rules-needed":
            slices = open_pick(located, replace(read, merge_tensor_parallel=False))
            note = "Each tensor-parallel rank's slices are shown, and counted, by themselves."
            return amended(slices, notes=[note], warnings=error.problems)
        if error.kind == "ambiguous-key" and read.key is None:
            note = "It holds several models, each shown under its key. --key chooses one."
            return amended(open_pick(located, replace(read, key=EVERY_MODEL)), notes=[note])
        if error.kind == "optimizer-file":
            return open_pick(located, replace(read, as_optimizer=True))
        raise


def _verify_every_model(checkpoint: Checkpoint, pick: Save, read: ReadOptions, stream: StreamOptions) -> Verification:
    """A save of several models is sound only if each of them is."""
    total = verify(checkpoint, stream, for_resume=True)
    for source in pick.other_models:
        try:
            other = open_source(source, replace(FOR_RESUME, also=read.also))
            found = verify(other, stream, for_resume=True)
            found = replace(found, problems=[*other.problems, *zeroed_files(other), *found.problems])
        except DamagedError as error:
            found = Verification(0, (), 0, (), error.problems)
        total = Verification(
            total.checked_bytes + found.checked_bytes,
            [*total.not_checkable, *found.not_checkable],
            total.masters_compared + found.masters_compared,
            [*total.non_finite, *(f"{source.adapter or source.location.name}/{name}" for name in found.non_finite)],
            [*total.problems, *found.problems],
        )
    return total


def _hollow_exports(checkpoint: Checkpoint, root: Location) -> list[Problem]:
    """A healthy tag often lies beside the hollow file that people actually try to load."""
    found = []
    folders = dict.fromkeys([checkpoint.save_folder or root, root])
    for folder in folders if checkpoint.run.zero_stage == 3 else ():
        with if_readable():
            name = entry_point(folder, folder.listing())
            if name and (hollow := diagnose_hollow(read_file(folder / name, None))):
                found.append(hollow)
    return found


def _where_the_bytes_are(checkpoint: Checkpoint) -> dict[str, int]:
    nbytes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        if tensor.tied_to:
            continue
        stored = tensor.data.blocks if isinstance(tensor.data, GgmlNumbers) else tensor.data.uncast
        nbytes["masters" if tensor.role is Role.TRAINABLE else "weights"] += stored.nbytes
        nbytes["moments"] += sum(state.nbytes for state in tensor.states.values())
        nbytes["copies"] += tensor.copy.nbytes if tensor.copy else 0
    order = ("masters", "moments", "copies", "weights")
    return {key: nbytes[key] for key in order} | {
        "other": max(0, sum(f.nbytes for f in checkpoint.files) - nbytes.total())
    }
