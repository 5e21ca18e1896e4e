"""torchtitan's steps: `python make_torchtitan_cases.py [CASE...]`.

Needs `pip install --no-deps torchtitan==0.2.2 torchdata tyro docstring_parser typeguard`. torchtitan's own Llama and
Qwen3 run under FSDP2 on CPU ranks, at sizes that do not divide. The truth is gathered from the live model, and the
logits are those of its own forward pass. Its own optimizer, data loader and CheckpointManager write the files.

The cases named `torchtitan0.4-*` are made only by that release, with spmd_types, torch_remat, torch_checkpointing,
attn-gym and einops. Its attention kernels need a GPU, so torch's plain causal attention takes their place, and the
weights alone are saved, as at a run's last step.
"""

import importlib.metadata
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import MagicMock

import forked
import torch
import torch._inductor.lowering
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

warnings.simplefilter("ignore")
IS_NEW = importlib.metadata.version("torchtitan").startswith("0.4")
HIDDEN, INNER, HEADS, GROUPS, HEAD_SIZE, VOCABULARY, THETA, LENGTH = 16, 10, 4, 2, 4, 23, 500, 8
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}


forked.stand_in_for("triton", "datasets", "wandb", "grain", "renderers", "torch.utils.tensorboard")
for newer in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(newer, MagicMock())
from torchtitan.models import llama3, qwen3


@dataclass
class Case:
    family: str
    ranks: int
    steps: tuple = (2,)
    is_whole: bool = False
    """With the optimizer, the schedule, the data loader and the train state."""
    theta: float = THETA
    """The usual one gives no wave long enough for Llama's stock scaling to change it."""


CASES = {
    "torchtitan-llama": Case("llama", 2, (1, 2), is_whole=True),
    "torchtitan-qwen3": Case("qwen3", 3),
    "torchtitan0.2-scaled": Case("llama", 1, theta=500_000),
    "torchtitan0.4-llama": Case("llama", 3),
    "torchtitan0.4-qwen3": Case("qwen3", 2),
}


def built_by_0_2(case):
    sizes = {"dim": HIDDEN, "n_layers": 2, "n_heads": HEADS, "n_kv_heads": GROUPS, "vocab_size": VOCABULARY}
    sizes |= {"rope_theta": case.theta, "max_seq_len": LENGTH}
    if case.family == "llama":
        return llama3.Transformer(llama3.TransformerModelArgs(**sizes, multiple_of=1, ffn_dim_multiplier=0.25))
    model = qwen3.Qwen3Model(qwen3.Qwen3ModelArgs(**sizes, head_dim=HEAD_SIZE, hidden_dim=INNER))
    model.output.weight = model.tok_embeddings.weight
    return model


def built_by_0_4(case):
    from torchtitan.models import common

    sizes = {"n_layers": 2, "dim": HIDDEN, "n_heads": HEADS, "n_kv_heads": GROUPS, "hidden_dim": INNER}
    sizes |= {"attn_backend": "varlen", "enable_sp": False}
    rope = {"dim": HEAD_SIZE, "max_context_length": LENGTH, "theta": THETA}
    if case.family == "llama":
        kind, norm = llama3.Llama3Model, common.RMSNorm.Config(normalized_shape=HIDDEN)
        layers = llama3.flavors._build_llama3_layers(**sizes, rope=common.ComplexRoPE.Config(**rope))
    else:
        kind, norm = qwen3.Qwen3Model, qwen3.flavors._qwen3_norm(HIDDEN)
        layers = qwen3.flavors._build_qwen3_layers(**sizes, head_dim=HEAD_SIZE, rope=common.CosSinRoPE.Config(**rope))
    model = kind.Config(
        max_context_length=LENGTH,
        dim=HIDDEN,
        vocab_size=VOCABULARY,
        tok_embeddings=common.Embedding.Config(num_embeddings=VOCABULARY, embedding_dim=HIDDEN),
        norm=norm,
        lm_head=common.Linear.Config(in_features=HIDDEN, out_features=VOCABULARY),
        layers=layers,
        enable_weight_tying=case.family == "qwen3",
    ).build()
    for layer in model.layers.values():
        layer.attention.inner_attention.forward = plain_attention
    return model


