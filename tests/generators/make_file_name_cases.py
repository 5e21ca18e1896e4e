"""Writes tests/corpus/file-names: saves whose files are not named, or not filled, as usual.

    python make_file_name_cases.py OUT CASE...

The `ulysses-` cases need a DeepSpeed before 0.19.6 on PYTHONPATH; the stored ones are of 0.19.4. The `fast-` cases
need libaio's headers, and compile two of DeepSpeed's ops; the stored ones are of 0.20.3.
"""

import os

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")

import importlib
import multiprocessing
import socket
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import save_file

CASES = {  # stage, world size, the writer's settings, whether files are zips
    "ulysses-z2": (2, 4, None, True),
    "ulysses-z3": (3, 4, None, True),
    "fast-z2-one-writer": (2, 1, {"data_parallel": "replica"}, True),
    "fast-z2-two-writers": (2, 2, {"data_parallel": "replica"}, True),
    "fast-z0-two-writers-legacy": (0, 2, {"data_parallel": "replica"}, False),
    "fast-z3": (3, 2, {}, True),
    "fast-z0-split": (0, 2, {"data_parallel": "replica"}, False),
    "fast-z2-split": (2, 2, {"data_parallel": "replica"}, False),
}


def allow_fast_writer_on_cpu():
    """DeepSpeed offers one of the writer's ops, and pinned memory, only with a GPU. Neither touches the format."""
    from deepspeed.io import fast_file_writer
    from deepspeed.ops.op_builder.utils import UtilsBuilder

    fast_file_writer.UtilsBuilder = UtilsBuilder
    torch.Tensor.pin_memory = lambda tensor: tensor
    UtilsBuilder().load()


def hand_storages_to_the_writer():
    """What DeepSpeed's FastPersist patch of torch.save does: only then do several writers share out the bytes."""
    legacy_save = torch.serialization._legacy_save

    def save(saved, writer, *pickling):
        storages = []
        torch.UntypedStorage._write_file = lambda storage, _, __, ___, itemsize: storages.append(
            (storage, {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[itemsize])
        )
        legacy_save(saved, writer, *pickling)
        writer.save_torch_storage_object_list(storages, True)

    torch.serialization._legacy_save = save


def train(name, rank, port):
    stage, world_size, writer, is_zip = CASES[name]
    os.environ.update(MASTER_PORT=str(port), WORLD_SIZE=str(world_size), RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(CROSS_RANK="0", CROSS_SIZE="1")
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 5), torch.nn.Linear(5, 2))
    model[1].weight.requires_grad_(False)
    model.register_buffer("rank", torch.tensor(0))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    mpu = None
    if writer is None:  # the mpu that UlyssesSPAttentionHF.register_with_transformers returns
        mpu = importlib.import_module("deepspeed.runtime.sequence_parallel.parallel_state_sp")
        mpu.initialize_sequence_parallel(sequence_parallel_size=2)
        config["sequence_parallel_size"] = 2
    else:
        writer = {"type": "fast", "io_buffer_size": 1 << 20, **writer}
        config["checkpoint"] = {"writer": writer, "checkpoint_serialization": is_zip}
    engine, *_ = deepspeed.initialize(model=model, config=config, mpu=mpu)
    engine.backward(engine(torch.randn(2, 3).bfloat16() + rank).float().pow(2).mean())
    engine.step()
    model.rank.fill_(rank)
    if name.endswith("split"):
        hand_storages_to_the_writer()
    engine.save_checkpoint("ckpt")

    truth = {"rank": model.rank}
    masters = {} if stage else dict(zip(*engine.optimizer.fp16_groups, *engine.optimizer.fp32_groups, strict=True))
    for key, parameter in model.named_parameters():
        master = safe_get_full_fp32_param(parameter) if stage and parameter.requires_grad else masters.get(parameter)
        with deepspeed.zero.GatheredParameters(parameter):
            truth[key] = (parameter if master is None else master).detach().float().clone()
    if rank == 0:
        save_file(truth, "expected.safetensors")
    torch.distributed.barrier()


def main(out, *names):
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # nothing to compile
    if any(name.startswith("fast") for name in names):
        allow_fast_writer_on_cpu()
    for folder in [Path(out).resolve() / name for name in names]:
        folder.mkdir(parents=True)
        os.chdir(folder)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=train, args=(folder.name, rank, port)) for rank in range(CASES[folder.name][1])]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert not any(process.exitcode for process in ranks), folder.name
        for script in folder.glob("ckpt/*.py"):
            script.unlink()
        (folder / "expected.safetensors").chmod(0o644)


if __name__ == "__main__":
    main(*sys.argv[1:])
