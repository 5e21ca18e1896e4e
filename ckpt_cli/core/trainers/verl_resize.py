"""What verl needs on another number of GPUs besides its rank files: the place in the data, and its settings."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Resized

_RANK_DATA = re.compile(r"data_(\d{1,9})\.pt")
_SAMPLES = "samples_yielded"
_START_EPOCH = "Without its data_N.pt files, verl starts the epoch again. If that will do, move them away."


def resize_loop(plan: Resized, old_size: int) -> None:
    """PPO has one loader for all ranks, so its `data.pt` stays as it is. SFT has one for each data rank."""
    size = plan.world_size
    loaders = {int(match[1]): name for name in plan.kept if (match := _RANK_DATA.fullmatch(name))}
    settings = f"Start the new run on {counted(size, 'GPU')} in all, with the same FSDP strategy and wrap policy"
    if plan.has_replicas:
        settings += ", and set `fsdp_size` to -1: the copy is sharded over all ranks, with no replicas"
    else:
        settings += ", and with `fsdp_size` at -1"
    plan.notes.append(f"{settings}. Random states are per rank, so dropout and sampling will draw differently.")
    if not loaders:
        plan.notes.append(
            "To keep the global batch size, leave `train_batch_size` and `ppo_mini_batch_size` as they are. Each, "
            f"times `rollout.n`, must divide by the data ranks ({size:,} without sequence parallelism), and "
            "`ppo_micro_batch_size_per_gpu` must divide a rank's share of a mini-batch."
        )
    elif loaders.keys() == {0} and old_size > 1:
        plan.notes.append(
            "One loader fed all ranks, as in the SFT trainer on Ray, and the new run must again have one. To keep the "
            "global batch size, leave `data.train_batch_size` as it is."
        )
    else:
        _deal_loaders(plan, {rank: plan.kept.pop(name) for rank, name in sorted(loaders.items())}, old_size)


def _deal_loaders(plan: Resized, loaders: dict[int, Location], old_size: int) -> None:
    """The sampler deals one order out to the ranks in turn, so the samples that all have seen are its beginning."""
    old_count, first = len(loaders), next(iter(loaders.values()))
    if list(loaders) != list(range(old_count)) or old_size % old_count:
        message = f"has {counted(old_count, 'data_N.pt file')}, which cannot be all of {counted(old_size, 'rank')}"
        raise UnsupportedError("data-position", message, first.parent, _START_EPOCH)
    if old_size == 1 and plan.world_size > 1:
        message = "is of a run on one GPU, so nothing shows whether the new run has one loader or one for each rank"
        raise UnsupportedError("data-position", message, first, _START_EPOCH)
    group = old_size // old_count
    if plan.world_size % group:
        message = f"has one loader for every {group} ranks, as with that `ulysses_sequence_parallel_size`"
        raise UnsupportedError("sequence-parallel", message, first.parent, f"Choose a multiple of {group} ranks.")
    count, states = plan.world_size // group, [read_torch(each.open()) for each in loaders.values()]
    samplers = [_sampler_in(state, location) for state, location in zip(states, loaders.values(), strict=True)]
    if len({(each[_SAMPLES], batches) for each, batches in samplers}) > 1:
        raise UnsupportedError("data-position", "its ranks are at different places", first.parent, _START_EPOCH)
    sampler, batches = samplers[0]
    seen = sampler[_SAMPLES] * old_count
    sampler[_SAMPLES] = seen // count
    plan.files += [partial(torch_file, f"data_{rank}.pt", states[0]) for rank in range(count)]
    note = _batch_note(seen // batches if batches else 0, count)
    if group > 1:
        note += f" Keep `ulysses_sequence_parallel_size` at {group}."
    plan.notes.append(note)


def _sampler_in(state: Any, location: Location) -> tuple[dict[str, int], int]:
    """The count of samples in the state of torchdata's StatefulDataLoader, to be changed; and that of batches."""
    snapshot = _part(state, "_snapshot")  # only with worker processes
    main = _part(snapshot, "_main_snapshot") or state
    sampler, batches = _part(main, "_sampler_iter_state"), _part(main, "_sampler_iter_yielded")
    fetchers = [state, *(_part(snapshot, "_worker_snapshots") or {}).values()]
    is_counted = isinstance(sampler, dict) and list(sampler) == [_SAMPLES] and isinstance(sampler[_SAMPLES], int)
    has_own_state = any(_part(each, key) for each in fetchers for key in ("dataset_state", "fetcher_state"))
    if not is_counted or not isinstance(batches, int) or has_own_state:
        message = "holds more of a sampler or a data set than a count of samples, which cannot be dealt out again"
        raise UnsupportedError("data-position", message, location, _START_EPOCH)
    return sampler, batches


def _part(state: Any, key: str) -> Any:
    return state.get(key) if isinstance(state, dict) else None


def _batch_note(total: int, count: int) -> str:
    share, surplus = divmod(total, count)
    if surplus:
        nearest = " or ".join(f"{each * count:,}" for each in (share, share + 1) if each)
        return (
            f"The global batch size of {total:,} cannot be kept on {counted(count, 'data rank')}: set "
            f"`data.train_batch_size` to {nearest}. Schedules and epochs that count steps will shift."
        )
    if not total:
        return "To keep the global batch size, leave `data.train_batch_size` as it is."
    return (
        f"To keep the global batch size, leave `data.train_batch_size` at {total:,}. "
        f"`micro_batch_size_per_gpu` must divide {share:,}."
    )
