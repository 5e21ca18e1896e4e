"""What a given model can take from a checkpoint, and how to ask DeepSpeed for it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpt_cli.core.adapters.finding import with_saved_embeddings
from ckpt_cli.core.adapters.keys import in_adapter_file, is_adapter_key
from ckpt_cli.core.adapters.layers import adapters_of
from ckpt_cli.core.adapters.placement import fit_to
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.matching.comparing import match_across
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.runs.health import Health
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.registry import named


def fitted_to(model: Checkpoint, health: Health) -> Health:
    """`health`, lowered to `partial` where keys or shapes differ from the model's."""
    checkpoint, source = health.checkpoint, health.save.source
    if checkpoint is None or source is None:
        return health
    run = checkpoint.run
    is_cut = run.tensor_parallel > 1
    if is_cut:  # only now must its slices be merged
        options = ReadOptions(also=health.save.also, without_masters=health.without_masters)
        checkpoint = open_source(source, options)
    report = match_across(checkpoint, model)
    if report.loads or _lacks_only_frozen(report):
        return health
    if any(map(is_adapter_key, checkpoint.entries)) and not any(map(is_adapter_key, model.entries)):
        return _on_base(health, checkpoint, model)
    limit = Problem("model-mismatch", f"does not fit {model.location}. {report.verdict}", str(health.save.path))
    if not report.loaded:
        return replace(health, level=None, limits=[*health.limits, limit])
    # DeepSpeed raises on a shape that differs, and at stage 3 it fills parameters by position, not by name.
    is_loadable = not report.shape_mismatch and run.zero_stage != 3
    lowered = health.lowered(Level.PARTIAL, limits=[limit])
    return replace(lowered, trainer_can_load=health.trainer_can_load and is_loadable)


def _lacks_only_frozen(report: Match) -> bool:
    """The run left them out on purpose, and has them again as soon as it has built its model."""
    run = report.checkpoint.run
    if run.excludes_frozen:
        return bool(report.loaded) and all(
            each.cause.is_harmless or each.cause.kind == "not-saved" for each in report.groups
        )
    # An adapter's own file has no adapter names in its keys, which PEFT puts back on loading.
    wanted = {in_adapter_file(name): tensor.shape for name, tensor in report.model.tensors.items()}
    saved = report.checkpoint.tensors
    return any(map(is_adapter_key, saved)) and all(wanted.get(name) == each.shape for name, each in saved.items())


def _on_base(health: Health, checkpoint: Checkpoint, base: Checkpoint) -> Health:
    """The run wraps its base with PEFT before it resumes, so the question is whether the adapter fits that base."""
    try:
        adapters = adapters_of(with_saved_embeddings(checkpoint))
        unfit = [str(each) for adapter in adapters for each in fit_to(adapter, base).misfits]
    except CkptError as error:
        unfit = [f"it {error.message}"]
    if unfit:
        message = f"is of an adapter that does not fit {base.location}: {folded_text(unfit, 3)}"
        return replace(
            health,
            level=None,
            limits=[*health.limits, Problem("model-mismatch", message, str(health.save.path))],
        )
    note = f"Its adapter fits {base.location}. Wrap that model with the run's PEFT config before resuming."
    return replace(health, notes=[*health.notes, note])


def resuming_call(health: Health, level: Level, path: Location, is_pointed_at: bool) -> list[str]:
    """`is_pointed_at` says whether `latest` names the chosen tag, by now."""
    checkpoint, arguments = health.checkpoint, load_arguments(health, level, path)
    assert checkpoint is not None
    lacks_frozen = arguments is not None and not arguments["load_module_strict"]
    before = [] if is_pointed_at else ["# Run this command with --apply first: the call loads what `latest` names."]
    marked = [trainer for trainer in health.save.trainers if trainer.is_marked(health.save.usual_names)]
    # A trainer's own resume restores more than the engine's: the data position, callbacks and random states.
    for trainer in filter(None, [*marked, named(checkpoint.framework)]):
        lines = []
        if level is Level.FULL:
            lines = trainer.resume_call(str(path), lacks_frozen, before)
        elif checkpoint.run.is_deepspeed:
            masters = ", without_masters=True" if health.without_masters else ""
            lines = trainer.restart_call(f"ckpt_cli.open_checkpoint({str(path)!r}{masters})", _asking(health, level))
        if lines:
            return lines
    if arguments is not None and not level.reaches(Level.NO_SCHEDULER):
        # Some releases of DeepSpeed keep their old masters here, and the first step undoes the load.
        tag = f"{arguments['load_dir']!r}, tag={arguments['tag']!r}"
        return [f'ckpt_cli.resume(engine, {tag}, at_least="{level}")']
    if arguments is not None:
        return ["engine.load_checkpoint(", *(f"    {name}={value!r}," for name, value in arguments.items()), ")"]
    if level is not Level.PARTIAL and not health.is_slimmed:
        return []
    if checkpoint.run.is_deepspeed and not health.is_slimmed:
        return [f'ckpt_cli.resume(engine, {str(path)!r}, at_least="partial")']
    return [f"ckpt_cli.load_into(model, {str(path)!r}{_asking(health, level)})"]


def _asking(health: Health, level: Level) -> str:
    """The arguments with which `load_into` takes less than the whole model."""
    checkpoint = health.checkpoint
    assert checkpoint is not None
    if level is Level.PARTIAL:
        return ", strict=False"
    if not checkpoint.run.is_deepspeed and any(map(is_adapter_key, checkpoint.entries)):
        return ", allow_missing=True, auto_rename=True"  # an adapter's file lacks the base, and the adapter's name
    lacks_frozen = checkpoint.run.excludes_frozen
    return ", allow_missing=True" if lacks_frozen or checkpoint.absent else ""


def load_arguments(health: Health, level: Level, path: Location) -> dict[str, Any] | None:
    """For `engine.load_checkpoint`, once the save lies at `path`. None where that cannot load it."""
    save, checkpoint = health.save, health.checkpoint
    if checkpoint is None or not checkpoint.run.is_deepspeed or save.source is None or not health.trainer_can_load:
        return None
    if save.is_wrapped:
        folder, tag = path, save.source.name
    elif path == save.path:
        folder, tag = save.source.save_folder, save.source.name
    else:
        folder, tag = path.parent, path.name
    arguments: dict[str, Any] = {"load_dir": str(folder), "tag": tag, **level.load_arguments}
    if checkpoint.run.excludes_frozen or "adapter_config.json" in save.names:
        arguments["load_module_strict"] = False
    if checkpoint.run.scheduler is None:  # DeepSpeed would hand a scheduler the saved None
        arguments["load_lr_scheduler_states"] = False
    return arguments
