"""`ckpt average`: chooses and opens the inputs. Their mean is a table, which is converted as any other."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from ckpt_cli.core import hints
from ckpt_cli.core.containers.metadata import AVERAGE_OF
from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of, require_writable
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.models.families import settings_record
from ckpt_cli.core.operations.convert import Conversion, convert
from ckpt_cli.core.options.exporting import AverageOptions, ConvertOptions
from ckpt_cli.core.options.shared import ReadFlags
from ckpt_cli.core.quantization.reading import as_numbers_if_read
from ckpt_cli.core.records import as_json, json_fields
from ckpt_cli.core.runs.identity import of_other_runs, written_after
from ckpt_cli.core.runs.opening import locate_for, open_checkpoint, require_flags_used, settled
from ckpt_cli.core.runs.order import points_of
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.series import killed_among, one_for_each_step, repeat_note, saves_of, unfinished_among
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, amended
from ckpt_cli.core.table.keys import KeyRules, rekeyed
from ckpt_cli.core.table.select import with_rules
from ckpt_cli.core.trainers.registry import MAIN_MODELS, OTHER_MODELS
from ckpt_cli.core.transforms.average import averaged


@dataclass(frozen=True)
class AveragedInput:
    path: str
    step: int | None
    weight: float
    """Its share of the sum of the weights."""


@json_fields(*vars(Conversion)["_json_fields"], "inputs")
@dataclass(frozen=True)
class Averaging(Conversion):
    """`source` is the newest of the inputs."""

    inputs: Sequence[AveragedInput] = ()


def average(sources: Sequence[Location], options: AverageOptions) -> Averaging:
    assert options.output is not None
    require_writable(location_of(options.output))
    table, keys, inputs = _mean_of(sources, options.last, options.weights, options.read, options.keys)
    # The inputs have been opened, so the flags that choose among them are spent.
    spent = {flag.name: flag.default for flag in ReadFlags.flags()}
    converting = ConvertOptions.taken_from(options).changed(**spent, **asdict(keys))
    return Averaging(**vars(convert(table, options.output, converting)), inputs=inputs)


def _mean_of(
    sources: Sequence[Location],
    last: int | None,
    weights: str | Sequence[float] | None,
    read: ReadOptions,
    keys: KeyRules,
) -> tuple[Checkpoint, KeyRules, list[AveragedInput]]:
    """The mean has the newest input's own names, and the rules that are given back make them the output's.

    So a base fills it as it would fill that input, and never with a key that was left out.
    """
    notes: list[str] = []
    doubts: list[Problem] = []
    if last is None:
        tables = [open_checkpoint(source, read) for source in sources]
        picks = (settled(locate_for(source, read), read).pick for source in sources)
        steps = [pick.step if pick else None for pick in picks]
    else:
        saves, doubts = _last_of(sources, last, read, notes)
        tables = [open_checkpoint(save.own_path, read) for save in saves]
        steps = [save.step for save in saves]
    if len(tables) < 2:
        hint = "Name several, or take a run's newest with --last N."
        raise CkptError("usage", "an average needs at least two checkpoints", hint=hint)
    tables = [as_numbers_if_read(table) for table in tables]
    factors = _factors(weights, len(tables))
    require_flags_used(tables, read)
    newest = max(range(len(tables)), key=lambda index: (None not in steps and steps[index], index))
    shares = [factor / math.fsum(factors) for factor in factors]
    inputs = [AveragedInput(each.path, step, share) for each, step, share in zip(tables, steps, shares, strict=True)]
    chosen = [with_rules(table, keys, reports_unused=False) for table in tables]
    table = _as_named_in(tables[newest], averaged(chosen, factors, chosen[newest]), keys)
    keys = keys.without_idle(tables[newest].entries, (name for each in tables for name in each.entries))
    settings = next(filter(None, map(settings_record, (tables[newest], *tables))), {})
    metadata = {**settings, AVERAGE_OF: json.dumps(as_json(inputs))}
    return replace(amended(table, notes=notes, warnings=doubts), metadata=metadata), keys, inputs


def _as_named_in(newest: Checkpoint, mean: Checkpoint, keys: KeyRules) -> Checkpoint:
    saved = {keys.new_name(name): name for name in newest.entries if keys.keeps(name)}
    entries, left_out = rekeyed(mean.entries, saved.get), Absent("it was left out of the average")
    return amended(mean, {name: entries.get(name, left_out) for name in newest.entries})


def _last_of(
    sources: Sequence[Location], count: int, read: ReadOptions, notes: list[str]
) -> tuple[list[Save], list[Problem]]:
    """The inputs, and why they may not be the last of one run."""
    if len(sources) != 1 or read.tag not in (None, *MAIN_MODELS, *OTHER_MODELS):
        message = "--last takes one run, and no --tag but a model's, such as unet_ema or critic"
        raise CkptError("usage", message, hint="Or name each checkpoint, without --last.")
    saves = one_for_each_step(everything := saves_of(sources[0]))
    steps = {save.step for save in saves[-count:]}
    notes += [repeat_note(save) for save in everything if save not in saves and save.step in steps]
    if unfinished := unfinished_among(saves[-count:], saves, read):
        notes.append(f"Passed over {some_of(save.name for save in unfinished)}, which is being written.")
    saves = [save for save in saves if save not in unfinished]
    if killed := killed_among(saves, read):
        notes.append(f"Passed over {some_of(save.name for save in killed)}, which the trainer did not finish.")
    saves = [save for save in saves if save not in killed]
    if len(saves) < count:
        raise CkptError(
            "usage", f"has only {counted(len(saves), 'checkpoint')}, and --last asks for {count}", sources[0]
        )
    if unordered := [save.name for save, point in points_of(saves).items() if point is None and len(saves) > count]:
        message = f"records no step for {some_of(unordered)}, so the last {count} are not known"
        raise CkptError("ambiguous-path", message, sources[0], "Name each checkpoint, without --last.")
    return saves[-count:], _several_runs(saves, count, sources[0])


def _several_runs(saves: Sequence[Save], count: int, run: Location) -> list[Problem]:
    """The highest steps may be those of a run that was abandoned, even if all of them are of that run."""
    suspects = {*saves[-count:], *written_after(saves[-1], saves[:-count])}
    others = of_other_runs(saves[-1], saves, suspects)
    if not others:
        return []
    highest = list(others)[-1]
    message = f"holds two runs: {highest.name} is not of the run of {saves[-1].name}, as {others[highest]}"
    hint = "Name each checkpoint, without --last."
    if len(others) >= count:
        command = hints.command("average", *(save.own_path for save in list(others)[-count:]), "--output", "OUT")
        hint += f" For the run of {highest.name}: {command}"
    return [Problem("several-runs", message, str(run), hint)]


def _factors(weights: str | Sequence[float] | None, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    hint = "Give one number for each checkpoint, as in 1,1,2. With --last, the oldest comes first."
    try:
        factors = [float(each) for each in (weights.replace(",", " ").split() if isinstance(weights, str) else weights)]
    except (TypeError, ValueError):
        raise CkptError("usage", f"--weights {weights} is not a list of numbers", hint=hint) from None
    if len(factors) != count:
        raise CkptError("usage", f"there are {counted(len(factors), 'weight')} for {count} checkpoints", hint=hint)
    if not all(abs(factor) < 1e30 for factor in factors) or math.fsum(factors) <= 1e-9 * max(map(abs, factors)):
        raise CkptError("usage", "the weights must be finite, and their sum more than 0", hint=hint)
    return factors
