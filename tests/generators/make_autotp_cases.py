"""Saves tiny models of many kinds under AutoTP, with whichever DeepSpeed is imported, on two CPU ranks.

    python make_autotp_cases.py OUT [KIND...]

Each OUT/KIND gets ckpt/, expected.safetensors and answers.json, or failed.txt if the release cannot train that kind.
The step has a learning rate of 0, so the truth is the model from before it was split. The split model must give the
whole one's loss. answers.json is what the model's author knows: the rule of each layer that may be asked for.
"""

import os

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
import importlib
import json
import multiprocessing
import socket
import sys
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # nothing to compile
HIDDEN, HEADS, HEAD, INNER, VOCABULARY = 8, 4, 2, 12, 22


def spec(names, partition_type, **more):
    return {"patterns": [rf"(.*\.)?({names})\.weight$"], "partition_type": partition_type, **more}


def specs(*first):
    rest = [spec("o_proj|down_proj", "row"), spec("[qkv]_proj|gate_proj|up_proj", "column")]
    return {"partition_config": {"use_default_specs": False, "layer_specs": [*first, *rest]}}


@dataclass
class Kind:
    settings: dict = field(default_factory=dict)
    qkv: bool = False
    gate_up: bool = False
    kv_heads: int = HEADS
    bias: bool = False
    tied: bool = False
    frozen: bool = False
    wrap: str = ""
    plan: dict | None = None
    transformers: str = ""
    stage: int = 1


PLAN = {f"layers.*.{name}_proj": "colwise" for name in ("q", "k", "v", "gate", "up")}
PLAN |= {"layers.*.o_proj": "rowwise", "layers.*.down_proj": "rowwise"}
FUSED = [spec("qkv_proj", "column", shape=[3, -1]), spec("gate_up_proj", "column", shape=[2, -1])]
KINDS = {
    "plain": Kind(bias=True),
    "plain-specs": Kind(specs(), bias=True),
    "plain-preset": Kind({"preset_model": "llama"}),
    "plain-plan": Kind(plan=PLAN, bias=True),
    "frozen": Kind(frozen=True, bias=True, stage=2),
    "gate-up": Kind(gate_up=True, bias=True),
    "qkv": Kind(qkv=True, bias=True),
    "qkv-grouped": Kind(qkv=True, kv_heads=2),
    "fused-specs": Kind(specs(*FUSED), qkv=True, gate_up=True, bias=True),
    "grouped-specs": Kind(specs(spec("qkv_proj", "column", shape=[[8, 4, 4], -1])), qkv=True, kv_heads=2, bias=True),
    "view-specs": Kind(specs(spec("qkv_proj", "column", shape=[3, -1, HIDDEN], partition_dim=1)), qkv=True, bias=True),
    "wrapped": Kind(wrap="checkpoint"),
    "wrapped-specs": Kind(specs(*FUSED), qkv=True, gate_up=True, bias=True, wrap="checkpoint"),
    "compiled": Kind(wrap="compile"),
    "compiled-blocks": Kind(specs(), wrap="compile-blocks"),
    "unprefixed": Kind(specs(), wrap="unprefixed"),
    "tied": Kind(tied=True),
    "tied-specs": Kind(specs(), tied=True),
    "split-head": Kind(specs(spec("lm_head", "column", gather_output=True))),
    "stage-3": Kind(gate_up=True, stage=3),
    "llama": Kind(transformers="Llama", kv_heads=2),
    "llama-tied": Kind(transformers="Llama", tied=True),
    "pythia": Kind(transformers="GPTNeoX"),
}


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.sizes = [HIDDEN, kind.kv_heads * HEAD, kind.kv_heads * HEAD]
        if kind.qkv:
            self.qkv_proj = nn.Linear(HIDDEN, sum(self.sizes), kind.bias)
        else:
            self.q_proj, self.k_proj, self.v_proj = (nn.Linear(HIDDEN, size, kind.bias) for size in self.sizes)
        self.o_proj = nn.Linear(HIDDEN, HIDDEN, kind.bias)

    def forward(self, x):
        if hasattr(self, "qkv_proj"):
            x = self.qkv_proj(x)
            parts = x.split([size * x.shape[-1] // sum(self.sizes) for size in self.sizes], -1)
        else:
            parts = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        heads = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, kind):
        super().__init__()
        if kind.gate_up:
            self.gate_up_proj = nn.Linear(HIDDEN, 2 * INNER, kind.bias)
        else:
            self.gate_proj, self.up_proj = (nn.Linear(HIDDEN, INNER, kind.bias) for _ in range(2))
        self.down_proj = nn.Linear(INNER, HIDDEN, kind.bias)

    def forward(self, x):
        is_fused = hasattr(self, "gate_up_proj")
        gate, up = self.gate_up_proj(x).chunk(2, -1) if is_fused else (self.gate_proj(x), self.up_proj(x))
        return self.down_proj(nn.functional.silu(gate) * up)


class DecoderLayer(nn.Module):
    """AutoTP picks the layout of a fused qkv by this name."""

    def __init__(self, kind):
        super().__init__()
        self.norm, self.self_attn, self.mlp = nn.LayerNorm(HIDDEN), Attention(kind), MLP(kind)

    def forward(self, x):
        x = x + self.self_attn(self.norm(x))
        return x + self.mlp(x)


class TinyModel(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.config = SimpleNamespace(
            num_attention_heads=HEADS,
            num_key_value_heads=kind.kv_heads,
            hidden_size=HIDDEN,
            base_model_tp_plan=kind.plan,
        )
        self.embed_tokens = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(DecoderLayer(kind) for _ in range(2))
        self.lm_head = nn.Linear(HIDDEN, VOCABULARY, bias=False)
        if kind.tied:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids, labels):
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x)
        return (nn.functional.cross_entropy(self.lm_head(x).float().flatten(0, 1), labels.flatten()),)


