#!/usr/bin/env python3
"""Make the corpus cases written by current DeepSpeed, with ground truth from the live engine.

    python make_deepspeed_cases.py OUT                  make every case under OUT
    python make_deepspeed_cases.py OUT 'z3-*' 'pipe-*'  make the cases that match
    python make_deepspeed_cases.py OUT --list           list them
    python make_deepspeed_cases.py OUT --resume         resume from the stored "resume" cases

Needs Linux, torch (the CPU build will do), deepspeed, safetensors, numpy, g++ and ninja. The AutoEP
cases need transformers; the NVMe cases need libaio and its headers.

Running DeepSpeed on CPU
------------------------
* Set DS_ACCELERATOR=cpu before importing it and call deepspeed.init_distributed("gloo").
* Importing is the slow part, so this script imports once and forks one process per rank. Fresh
  processes also matter because DeepSpeed keeps its process groups in globals. For a script of your own:
      DS_ACCELERATOR=cpu GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 \\
          torchrun --nproc-per-node 3 --master-addr 127.0.0.1 --master-port 29621 train.py
* The first run compiles DeepSpeed's C++ ops, which takes minutes. "torch_adam": true avoids one of them.
* DeepSpeed refuses fp16 on a CPU without fp16 instructions; those cases are then skipped.
* Not possible with 0.20.3: the "fast" checkpoint writer (an op it needs has no CPU build) and MiCS (removed).

A case folder
-------------
ckpt/                       what DeepSpeed saved, less the scripts it copies in
expected.safetensors        every tensor of the un-partitioned model's state_dict(), tied names included:
                            the master value of optimized parameters, other floating tensors upcast to
                            fp32, integer and bool tensors as they are. Buffers are rank 0's. Experts have their
                            global numbers; a pipeline has the names of its one-stage PipelineModule.
expected_optim.safetensors  "<param>.exp_avg" and "<param>.exp_avg_sq"; a tied parameter under its first name
case.json                   about, path, deepspeed, torch, stage, world_size, precision, features,
                            global_steps, non_tensor_keys, ds_config, and:
    stock         how zero_to_fp32 does against expected: "exact", "wrong: ..." or "fails: ..."
    tied          second name -> first name of each shared parameter
    not_stored    state_dict keys that cannot be rebuilt from the checkpoint; expected omits them
    stored_as     expected name -> the only name the files know it by; a reader may give either
    tags          with several tags: each tag's global_steps and expected file
    client_state  a plain-JSON view of what was passed as client_state
    resume        how to rebuild the model; see resume() below
"""

import os

os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import argparse
import contextlib
import copy
import dataclasses
import enum
import fnmatch
import importlib
import itertools
import json
import multiprocessing
import random
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
import types
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from deepspeed_case_models import MICRO_BATCH, TinyLM, pipeline_lm, tiny_mixtral
from safetensors.torch import load_file, save_file

MOMENTS = ("exp_avg", "exp_avg_sq")
CASE_TIMEOUT = 120  # seconds
PORTS = itertools.cycle(range(29620, 29640))


# ---- Layouts: how the ranks' models add up to the un-partitioned one ----


class DataParallel:
    """Every rank has the whole model."""

    shards = 1  # the first `shards` ranks hold the pieces of a split tensor

    def global_name(self, name, model):
        return name

    def split_dim(self, name):
        return None

    def starting_state(self, state):
        """The state_dict from before deepspeed.initialize, under the names the engine will use."""
        return state

    def parameter_groups(self, groups):
        return groups

    def data_rank(self, engine):
        return dist.get_rank()

    def step(self, engine, batches):
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(*next(batches)))
            engine.step()


class Pipeline(DataParallel):
    """Each stage has some layers; names are those of the PipelineModule built with one stage."""

    def data_rank(self, engine):
        return engine.grid.get_data_parallel_rank()

    def step(self, engine, batches):
        engine.train_batch(batches)


class Experts(DataParallel):
    """DeepSpeed MoE: each rank numbers its own experts from 0."""

    def global_name(self, name, model):
        match = re.fullmatch(r"(.*)(\.deepspeed_moe\.experts\.deepspeed_experts\.)(\d+)(\..*)", name)
        if not match:
            return name
        layer = model.get_submodule(match[1])
        first = dist.get_rank() % layer.ep_size * layer.num_local_experts
        return f"{match[1]}{match[2]}{first + int(match[3])}{match[4]}"

    def parameter_groups(self, groups):
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        named = [{**group, "name": f"group{index}"} for index, group in enumerate(groups)]
        return split_params_into_different_moe_groups_for_optimizer(named)


class TensorParallel(DataParallel):
    """AutoTP: `column` layers are split along their outputs, `row` layers along their inputs."""

    def __init__(self, shards, column, row):
        self.shards, self.column, self.row = shards, column, row

    def config(self):
        specs = [
            {"patterns": [rf".*\.{layer}\.weight$" for layer in layers], "partition_type": kind}
            for kind, layers in (("column", self.column), ("row", self.row))
        ]
        return {
            "tensor_parallel": {
                "autotp_size": self.shards,
                "partition_config": {"use_default_specs": False, "layer_specs": specs},
            }
        }

    def split_dim(self, name):
        layer, kind = ("." + name).split(".")[-2:]
        if layer in self.column:
            return 0
        return 1 if layer in self.row and kind == "weight" else None

    def data_rank(self, engine):
        return dist.get_rank() // self.shards


