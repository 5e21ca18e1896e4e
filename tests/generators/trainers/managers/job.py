"""What every trainer's loop is given, and the model that most of them train."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

VOCABULARY = 23


@dataclass
class Job:
    run: Path
    last_step: int
    dies_in: int | None = None
    """The step in whose save the first rank is killed."""

    def begin(self, step):
        if dist.get_rank() == 0:
            (self.run.parent / "resumed-from").write_text(str(step))
        return range(step + 1, self.last_step + 1)

    def record(self, step, weights):
        """The truth, from the live model."""
        whole = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in weights.items()}
        if dist.get_rank() == 0:
            truth = {name: each.detach().clone() for name, each in whole.items()}
            save_file(truth, self.run.parent / f"expected-{step}.safetensors")

    def arm(self, step, is_fatal):
        """Kills the rank as it is about to write a torch file for which `is_fatal(number, target)` holds."""
        if step != self.dies_in or dist.get_rank():
            return
        save, rank_id, calls = torch.save, os.getpid(), []

        def deadly_save(value, target, *more, **options):
            calls.append(target)
            if is_fatal(len(calls), str(getattr(target, "name", target))):
                os.kill(rank_id, signal.SIGKILL)
                os._exit(1)  # a writer that the rank started
            return save(value, target, *more, **options)

        torch.save = deadly_save


class Tiny(nn.Module):
    """It has torchtitan's names."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tok_embeddings = nn.Embedding(VOCABULARY, 12)
        attention = nn.ModuleDict({"wo": nn.Linear(12, VOCABULARY, bias=False)})
        self.layers = nn.ModuleList([nn.ModuleDict({"attention": attention})])

    def forward(self, tokens):
        return self.layers[0].attention.wo(self.tok_embeddings(tokens))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, architectures=["LlamaForCausalLM"], **sizes))


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",)))


def tokens_of(step):
    return torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))


def loss_of(model, step):
    tokens = tokens_of(step)
    output = model(tokens)
    return nn.functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1), tokens.flatten())


def take_step(model, optimizer, step):
    loss_of(model, step).backward()
    optimizer.step()
    optimizer.zero_grad()
