"""Small real models, and factories for `load-mismatch` to import."""

import torch
from safetensors.torch import save_file
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attn = nn.ModuleDict({name: nn.Linear(width, width) for name in ("query", "key", "value")})
        self.mlp = nn.ModuleDict({"up": nn.Linear(width, 3 * width), "down": nn.Linear(3 * width, width)})


class Net(nn.Module):
    def __init__(self, vocabulary=20, depth=3, width=4, tied=False):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.lm_head.weight = self.embed.weight


class Stateful(nn.Linear):
    def __init__(self, state=None):
        super().__init__(2, 2)
        self.kept = state

    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, state):
        self.kept = state


def huge():
    print("building")
    return nn.Sequential(*(nn.Linear(100_000, 100_000, bias=False) for _ in range(7)))


def broken():
    raise RuntimeError("no such layer")


def transpose_up(state):
    return {name: tensor.T if name.endswith("up.weight") else tensor for name, tensor in state.items()}


def saved(path, state):
    """`state`, or a module's state dict, in the format that `path` names."""
    state = state.state_dict() if isinstance(state, nn.Module) else state
    if path.suffix == ".safetensors":
        save_file({name: tensor.clone().contiguous() for name, tensor in state.items()}, path)
    else:
        torch.save(state, path)
    return path


def model_of(state):
    model = nn.Module()
    for name, tensor in state.items():
        *path, leaf = name.split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_buffer(leaf, torch.zeros_like(tensor))
    return model


def names(listed):
    return [each["name"] for each in listed]


def load_into_engine(settings, is_bare, path):
    """On each rank: the weights after `load_into`, and after a step that cannot move them."""
    import deepspeed

    import ckpt_cli

    stage = settings["stage"]
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3), nn.Linear(3, 3))
    model[1].bias.requires_grad_(False)
    optimized = [*model[0].parameters(), model[1].weight, model[2].weight]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {**settings, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
    }
    model[2].bias.requires_grad_(stage == 3)  # trainable, but left out of the optimizer
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(optimized, lr=0.0), config=config)

    def weights():
        with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=stage == 3):
            return {name: each.detach().float().tolist() for name, each in model.named_parameters()}

    report = ckpt_cli.load_into(model if is_bare else engine, path, strict=True)
    before = weights()
    engine.backward(engine(torch.ones(1, 5, dtype=torch.bfloat16)).sum())
    engine.step()
    return report.coverage, before, weights()