class AutoExperts(DataParallel):
    """AutoEP swaps in its own layer, with experts stacked in w1, w2 and w3. Expected keeps its names."""

    def __init__(self, shards):
        self.shards = shards

    def config(self):
        return {
            "expert_parallel": {
                "enabled": True,
                "autoep_size": self.shards,
                "preset_model": "mixtral",
                "use_grouped_mm": False,
            }
        }

    def split_dim(self, name):
        return 0 if re.search(r"\.experts\.w[123]$", name) else None

    def starting_state(self, state):
        renamed = {}
        for name, tensor in state.items():
            if name.endswith(".experts.gate_up_proj"):
                prefix = name.removesuffix("gate_up_proj")
                renamed[prefix + "w1"], renamed[prefix + "w3"] = tensor.chunk(2, dim=1)
            else:
                renamed[
                    name.replace(".experts.down_proj", ".experts.w2").replace(".mlp.gate.", ".mlp.router.gate.")
                ] = tensor
        return renamed


# ---- Describing a case ----


def one_group(named):
    return [{"params": [param for _, param in named]}]


def decay_groups(named):
    """The usual recipe: no weight decay on biases and norms."""
    return [
        {"params": [param for _, param in named if param.dim() > 1]},
        {"params": [param for _, param in named if param.dim() <= 1], "weight_decay": 0.0},
    ]


def groups_by_pattern(*patterns):
    """One group for each name pattern, then the remaining parameters in reverse order."""

    def split(named):
        groups = [[] for _ in range(len(patterns) + 1)]
        for name, param in named:
            index = next((i for i, pattern in enumerate(patterns) if matches(name, [pattern])), -1)
            groups[index].append(param)
        groups[-1].reverse()
        return [{"params": params, "lr": 0.01 / (index + 1)} for index, params in enumerate(groups)]

    return split