def build(kind):
    if kind.transformers:
        import transformers

        config = getattr(transformers, f"{kind.transformers}Config")(
            vocab_size=VOCABULARY,
            hidden_size=HIDDEN,
            intermediate_size=INNER,
            num_hidden_layers=2,
            num_attention_heads=HEADS,
            num_key_value_heads=kind.kv_heads,
            tie_word_embeddings=kind.tied,
            pad_token_id=0,
            eos_token_id=1,
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        model = TinyModel(kind)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data = (torch.randn_like(parameter) * 0.4).bfloat16().float()
        parameter.requires_grad = not (kind.frozen and "self_attn" in name)
    return model


class Unprefixed(nn.Module):
    """Its state dict is the inner model's, as with TRL's value-head models."""

    def __init__(self, model):
        super().__init__()
        self.pretrained_model = model

    def forward(self, ids, labels):
        return self.pretrained_model(ids, labels)

    def state_dict(self, *args, **kwargs):
        return self.pretrained_model.state_dict(*args, **kwargs)


def wrapped(model, how):
    if how == "unprefixed":
        return Unprefixed(model)
    if how == "compile":
        return torch.compile(model, backend="eager")
    for index, layer in enumerate(model.layers if how else ()):
        model.layers[index] = (
            checkpoint_wrapper(layer) if how == "checkpoint" else torch.compile(layer, backend="eager")
        )
    return model


def save(kind, folder, rank):
    whole, model, ids = build(kind), wrapped(build(kind), kind.wrap), torch.arange(12).view(2, 6)
    names = list(model.state_dict())
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.0, "torch_adam": True}},
        "zero_optimization": {"stage": kind.stage, "reduce_bucket_size": 10000},
        "tensor_parallel": {"autotp_size": 2, **kind.settings},
    }
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad] if kind.frozen else None
    if not hasattr(deepspeed.DeepSpeedEngine, "_apply_autotp_partitioning"):  # earlier, Trainer made this call
        deepspeed.get_accelerator().current_device = lambda: "cpu"
        deepspeed.tp_model_init(model, 2, torch.bfloat16)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=trained, config=config)
    assert [each.shape for each in model.parameters()] != [each.shape for each in whole.parameters()], "not split"
    loss = engine(ids, labels=ids)[0]
    assert abs(loss.item() / whole(ids, labels=ids)[0].item() - 1) < 0.02, "the split model computes something else"
    engine.backward(loss)
    engine.step()
    engine.save_checkpoint(folder / "ckpt")
    if rank == 0:
        truth = {name: tensor.clone() for name, tensor in zip(names, whole.state_dict().values(), strict=True)}
        save_file(truth, folder / "expected.safetensors")
        answers = {
            "qkv_proj": {"concat": 0, "sub_parameters": [HIDDEN, kind.kv_heads * HEAD, kind.kv_heads * HEAD]},
            "gate_up_proj": {"concat": 0, "sub_parameters": 2},
            **{name: {"concat": 0} for name in ("query_key_value", "dense_h_to_4h")},
            **{f"{name}_proj": {"concat": 0} for name in ("q", "k", "v", "gate", "up")},
            **{name: {"concat": 1} for name in ("o_proj", "down_proj", "dense", "dense_4h_to_h")},
        }
        (folder / "answers.json").write_text(json.dumps(answers) + "\n")
        for script in folder.glob("ckpt/*.py"):
            script.unlink()


def work(rank, port, out, kinds):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, timeout=timedelta(seconds=120))
    torch.compiler.set_stance("force_eager")  # only the wrapper matters
    for name in kinds:
        (out / name).mkdir(parents=True, exist_ok=True)
        try:
            save(KINDS[name], out / name, rank)
        except Exception:
            (out / name / "failed.txt").write_text(traceback.format_exc())
        torch.distributed.barrier()


def main():
    out, kinds = Path(sys.argv[1]), sys.argv[2:] or list(KINDS)
    for kind in kinds:  # so that the ranks share the imports
        build(KINDS[kind])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=work, args=(rank, port, out, kinds)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    return any(each.exitcode for each in ranks)


if __name__ == "__main__":
    sys.exit(main())
