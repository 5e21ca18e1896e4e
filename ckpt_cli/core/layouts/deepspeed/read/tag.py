"""Reads a tag folder into a table: data parallelism is undone first, then experts and stages, then slices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError
from ckpt_cli.core.io.location import File
from ckpt_cli.core.layouts.deepspeed.read import moe, pipeline, universal, zero0
from ckpt_cli.core.layouts.deepspeed.read.masters import MasterReader
from ckpt_cli.core.layouts.deepspeed.read.module import Module, assemble, flattened, unlisted_ties
from ckpt_cli.core.layouts.deepspeed.read.rank_models import read_rank_models
from ckpt_cli.core.layouts.deepspeed.read.ranks import MISSING_HINT, RankSet, fast_writer_names, load_rank_sets
from ckpt_cli.core.layouts.deepspeed.read.records import DEEPSPEED_KEYS, ModelFile, loss_scale_in, step_of
from ckpt_cli.core.layouts.deepspeed.tag_files import TagFiles
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Role, Tensor
from ckpt_cli.core.table.run import Engine, RunState, model_parallel_mesh


@dataclass
class _Findings:
    files: list[File] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    expert_parallel: int = 1


def read_tag(tag: TagFiles, options: ReadOptions) -> Checkpoint:
    sets = load_rank_sets(tag, with_shards=not (options.without_masters or tag.is_universal))
    model = sets[0].model
    _refuse_unread_kinds(tag, sets, options)
    found = _Findings([file for ranks in sets for file in (ranks.model.file, *(each.file for each in ranks.shards))])
    found.warnings += [warning for ranks in sets for warning in ranks.warnings]
    found.warnings += fast_writer_names(tag, model) if options.for_resume else []
    tp_size = _tensor_parallel_size(tag, sets)

    whole: dict[str, Tensor] = {}
    optimizer = sets[0].shards[0].inner if sets[0].shards else model.saved.get("optimizer")
    if tag.is_universal and not options.without_masters:
        whole, master_files = universal.read_masters(tag, sets, options.thorough)
        optimizer_files, optimizer = universal.read_optimizer(tag)
        found.files += master_files + optimizer_files
    modules = [_read_module(tag, sets[rank::tp_size], rank, whole, options, found) for rank in range(tp_size)]
    for module in modules:
        module.masters_are_merged = tag.is_universal and (tp_size > 1 or moe.has_experts(tag, model))
    tables = [assemble(module) for module in modules]
    if sets[0].is_stage_3 and model.saved.get("shared_params") is not None:  # only the first rank lists ties
        found.warnings += unlisted_ties(modules[0], tables[0], model.saved["module"])
        left_out = moe.leave_out_router_aliases(model, tables[0])
        found.warnings += [] if options.for_resume else left_out  # an engine makes them again
    found.warnings += [warning for module in modules for warning in module.warnings]
    notes: list[str] = []
    if tp_size == 1:
        entries = tables[0]
    else:
        from ckpt_cli.core.layouts.deepspeed.read.merging import merged  # few tags need it, and start-up counts

        entries, notes = merged(tables, whole, tag.folder, model, options)

    run = _run_state(sets, optimizer, tp_size, found.expert_parallel)
    has_masters = tag.is_universal or any(tag.shards.values()) or model.expects_shards or zero0.keeps_masters(optimizer)
    return Checkpoint(
        tag.folder,
        _layout_name(tag, sets[0]),
        entries,
        found.files,
        replace(run, has_skipped_masters=options.without_masters and has_masters),
        client_state={key: value for key, value in model.saved.items() if key not in DEEPSPEED_KEYS},
        module_versions=getattr(model.saved["module"], "state", None),
        notes=notes,
        warnings=list(dict.fromkeys(found.warnings)),
        problems=found.problems,
    )


def _refuse_unread_kinds(tag: TagFiles, sets: Sequence[RankSet], options: ReadOptions) -> None:
    model = sets[0].model
    hint = "Load it with DeepSpeed, and save it again with the default checkpoint engine."
    if model.setting("nebula", "enabled"):
        raise UnsupportedError("nebula", "was written through Nebula, whose format is not read", tag.folder, hint)
    if model.setting("datastates_ckpt"):  # its section alone switches it on
        message = "was written through DataStates, whose format is not read"
        raise UnsupportedError("datastates", message, tag.folder, hint)
    if options.without_masters and sets[0].is_stage_3:
        hint = f"Leave out {hints.arguments('--without-masters')}."
        raise CkptError("usage", "at stage 3 the model files hold no weights", tag.folder, hint)
    if moe.has_experts(tag, model):
        if len(sets) > 1 or tag.layers or model.saved.get("folding"):
            raise moe.refusal(model, "MoE layers together with tensor or pipeline parallelism")
        if (tag.is_universal or sets[0].is_stage_3) and not moe.autoep_layers(model):
            raise moe.refusal(model, "DeepSpeed MoE layers at stage 3 or in the universal format")
    is_shuffled = model.setting("zero_optimization", "round_robin_gradients") and not sets[0].is_stage_3
    if tag.is_universal and is_shuffled and sets[0].world_size > 1 and not options.without_masters:
        raise UnsupportedError(
            "universal-round-robin",
            "was made from a run with round_robin_gradients, whose weights ds_to_universal gives the wrong names",
            tag.folder,
            "Convert the original tag instead. "
            f"If it is gone, {hints.arguments('--without-masters')} takes the 16-bit weights.",
        )


def _tensor_parallel_size(tag: TagFiles, sets: Sequence[RankSet]) -> int:
    model = sets[0].model
    recorded = model.saved.get("checkpoint_parallel_dimensions")
    if model.saved["module"] is not None:
        return len(sets)
    if isinstance(recorded, dict):
        size = recorded["tp_degree"]
    else:
        size = max(tag.layers) + 1 if tag.layers else 1 if tag.is_universal else 0
    if not size or len(sets) % size:
        raise DamagedError(
            "missing-layer", "is of a pipeline, but its layer files are missing", tag.folder, MISSING_HINT
        )
    return int(size)


def _read_module(
    tag: TagFiles,
    stages: Sequence[RankSet],
    tp_rank: int,
    whole: dict[str, Tensor],
    options: ReadOptions,
    found: _Findings,
) -> Module:
    """`stages` are the rank sets of one tensor-parallel rank: one for each pipeline stage."""
    first = stages[0]
    model, is_pipeline = first.model, first.model.saved["module"] is None
    experts = None
    if is_pipeline:
        saved, layer_files = pipeline.read_layers(tag.layers[tp_rank])
        found.files += layer_files
    else:
        saved = flattened(model.saved["module"])
        if moe.has_experts(tag, model):
            experts = moe.Experts(tag, model, saved, in_files=not (first.is_stage_3 or tag.is_universal))
            saved = experts.saved
            found.files += experts.files
    module = Module(
        tag.folder,
        saved,
        buffers=[name for ranks in stages for name in ranks.model.buffer_names],
        aliases=model.saved.get("shared_params") or {},
        cloned=(is_pipeline or experts is not None) and not first.is_stage_3,
    )
    if tag.is_universal or options.without_masters:
        module.masters = dict(whole)
    else:
        reader = MasterReader(tag, saved, module.cloned, experts)
        masters = reader.read(stages)
        module.masters, module.warnings = masters.tensors, masters.warnings
        found.files += reader.files
        found.problems += reader.problems
        found.expert_parallel = max(found.expert_parallel, reader.expert_parallel)
    module.is_own_master = not (first.shards or whole) and (
        options.without_masters or not zero0.keeps_masters(model.saved.get("optimizer"))
    )
    _add_frozen(module, tag, first, options, found)
    if experts is not None:
        lost = Absent("this expert parameter is not in the optimizer, and no expert file was saved", is_untrained=True)
        module.frozen |= {
            name: lost
            for name, value in saved.items()
            if value is None and experts.is_expert(name) and name not in module.masters
        }
    if is_pipeline:
        pipeline.name_tied_layers(module)
        if saved or not tag.is_universal:
            pipeline.require_every_layer(module)
        else:
            reason = "a universal checkpoint of a pipeline has no layer files, so no buffers"
            module.frozen |= dict.fromkeys(module.buffers, Absent(reason))
            message = "a universal checkpoint of a pipeline holds no frozen parameters, if the model had any"
            module.warnings.append(Problem("frozen-not-saved", message, str(tag.folder)))
    return module


def _add_frozen(module: Module, tag: TagFiles, ranks: RankSet, options: ReadOptions, found: _Findings) -> None:
    if ranks.is_stage_3:
        module.placeholder = ranks.placeholder
        others = read_rank_models(tag, ranks, options.thorough)
        module.frozen = others.frozen
        found.files += others.files
        found.problems += [] if tag.is_universal else others.problems
        return
    for name, tensor in (ranks.model.saved.get("frozen_param_fragments") or {}).items():
        # The module's own entry is preferred: under MoE, only it has an expert's global number.
        own = module.saved.get(name)
        tensor = own if isinstance(own, TorchTensor) else tensor
        if isinstance(tensor, TorchTensor) and name not in module.masters:
            module.frozen[name] = Tensor(tensor.shape, tensor.data, Role.FROZEN)


def _layout_name(tag: TagFiles, ranks: RankSet) -> str:
    if tag.is_universal:
        return "universal"
    return "bf16-optimizer" if ranks.shards and ranks.shards[0].stage is None else f"zero{ranks.stage}"


def _run_state(sets: Sequence[RankSet], optimizer: Any, tp_size: int, expert_parallel: int) -> RunState:
    ranks, model = sets[0], sets[0].model
    if ranks.shards:
        groups, step = ranks.shards[0].param_groups, ranks.shards[0].step
    else:
        states, groups = zero0.inner_optimizer(optimizer)
        step = step_of([state for group in states for state in group], groups)
    version = model.saved.get("ds_version")
    return RunState(
        Engine.DEEPSPEED,
        step=model.count("global_steps"),
        world_size=ranks.world_size,
        mesh=model_parallel_mesh(tp_size, len(sets) // tp_size, expert_parallel),
        zero_stage=ranks.stage,
        precision=model.precision,
        samples=model.count("global_samples"),
        skipped_steps=model.count("skipped_steps"),
        optimizer_step=step,
        engine_version=version if isinstance(version, str) else None,
        config=model.saved.get("ds_config"),
        groups=[{key: value for key, value in group.items() if key != "params"} for group in groups],
        scheduler=model.saved.get("lr_scheduler"),
        loss_scale=loss_scale_in(optimizer) if isinstance(optimizer, dict) else None,
        excludes_frozen=_excludes_frozen(model, ranks.stage),
    )


def _excludes_frozen(model: ModelFile, stage: int) -> bool | None:
    if model.version < (0, 10, 1):
        return False if model.version else None
    if stage < 2 or "frozen_param_shapes" not in model.saved:
        return None
    return model.saved["frozen_param_shapes"] is None