@dataclasses.dataclass
class Case:
    """The name gives the basics: z<stage>-<precision>-w<world size>, in any position."""

    name: str
    about: str
    features: str = ""  # separated by spaces
    model: Callable = TinyLM
    layout: DataParallel = dataclasses.field(default_factory=DataParallel)
    groups: Callable = one_group
    zero: dict = dataclasses.field(default_factory=dict)  # added to "zero_optimization"
    config: dict = dataclasses.field(default_factory=dict)  # added to the DeepSpeed config
    frozen: tuple = ()  # name patterns
    left_out: tuple = ()  # name patterns of trainable parameters that the optimizer is not given
    lost: tuple = ()  # patterns of state_dict keys that DeepSpeed's files give no way to rebuild
    stored_as: dict = None  # see case.json above
    native_adam: bool = False  # DeepSpeed's compiled Adam in place of torch's
    zero_init: bool = False  # build the model under deepspeed.zero.Init
    exclude_frozen: bool = False
    client_state: Callable = None  # returns (client_state, its plain-JSON view)
    saves: tuple = ((3, None, True),)  # (after this step, tag, save_latest)
    universal: bool = False  # keep only what ds_to_universal makes of the checkpoint
    ops: tuple = ()  # op builders to compile first
    env: dict = dataclasses.field(default_factory=dict)
    large: bool = False  # too big to store: made only when named in full

    def __post_init__(self):
        stage, self.precision, world_size = re.search(r"z(\d)-(fp32|bf16|fp16)-w(\d+)", self.name).groups()
        self.stage, self.world_size = int(stage), int(world_size)
        self.seed = zlib.crc32(self.name.encode())

    def ds_config(self):
        adam = {"lr": 0.01, "weight_decay": 0.01} | ({} if self.native_adam else {"torch_adam": True})
        zero = {"stage": self.stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        if self.stage == 3:
            zero["stage3_param_persistence_threshold"] = 10
        config = {
            "train_micro_batch_size_per_gpu": MICRO_BATCH,
            "optimizer": {"type": "AdamW", "params": adam},
            "zero_optimization": zero | self.zero,
        }
        if self.precision == "bf16":
            config["bf16"] = {"enabled": True}
        if self.precision == "fp16":
            config["fp16"] = {"enabled": True, "initial_scale_power": 6}
        if hasattr(self.layout, "config"):
            config |= self.layout.config()
        return copy.deepcopy(config | self.config)


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def foreign_module(name, *classes):
    """Make `classes` pickle as members of a module that exists only in this process."""
    module = sys.modules[name] = types.ModuleType(name)
    for cls in classes:
        cls.__module__, cls.__qualname__ = name, cls.__name__
        setattr(module, cls.__name__, cls)


def foreign_client_state():
    class Phase(enum.Enum):
        WARMUP = "warmup"

    @dataclasses.dataclass
    class RunInfo:
        name: str
        phase: Phase
        losses: torch.Tensor

    foreign_module("acme_training", Phase, RunInfo)
    args = {"lr": 0.01, "data": "data/train.jsonl", "layers": [1, 2]}
    state = {
        "epoch": 1,
        "args": argparse.Namespace(**args),
        "best_loss": np.float64(2.5),
        "run": RunInfo("demo", Phase.WARMUP, torch.tensor([3.0, 2.5])),
        "numpy_rng": np.random.RandomState(7).get_state(),
        "python_rng": random.Random(7).getstate(),
    }
    view = {
        "epoch": 1,
        "args": args,
        "best_loss": 2.5,
        "run": "<acme_training.RunInfo>",
        "numpy_rng": "<numpy RandomState(7) state>",
        "python_rng": "<random.Random(7) state>",
    }
    return state, view


# ---- Ground truth, read from the live engine. Every rank must call these together. ----


def gathered(params, **kwargs):
    return deepspeed.zero.GatheredParameters([param for param in params if hasattr(param, "ds_id")], **kwargs)


def upcast(tensor):
    tensor = tensor.detach()
    return (tensor.float() if tensor.is_floating_point() else tensor).clone(memory_format=torch.contiguous_format)


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.numpy().tobytes() == b.numpy().tobytes()


def master_state(engine, param, moment=None):
    """The optimizer's master copy of `param`, or one of its moments; None if it does not own `param`."""
    optimizer = engine.optimizer

    def read(master):
        return engine.basic_optimizer.state[master][moment] if moment else master

    def locate(groups):
        return next(
            (
                (number, index)
                for number, group in enumerate(groups)
                for index, owned in enumerate(group)
                if owned is param
            ),
            None,
        )

    if optimizer is engine.basic_optimizer:  # fp32 without ZeRO: the parameter is its own master
        return read(param) if locate(group["params"] for group in optimizer.param_groups) else None

    if hasattr(param, "_hp_mapping") and engine.zero_round_robin_gradients():
        # The safe_get functions miss the shuffle. The parameter is a view of a flat 16-bit buffer, and
        # its master is at the same place in the flat master.
        number, _ = locate(optimizer.bit16_groups)
        part, ranks = (read(optimizer.single_partition_of_fp32_groups[number]), optimizer.real_dp_process_group[number])
        parts = [torch.empty_like(part) for _ in range(dist.get_world_size(ranks))]
        dist.all_gather(parts, part.detach(), group=ranks)
        start = (param.data_ptr() - optimizer.bit16_groups_flat[number].data_ptr()) // param.element_size()
        return torch.cat(parts)[start : start + param.numel()].view(param.shape)

    place = locate(getattr(optimizer, "fp16_groups", []))  # stage 3, and 16-bit without ZeRO
    if hasattr(param, "_hp_mapping") or (place and engine.zero_optimization()):
        return safe_get_full_optimizer_state(param, moment) if moment else safe_get_full_fp32_param(param)
    if not place:
        return None

    number, index = place  # 16-bit without ZeRO, which the safe_get functions do not cover
    if hasattr(optimizer, "fp32_groups"):  # one master per parameter
        return read(optimizer.fp32_groups[number][index])
    start = sum(earlier.numel() for earlier in optimizer.fp16_groups[number][:index])  # one flat master per group
    return read(optimizer.fp32_groups_flat[number])[start : start + param.numel()].view(param.shape)


def merge_ranks(local, layout, split=True, may_differ=()):
    """Join every rank's {name: tensor}. Copies must agree, except those named in `may_differ`."""
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, local)
    merged = {}
    for name in dict.fromkeys(name for tensors in ranks for name in tensors):
        copies = [tensors[name] for tensors in ranks if name in tensors]
        dim = layout.split_dim(name) if split else None
        if dim is not None:
            copies = [torch.cat(copies[i : i + layout.shards], dim) for i in range(0, len(copies), layout.shards)]
        assert name in may_differ or all(same_bits(copies[0], other) for other in copies), f"ranks disagree on {name}"
        merged[name] = copies[0].clone()
    return merged


def live_state(engine, layout, with_moments=True):
    model = engine.module
    if with_moments and hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        # Stages 1 and 2 link the moments of only the first parameter group for safe_get; link them all.
        engine.optimizer._relink_hp_params_optimizer_state()
    state = types.SimpleNamespace(tied={}, non_tensor_keys=[], moments={}, finer_than_model=False)
    weights, moments, first_names, not_params = {}, {moment: {} for moment in MOMENTS}, {}, set()
    for local_name, value in model.state_dict(keep_vars=True).items():
        name = layout.global_name(local_name, model)
        if not torch.is_tensor(value):
            state.non_tensor_keys.append(name)
        elif not isinstance(value, torch.nn.Parameter):
            weights[name] = upcast(value)
            not_params.add(name)
        elif id(value) in first_names:
            state.tied[name] = first_names[id(value)]
            weights[name] = weights[state.tied[name]]
        else:
            first_names[id(value)] = name
            with gathered([value]):
                working = value.detach().clone()
            master = master_state(engine, value)
            weights[name] = upcast(working if master is None else master)
            if master is None:
                continue
            assert torch.equal(master.to(working.dtype), working), f"{name} is not its master, rounded"
            state.finer_than_model |= not torch.equal(master.float(), working.float())
            for moment in MOMENTS if with_moments else ():
                moments[moment][name] = upcast(master_state(engine, value, moment))
    state.weights = merge_ranks(weights, layout, may_differ=not_params)
    for moment in MOMENTS:
        state.moments |= {f"{name}.{moment}": t for name, t in merge_ranks(moments[moment], layout).items()}
    return state