def plain_attention(queries, keys, values, *, scale, enable_gqa=False, **_):
    by_head = (each.transpose(0, 1) for each in (queries, keys, values))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*by_head, is_causal=True, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)


def logits_of(model, tokens):
    """0.4 takes one packed sequence at a time."""
    return torch.stack([model(each, torch.arange(LENGTH)) for each in tokens]) if IS_NEW else model(tokens)


class Tokens(torch.utils.data.IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(dist.get_rank())
        while True:
            yield torch.randint(VOCABULARY, (LENGTH,), generator=generator)


class TrainState:
    step = 0

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": self.step * 2 * LENGTH}

    def load_state_dict(self, state):
        self.step = state["step"]


def train_and_save(case, model):
    """Yields each step that it has saved."""
    if IS_NEW:
        dcp.save(model.state_dict(), checkpoint_id="ckpt/step-2")
        yield 2
        return
    from torchtitan.components import checkpoint, dataloader, lr_scheduler, optimizer
    from torchtitan.config import job_config

    optimizers = optimizer.OptimizersContainer([model], torch.optim.AdamW, {"lr": 0.01, "foreach": False})
    schedules = lr_scheduler.LRSchedulersContainer(optimizers, lambda step: 1 / (1 + step))
    loader, state = (
        dataloader.ParallelAwareDataloader(Tokens(), dist.get_rank(), case.ranks, batch_size=2),
        TrainState(),
    )
    settings = job_config.Checkpoint(enable=True, folder="ckpt", interval=1, keep_latest_k=0)
    manager = checkpoint.CheckpointManager(
        loader, [model], optimizers, schedules, {"train_state": state}, settings, None
    )
    for state.step, tokens in zip(range(1, max(case.steps) + 1), loader, strict=False):
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizers.step()
        optimizers.zero_grad()
        schedules.step()
        if state.step in case.steps:
            manager.save(state.step, last_step=not case.is_whole)
            yield state.step


def hub_config(case, model):
    return {
        "model_type": case.family,
        "architectures": [f"{case.family.capitalize()}ForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": GROUPS,
        "head_dim": HEAD_SIZE,
        "rope_theta": case.theta,
        "rms_norm_eps": model.norm.eps,
        "tie_word_embeddings": case.family == "qwen3",
    } | ({} if case.theta == THETA else {"rope_scaling": LLAMA3, "max_position_embeddings": 131072})


def rank_main(case):
    model = (built_by_0_4 if IS_NEW else built_by_0_2)(case)
    torch.manual_seed(0)
    for name, value in model.named_parameters():
        value.data.copy_(0.3 * torch.randn(value.shape) + ("norm" in name))
    mesh = init_device_mesh("cpu", (case.ranks,), mesh_dim_names=("dp_shard",))
    for part in (*model.layers.values(), model):
        fully_shard(part, mesh=mesh)
    for step in train_and_save(case, model):
        truth = {name: value.full_tensor().clone() for name, value in model.state_dict().items()}
        if dist.get_rank() == 0:
            save_file(truth, "expected.safetensors" if step == max(case.steps) else f"expected-{step}.safetensors")
    tokens = torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        logits = logits_of(model, tokens)
    if dist.get_rank() == 0:
        save_file({"tokens": tokens, "logits": logits.contiguous()}, "logits.safetensors")
        Path("base").mkdir()
        Path("base/config.json").write_text(json.dumps(hub_config(case, model), indent=2))


if __name__ == "__main__":
    forked.make({name: case for name, case in CASES.items() if name.startswith("torchtitan0.4") == IS_NEW}, rank_main)
