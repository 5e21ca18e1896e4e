"""Trains tiny GPT-NeoX models on two tensor-parallel CPU ranks, and has GPT-NeoX judge what ckpt merges.

    PYTHONPATH=GPT_NEOX_CLONE python make_neox_cases.py OUT [KIND...]

Each OUT/KIND gets ckpt/. It gets expected.safetensors, which is ckpt's own output, only if the same model on one rank
loads that strictly and gives the two ranks' logits. Exits with 1 otherwise. Written against commit ea7aefd.
"""

import os

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
import contextlib
import dataclasses
import importlib
import json
import multiprocessing
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import packaging.version
import torch
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from safetensors.torch import load_file

# GPT-NeoX imports these and asks for a GPU, but needs neither here.
sys.modules["pkg_resources"] = SimpleNamespace(packaging=packaging)
sys.modules["megatron.tokenizer"] = SimpleNamespace(build_tokenizer=None)
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
torch.cuda.current_device = lambda: "cpu"
torch.Tensor.cuda = lambda self, *_: self
deepspeed.checkpointing._CUDA_RNG_STATE_TRACKER.fork = contextlib.nullcontext

from megatron import NeoXArgs, checkpointing, mpu
from megatron.model import GPT2ModelPipe

BASE = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 4, "seq_length": 6, "max_position_embeddings": 6}
BASE |= {"pos_emb": "rotary", "no_weight_tying": True, "mlp_multiple_of": 4, "intermediate_size": 24}
KINDS = {
    "neox-serial": {},
    "neox-gpt-j": {"gpt_j_residual": True},
    "neox-gpt-j-gated": {"gpt_j_residual": True, "activation": "geglu", "norm": "rmsnorm", "no_weight_tying": False},
    "neox-swiglu": {"activation": "swiglu", "norm": "scalenorm", "pos_emb": "learned"},
    "neox-alibi": {"pos_emb": "alibi", "gpt_j_residual": True, "gpt_j_tied": True},
    "neox-grouped": {"num_kv_heads": 2},
}
GROUPED = {"*.query_key_value.*": {"concat": 0, "sub_parameters": [8, 4, 4]}}
IDS = torch.arange(12).view(2, 6)
INPUTS = IDS, torch.arange(6).expand(2, 6), torch.ones(1, 1, 6, 6, dtype=torch.bool).triu(1)


def arguments(kind, size, folder):
    """NeoXArgs' defaults and properties, without its checks of the GPUs and the data."""
    args = object.__new__(NeoXArgs)
    config = BASE | KINDS[kind]
    text = "{\n  # as in GPT-NeoX's own configs\n" + "".join(f'  "{k}": {json.dumps(v)},\n' for k, v in config.items())
    vars(args).update({each.name: each.default for each in dataclasses.fields(NeoXArgs)} | config)
    vars(args).update(model_parallel_size=size, padded_vocab_size=16, precision="fp32", attention_config=["global"])
    vars(args).update(save=str(folder / "ckpt"), config_files={"tiny.yml": text + "}\n"}, no_save_rng=True)
    return args


def model_of(args, topology):
    return GPT2ModelPipe(args, parallel_output=False, topology=topology).to_sequential()


def train(kind, folder, topology):
    args, rank = arguments(kind, 2, folder), torch.distributed.get_rank()
    model = model_of(args, topology)
    for index, parameter in enumerate(model.parameters()):
        torch.manual_seed(2 * index + rank * getattr(parameter, "model_parallel", False))
        parameter.data = torch.randn_like(parameter) * 0.4
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "torch_adam": True}},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 10000},
    }
    engine, *_ = deepspeed.initialize(model=model, config=config, mpu=mpu)
    for _ in range(2):
        engine.backward(torch.nn.functional.cross_entropy(engine(INPUTS).flatten(0, 1), IDS.flatten()))
        engine.step()
    checkpointing.save_ds_checkpoint(2, engine, args)
    logits = engine(INPUTS).detach()
    if rank == 0:
        torch.save(logits, folder / "logits.pt")
        for script in folder.glob("ckpt/*.py"):
            script.unlink()


def judge(kind, folder, topology):
    merged, flags = folder / "merged.safetensors", []
    if "num_kv_heads" in KINDS[kind]:
        (folder / "rules.json").write_text(json.dumps(GROUPED))
        flags = ["--tp-rules", folder / "rules.json"]
    subprocess.run([sys.executable, "-m", "ckpt_cli", "convert-zero", folder / "ckpt", merged, *flags], check=True)
    model = model_of(arguments(kind, 1, folder), topology)
    model.load_state_dict(load_file(merged))
    torch.testing.assert_close(model(INPUTS), torch.load(folder / "logits.pt"), atol=1e-5, rtol=1e-5)
    merged.rename(folder / "expected.safetensors")
    (folder / "logits.pt").unlink()


def work(job, rank, size, port, out, kinds):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=str(size))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    topology = PipeModelDataParallelTopology(num_pp=1, num_mp=size, num_dp=1)
    mpu.initialize_model_parallel(size, topology)
    for kind in kinds:
        job(kind, out / kind, topology)


def launch(job, size):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = size, str(free.getsockname()[1]), Path(sys.argv[1]), sys.argv[2:] or list(KINDS)
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=(job, n, *shared)) for n in range(size)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    return any(each.exitcode for each in ranks)


if __name__ == "__main__":
    sys.exit(launch(train, 2) or launch(judge, 1))