# ---- Training and saving: runs on every rank, inside the case folder ----


def build_model(case):
    """The model, with each parameter drawn from its global name so that no two are alike."""
    torch.manual_seed(case.seed)
    with deepspeed.zero.Init(config_dict_or_path=case.ds_config()) if case.zero_init else contextlib.nullcontext():
        model = case.model()
    start = {}
    for local_name, param in model.named_parameters():
        name = case.layout.global_name(local_name, model)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), case.seed))
        with gathered([param], modifier_rank=0), torch.no_grad():
            start[name] = upcast(param.copy_(torch.randn(param.shape, generator=generator) / 2))
        param.requires_grad_(not matches(name, case.frozen))
    return model, merge_ranks(case.layout.starting_state(start), case.layout, split=False)


def train_and_save(case):
    layout = case.layout
    model, start = build_model(case)
    named = [
        (name, param)
        for name, param in model.named_parameters()
        if param.requires_grad and not matches(name, case.left_out)
    ]
    # Layouts that replace layers need DeepSpeed to collect the parameters after it has done so.
    groups = None if hasattr(layout, "config") else layout.parameter_groups(case.groups(named))
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=case.ds_config())

    # Test the ground-truth reader: before any step it must give back the model we started with.
    untrained = live_state(engine, layout, with_moments=False).weights
    for name, tensor in start.items():
        assert untrained[name].shape == tensor.shape, f"{name} was put together in the wrong shape"
        assert torch.allclose(untrained[name], tensor, rtol=2**-8, atol=1e-6), f"{name} was put together wrongly"

    generator = torch.Generator().manual_seed(case.seed + layout.data_rank(engine))
    batches = (model.batch(generator) for _ in itertools.count())
    client_state, client_view = case.client_state() if case.client_state else ({}, None)

    tags = {}
    for step, tag, save_latest in case.saves:
        while engine.global_steps < step:
            layout.step(engine, batches)
        engine.save_checkpoint(
            "ckpt",
            tag=tag,
            client_state=client_state,
            save_latest=save_latest,
            exclude_frozen_parameters=case.exclude_frozen,
        )
        state = live_state(engine, layout)
        assert engine.skipped_steps == 0
        assert all(t.isfinite().all() for t in state.weights.values())
        assert state.finer_than_model or case.precision == "fp32" or "bf16-masters" in case.features
        not_stored = [
            name
            for name in state.weights
            if matches(name, case.lost) or (case.exclude_frozen and matches(name, case.frozen))
        ]
        tag = tag or f"global_step{step}"
        tags[tag] = {"global_steps": step, "expected": f"expected_{tag}.safetensors"}
        if save_latest:
            latest_tag, latest = tag, state
        if dist.get_rank() == 0:
            save_file({k: v for k, v in state.weights.items() if k not in not_stored}, tags[tag]["expected"])

    if dist.get_rank() == 0:
        os.rename(tags[latest_tag]["expected"], "expected.safetensors")
        tags[latest_tag]["expected"] = "expected.safetensors"
        save_file(latest.moments, "expected_optim.safetensors")
        optional = {
            "tied": latest.tied,
            "not_stored": not_stored,
            "stored_as": case.stored_as,
            "tags": tags if len(tags) > 1 else None,
            "client_state": client_view,
            "resume": resume_recipe(case),
        }
        write_json(
            "case.json",
            {
                "about": case.about,
                "path": "ckpt",
                "deepspeed": deepspeed.__version__,
                "torch": torch.__version__,
                "stage": case.stage,
                "world_size": case.world_size,
                "precision": case.precision,
                "features": case.features.split(),
                "global_steps": tags[latest_tag]["global_steps"],
                "non_tensor_keys": latest.non_tensor_keys,
                "stock": None,
                **{key: value for key, value in optional.items() if value},
                "ds_config": case.ds_config(),
            },
        )


def resume_recipe(case):
    if "resume" in case.features.split():
        model = partial(case.model)
        return {"module": model.func.__module__, "class": model.func.__name__, "kwargs": model.keywords}
    return None


def resume():
    """Rebuild the engine from case.json alone, load the checkpoint, compare, and train on."""
    info = json.loads(Path("case.json").read_text())
    recipe = info["resume"]
    model = getattr(importlib.import_module(recipe["module"]), recipe["class"])(**recipe["kwargs"])
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=info["ds_config"])
    engine.load_checkpoint(info["path"])
    assert engine.global_steps == info["global_steps"]
    state = live_state(engine, DataParallel())
    for found, file in ((state.weights, "expected.safetensors"), (state.moments, "expected_optim.safetensors")):
        problems = differences(found, load_file(file))
        assert not problems, problems
    DataParallel().step(engine, iter([model.batch(torch.Generator().manual_seed(dist.get_rank()))]))


# ---- After training ----


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=2) + "\n")


def convert_to_universal(folder, log):
    ckpt = folder / "ckpt"
    tag = (ckpt / "latest").read_text()
    with open(log, "a") as output:
        subprocess.run(
            [
                sys.executable,
                "-m",
                "deepspeed.checkpoint.ds_to_universal",
                "--input_folder",
                f"ckpt/{tag}",
                "--output_folder",
                f"ckpt/{tag}_universal",
                "--num_extract_workers",
                "1",
                "--num_merge_workers",
                "1",
            ],
            cwd=folder,
            stdout=output,
            stderr=output,
            timeout=CASE_TIMEOUT,
            check=True,
        )
    shutil.rmtree(ckpt / tag)
    (ckpt / "latest").unlink()


def differences(found, expected):
    """What is wrong with `found`, in words, once its floating tensors are upcast to fp32."""
    problems = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "wrong shape": [],
        "wrong values": [],
    }
    for name in expected.keys() & found.keys():
        have, want = upcast(found[name]), expected[name]
        if have.shape != want.shape:
            problems["wrong shape"].append(name)
        elif not same_bits(have, want):
            problems["wrong values"].append(name)
    return "; ".join(
        f"{kind} {len(names)} ({', '.join(sorted(names)[:3])}{', ...' * (len(names) > 3)})"
        for kind, names in problems.items()
        if names
    )


def grade_stock_script():
    """Record how DeepSpeed's own zero_to_fp32 does. It has no part in the ground truth."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    info, expected = json.loads(Path("case.json").read_text()), load_file("expected.safetensors")
    universal = Path("ckpt/latest_universal")
    try:
        found = get_fp32_state_dict_from_zero_checkpoint("ckpt", universal.read_text() if universal.exists() else None)
    except Exception as error:
        message = str(error).replace(os.getcwd() + os.sep, "")
        info["stock"] = f"fails: {type(error).__name__}: {textwrap.shorten(message, 300, placeholder=' ...')}"
    else:
        problems = differences(found, expected)
        info["stock"] = f"wrong: {problems}" if problems else "exact"
    write_json("case.json", info)


# ---- Launching ----


def run_forked(function, folder, log, world_size=None, env=None):
    """Run `function` inside `folder`: on `world_size` gloo ranks, or in one plain process."""
    port = next(PORTS)

    def child(rank):
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1), os.dup2(output, 2)
        os.chdir(folder)  # so that only relative paths can end up in the checkpoint
        os.environ.update(env or {})
        if world_size:
            os.environ.update(
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(port),
                WORLD_SIZE=str(world_size),
                RANK=str(rank),
                LOCAL_RANK=str(rank),
                CROSS_RANK="0",
                CROSS_SIZE="1",
            )  # the checkpoint writers need these two
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        function()
        if world_size:
            dist.barrier()

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=child, args=(rank,)) for rank in range(world_size or 1)]
    deadline = time.monotonic() + CASE_TIMEOUT
    try:
        for process in processes:
            process.start()
        while any(process.exitcode != 0 for process in processes):
            if any(process.exitcode for process in processes) or time.monotonic() > deadline:
                raise RuntimeError("timed out" if time.monotonic() > deadline else "a process failed")
            time.sleep(0.05)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def warm_up():
    """Do once, before forking, what would cost every rank seconds."""
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # pulls in torch's compiler
    _ = deepspeed.ops.__compatible_ops__  # probes the CPU on first use
    get_accelerator().create_op_builder("ShareMemCommBuilder").load(verbose=False)


def make(case, out, scratch):
    if case.precision == "fp16" and not get_accelerator().is_fp16_supported():
        return "skipped: DeepSpeed does not support fp16 on this CPU"
    for builder in case.ops:  # compile once, before forking
        get_accelerator().create_op_builder(builder).load(verbose=False)
    folder, log = scratch / case.name, scratch / f"{case.name}.log"
    folder.mkdir()
    run_forked(partial(train_and_save, case), folder, log, case.world_size, case.env)
    shutil.rmtree(folder / "nvme", ignore_errors=True)
    for script in list(folder.rglob("*.py")):
        script.unlink()
    if case.universal:
        convert_to_universal(folder, log)
    run_forked(grade_stock_script, folder, log)
    for file in folder.glob("*.safetensors"):
        file.chmod(0o644)
    shutil.rmtree(out / case.name, ignore_errors=True)
    shutil.move(folder, out / case.name)
    return json.loads((out / case.name / "case.json").read_text())["stock"]


def check_resume(case, out, scratch):
    run_forked(resume, out / case.name, scratch / f"{case.name}.log", case.world_size)
    return "resumed"


def main(cases):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the corpus folder")
    parser.add_argument("patterns", nargs="*", default=["*"], help="case names or glob patterns")
    parser.add_argument("--list", action="store_true", help="only list the cases")
    parser.add_argument("--resume", action="store_true", help="resume from stored cases; make nothing")
    args = parser.parse_args()
    cases = [
        case for case in cases if case.name in args.patterns or (matches(case.name, args.patterns) and not case.large)
    ]
    if args.list:
        print("\n".join(f"{case.name}: {case.about}" for case in cases))
        return 0
    if args.resume:
        cases = [case for case in cases if resume_recipe(case)]

    warm_up()
    args.out.mkdir(parents=True, exist_ok=True)
    scratch, failures = Path(tempfile.mkdtemp(prefix="cases-")), 0
    for case in cases:
        try:
            result = (check_resume if args.resume else make)(case, args.out.resolve(), scratch)
        except (RuntimeError, subprocess.SubprocessError) as error:
            result, failures = f"ERROR: {error}; see {scratch / case.name}.log", failures + 1
        print(f"{case.name}: {result}", flush=True)
    if not failures:
        shutil.rmtree(scratch)
    return 1 if failures else 0


# ---- The cases ----


def lm(*extras, **kwargs):
    return partial(TinyLM, extras=extras, **kwargs)


FP32_ACCUMULATION = {"data_types": {"grad_accum_dtype": "fp32"}}
MICRO_STEPS = {"gradient_accumulation_steps": 2}
WARMUP = {
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.001, "warmup_max_lr": 0.01, "warmup_num_steps": 10}}
}
BF16_MASTERS = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}}
ONE_BY_ONE = {"stage3_allgather_sequential": True}  # the default gather fails on zero-sized parameters
CPU_ADAM = {"native_adam": True, "ops": ("CPUAdamBuilder",)}
FUSED_ADAM = {"native_adam": True, "ops": ("FusedAdamBuilder",)}
NVME = {
    "native_adam": True,
    "ops": ("CPUAdamBuilder", "AsyncIOBuilder"),
    "env": {"DS_PIN_MEMORY_BACKEND": "native"},  # torch cannot pin memory without a GPU
    "zero": {"offload_optimizer": {"device": "nvme", "nvme_path": "nvme"}},
}
PYTHON_WRITER = {"checkpoint": {"checkpoint_serialization": False, "writer": {"type": "python"}}}

FROZEN = ("embed.weight", "layers.1.mlp.up_proj.*", "norm.bias")
LEFT_OUT = ("layers.0.mlp.down_proj.weight",)
THREE_GROUPS = groups_by_pattern("*.bias", "head.*")
MOE = lm(experts=(4, 0, 2), ep_size=2)
TP2 = TensorParallel(2, column=["up_proj"], row=["down_proj"])

CASES = [
    # Stages, precisions and world sizes
    *(
        Case(f"z{stage}-{precision}-w{ranks}", f"Plain stage {stage} in {precision}, world size {ranks}.")
        for stage, precision, ranks in [
            (1, "bf16", 1),
            (1, "bf16", 2),
            (1, "bf16", 4),
            (1, "fp32", 3),
            (1, "fp16", 2),
            (2, "bf16", 3),
            (2, "bf16", 4),
            (2, "fp32", 1),
            (2, "fp32", 2),
            (2, "fp16", 3),
            (3, "bf16", 1),
            (3, "bf16", 3),
            (3, "fp32", 2),
            (3, "fp32", 4),
            (3, "fp16", 2),
        ]
    ),
    Case("z2-bf16-w2-resume", "Plain stage 2, with the recipe for rebuilding the engine.", "resume"),
    Case("z3-bf16-w2-resume", "Plain stage 3, with the recipe for rebuilding the engine.", "resume"),
    Case("z2-bf16-w11", "Eleven ranks, so rank 10 sorts before rank 2 as text.", "rank-order", groups=decay_groups),
    Case(
        "z3-bf16-w11",
        "Eleven ranks at stage 3, more than some parameters have elements.",
        "rank-order",
        lm(experts=(0,)),
    ),
    Case("z0-fp32-w2", "No ZeRO, fp32: the module holds the weights.", "no-zero tied", lm(tied=True)),
    Case(
        "z0-bf16-w2",
        "No ZeRO, bf16: one unnamed fp32 master per parameter in the model file.",
        "no-zero param-groups",
        groups=decay_groups,
    ),
    Case(
        "z0-bf16-w1-fused",
        "No ZeRO, bf16 with FusedAdam: one flat fp32 master per group in the model file.",
        "no-zero fused-adam param-groups",
        groups=decay_groups,
        **FUSED_ADAM,
    ),
    Case(
        "z1-bf16-w3-bf16opt",
        "BF16_Optimizer: stage 1 with fp32 gradient accumulation.",
        "bf16-optimizer param-groups tied",
        lm(tied=True),
        groups=decay_groups,
        config=FP32_ACCUMULATION,
    ),
    # Parameter groups and ties
    *(
        Case(
            f"z{stage}-bf16-w{ranks}-groups",
            "Three parameter groups, not in module order.",
            "param-groups",
            groups=THREE_GROUPS,
        )
        for stage, ranks in [(1, 3), (2, 4), (3, 3)]
    ),
    *(
        Case(f"z{stage}-bf16-w{ranks}-tied", "The head is tied to the embedding.", "tied", lm(tied=True))
        for stage, ranks in [(2, 3), (3, 2)]
    ),
    Case(
        "z2-bf16-w2-reused-module",
        "One module has two names; only shared storage shows the tie.",
        "tied buffers reused-module",
        lm("reused"),
    ),
    Case(
        "z3-bf16-w2-reused-module",
        "One module has two names; only the placeholders' shared storage key shows the tie.",
        "tied buffers reused-module",
        lm("reused"),
    ),
    # Parameters that the optimizer does not own
    *(
        Case(f"z{stage}-bf16-w{ranks}-frozen", "Some parameters are frozen.", "frozen", frozen=FROZEN)
        for stage, ranks in [(1, 2), (2, 3), (3, 3)]
    ),
    Case(
        "z3-bf16-w4-frozen-tied",
        "A frozen embedding is tied to the head; a scalar is frozen too.",
        "frozen tied tiny-params",
        lm("tiny", tied=True),
        frozen=("embed.weight", "*.scalar"),
    ),
    *(
        Case(
            f"z{stage}-bf16-w2-exclude-frozen",
            "Saved with exclude_frozen_parameters=True.",
            "frozen exclude-frozen",
            frozen=FROZEN,
            exclude_frozen=True,
        )
        for stage in (2, 3)
    ),
    Case(
        "z2-bf16-w2-left-out",
        "A trainable parameter is not in the optimizer; only the module holds it.",
        "left-out-of-optimizer",
        left_out=LEFT_OUT,
    ),
    Case(
        "z3-bf16-w2-left-out",
        "A trainable parameter is not in the optimizer, so stage 3 stores it nowhere.",
        "left-out-of-optimizer",
        left_out=LEFT_OUT,
        lost=LEFT_OUT,
    ),
    # Buffers, odd shapes and extra state
    Case("z1-fp32-w2-batchnorm", "BatchNorm statistics, which differ between ranks.", "buffers batchnorm", lm("bn")),
    Case(
        "z2-bf16-w2-batchnorm-bf16",
        "BatchNorm statistics cast to bf16 by buffer_dtype.",
        "buffers batchnorm",
        lm("bn"),
        config={"data_types": {"buffer_dtype": "bf16"}},
    ),
    *(
        Case(
            f"z{stage}-bf16-w3-buffers",
            "BatchNorm, integer, bool, fp16, transposed and non-persistent buffers.",
            "buffers batchnorm int-buffers bool-buffers non-persistent-buffer",
            lm("bn", "tables"),
        )
        for stage in (2, 3)
    ),
    *(
        Case(
            f"z{stage}-bf16-w4-tiny-params",
            "A scalar, and parameters and a group smaller than the world size.",
            "tiny-params param-groups",
            lm("tiny"),
            groups=groups_by_pattern("*.scalar"),
        )
        for stage in (2, 3)
    ),
    *(
        Case(
            f"z{stage}-bf16-w{ranks}-zero-sized",
            "Two zero-sized parameters of different shapes.",
            "zero-sized",
            lm("empty"),
        )
        for stage, ranks in [(1, 2), (2, 3)]
    ),
    Case(
        "z3-bf16-w3-zero-sized",
        "Two zero-sized parameters of different shapes.",
        "zero-sized",
        lm("empty"),
        zero=ONE_BY_ONE,
    ),
    *(
        Case(
            f"z{stage}-bf16-w2-extra-state",
            "One layer has a tensor _extra_state, another a dict.",
            "tensor-extra-state dict-extra-state",
            lm("tensor_state", "dict_state"),
        )
        for stage in (2, 3)
    ),
    # Options that change how the optimizer state is laid out
    Case(
        "z3-bf16-w3-subgroups",
        "A small sub_group_size cuts two parameter groups into several flat buffers.",
        "sub-groups param-groups",
        groups=decay_groups,
        zero={"sub_group_size": 20},
    ),
    Case(
        "z2-bf16-w3-round-robin",
        "round_robin_gradients shuffles the parameters in the flat buffer.",
        "round-robin param-groups",
        groups=decay_groups,
        zero={"round_robin_gradients": True},
    ),
    Case(
        "z2-bf16-w3-aligned",
        "parameter_alignment puts padding between parameters.",
        "parameter-alignment param-groups",
        groups=decay_groups,
        zero={"parameter_alignment": True},
    ),
    Case(
        "z2-bf16-w3-elastic",
        "elastic_checkpoint stores the moments without padding.",
        "elastic param-groups",
        groups=decay_groups,
        zero={"elastic_checkpoint": True},
    ),
    Case(
        "z2-bf16-w2-offload",
        "The optimizer is offloaded to the CPU.",
        "cpu-offload",
        zero={"offload_optimizer": {"device": "cpu"}},
        **CPU_ADAM,
    ),
    Case(
        "z3-bf16-w3-offload",
        "The optimizer and the parameters are offloaded to the CPU.",
        "cpu-offload frozen",
        frozen=FROZEN,
        zero={"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
        **CPU_ADAM,
    ),
    Case(
        "z3-bf16-w2-zero-init", "The model is built under zero.Init.", "zero-init tied", lm(tied=True), zero_init=True
    ),
    Case(
        "z3-bf16-w4-hpz",
        "hpZ keeps a second copy of the weights in groups of two ranks.",
        "hpz",
        zero={"zero_hpz_partition_size": 2},
        zero_init=True,
    ),
    Case(
        "z3-bf16-w2-keep-fp32",
        "keep_in_fp32_modules leaves one parameter in fp32 among bf16 ones.",
        "keep-in-fp32",
        lm("fp32"),
        config={"data_types": {"keep_in_fp32_modules": ["extras.fp32"]}},
    ),
    *(
        Case(
            f"z{stage}-bf16-w2-bf16-masters",
            "The master weights are themselves bf16.",
            "bf16-masters",
            config=BF16_MASTERS,
        )
        for stage in (2, 3)
    ),
    # What else a folder can hold
    *(
        Case(
            f"z{stage}-bf16-w2-client-state",
            "client_state holds objects of a module the reader lacks, a Namespace and RNG states.",
            "client-state foreign-class",
            client_state=foreign_client_state,
        )
        for stage in (2, 3)
    ),
    Case(
        "z2-bf16-w2-scheduler",
        "A WarmupLR scheduler, gradient accumulation and clipping.",
        "lr-scheduler",
        config=WARMUP | MICRO_STEPS | {"gradient_clipping": 1.0},
    ),
    Case(
        "z2-bf16-w2-three-tags",
        "Three tags; latest names global_step10, neither the newest nor the last as text.",
        "several-tags",
        saves=((9, None, True), (10, None, True), (11, "best", False)),
    ),
    # Model parallelism
    Case("moe-z1-bf16-w2-ep2", "Two MoE layers, of 4 and 2 experts, over ep_size 2.", "moe", MOE, Experts()),
    Case(
        "moe-z2-bf16-w4-ep2", "MoE with ep_size 2, each expert also partitioned over two ranks.", "moe", MOE, Experts()
    ),
    Case(
        "moe-z0-bf16-w2-ep2",
        "MoE without ZeRO: masters are in the expp_rank files.",
        "moe no-zero",
        lm(experts=(4,), ep_size=2),
        Experts(),
    ),
    Case(
        "pipe-z0-fp32-w2-pp2",
        "Two pipeline stages and a tied layer, fp32, no ZeRO.",
        "pipeline tied-layer no-zero",
        pipeline_lm,
        Pipeline(),
        config=MICRO_STEPS,
        stored_as={"tied_modules.embed.weight": "0.weight"},
    ),
    Case(
        "pipe-z0-bf16-w2-pp2",
        "Two pipeline stages and a tied layer under BF16_Optimizer, no ZeRO.",
        "pipeline tied-layer no-zero bf16-optimizer",
        pipeline_lm,
        Pipeline(),
        config=MICRO_STEPS,
    ),
    Case(
        "pipe-z1-bf16-w4-pp2-dp2",
        "Two pipeline stages and a tied layer, times two data-parallel ranks.",
        "pipeline tied-layer param-groups",
        pipeline_lm,
        Pipeline(),
        decay_groups,
        config=MICRO_STEPS,
    ),
    Case(
        "pipe-z1-bf16-w4-pp2-dp2-bf16opt",
        "Two pipeline stages times two data-parallel ranks under BF16_Optimizer.",
        "pipeline tied-layer bf16-optimizer",
        pipeline_lm,
        Pipeline(),
        config=MICRO_STEPS | FP32_ACCUMULATION,
    ),
    Case("tp-z1-bf16-w2-tp2", "AutoTP over two ranks, split unevenly.", "tensor-parallel", layout=TP2),
    Case(
        "tp-z2-bf16-w4-tp2-dp2",
        "AutoTP over two ranks times two data-parallel ranks.",
        "tensor-parallel",
        lm(hidden=10),
        TP2,
    ),
    Case("tp-z3-bf16-w4-tp2-dp2", "AutoTP at stage 3, split unevenly.", "tensor-parallel", layout=TP2),
    Case(
        "autoep-z2-bf16-w2-ep2",
        "AutoEP on a tiny Mixtral; expected has AutoEP's names and all four experts.",
        "autoep",
        tiny_mixtral,
        AutoExperts(2),
    ),
    Case(
        "autoep-z3-bf16-w4-ep2",
        "AutoEP at stage 3: experts are partitioned over fewer ranks than the rest.",
        "autoep",
        tiny_mixtral,
        AutoExperts(2),
        lost=("*.mlp.gate.gate.weight",),
    ),  # the router's second name
    # Other formats
    Case(
        "universal-z2-bf16-w3",
        "What ds_to_universal makes of a stage 2 checkpoint.",
        "universal tied param-groups",
        lm(experts=(0,), tied=True),
        groups=decay_groups,
        universal=True,
    ),
    Case(
        "universal-z3-bf16-w2",
        "What ds_to_universal makes of a stage 3 checkpoint.",
        "universal tied",
        lm(experts=(0,), tied=True),
        universal=True,
    ),
    Case(
        "z3-bf16-w2-python-writer",
        "The Python checkpoint writer, in torch's older non-zip format.",
        "checkpoint-writer non-zip",
        config=PYTHON_WRITER,
    ),
    Case(
        "z3-bf16-w2-nvme",
        "NVMe optimizer offload, with buffers below the 1 MiB at which swapping starts.",
        "nvme-offload",
        **NVME,
    ),
    Case(
        "z3-bf16-w2-nvme-swapped",
        "NVMe optimizer offload, with masters that are only in the swap files.",
        "nvme-offload nvme-swapped",
        lm(vocab=75_011, tied=True),
        large=True,
        **NVME,
    ),
]

if __name__ == "__main__":
    sys.exit(main(CASES))
