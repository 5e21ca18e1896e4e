"""Trains small random models for a step with real DeepSpeed, and saves each with the truth about its weights."""

import copy
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

WIDTH = 4


class Block(nn.Module):
    def __init__(self, dice):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH) if dice.random() < 0.7 else nn.Identity()
        self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=dice.random() < 0.5) for _ in range(2))
        if dice.random() < 0.4:
            self.register_buffer("mean", torch.zeros(WIDTH))
            self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        if hasattr(self, "mean"):
            self.mean.copy_(x.detach().mean(0))
            self.calls += 1
        return x + self.down(self.up(self.norm(x)).tanh())


class Hiding(nn.Module):
    """Drops its own prefix by a hook, as torch's activation checkpointing does."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_state_dict_post_hook(Hiding.rename)

    def rename(self, state, prefix, _):
        for key in [key for key in state if key.startswith(f"{prefix}inner.")]:
            state[prefix + key.removeprefix(f"{prefix}inner.")] = state.pop(key)

    def forward(self, x):
        return self.inner(x)


class Net(nn.Module):
    def __init__(self, dice):
        super().__init__()
        self.embed = nn.Embedding(7, WIDTH)
        self.layers = nn.Sequential(*(Block(dice) for _ in range(dice.randint(1, 3))))
        self.head = nn.Linear(WIDTH, 7, bias=False)

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


class Outer(nn.Module):
    """Gives its model's keys under another prefix, and its own head's beside them, as TRL's value-head models do."""

    def __init__(self, name, model, shown_as):
        super().__init__()
        self.name, self.shown_as = name, shown_as
        self.add_module(name, model)
        self.v_head = nn.Linear(7, 1)

    def forward(self, ids):
        return self.v_head(getattr(self, self.name)(ids))

    def state_dict(self, destination=None, prefix="", keep_vars=False):
        state = getattr(self, self.name).state_dict(prefix=self.shown_as, keep_vars=keep_vars)
        state.update(self.v_head.state_dict(prefix="v_head.", keep_vars=keep_vars))
        return state


def build(dice, dtype):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    net = Net(dice).to(dtype)
    first = net.layers[0]
    if dice.random() < 0.5:
        net.head.weight = net.embed.weight
    for parameter in net.parameters() if dice.random() < 0.7 else ():
        parameter.requires_grad_(dice.random() < 0.6)
    net.layers[-1].down.weight.requires_grad_(True)
    net.transposes = []
    if dice.random() < 0.3:
        turned = nn.Linear(WIDTH, WIDTH, bias=False)
        turned.weight = nn.Parameter(first.up.weight.requires_grad_(False).t().contiguous(), requires_grad=False)
        net.layers.append(turned)
        net.transposes.append((turned.weight, first.up.weight))
    if dice.random() < 0.2:
        net.layers.append(first)
    elif wrap := dice.choice([None, None, Hiding, checkpoint_wrapper]):
        for index, layer in enumerate(net.layers):
            net.layers[index] = wrap(layer)
    name, shown_as = dice.choice([(None, ""), ("pretrained_model", ""), ("backbone", "model."), ("layers", "")])
    model = Outer(name, net, shown_as).to(dtype) if name else net
    if name and dice.random() < 0.2:
        model.teacher = copy.deepcopy(net).requires_grad_(False)
    return model, net


def values(engine, tensors):
    """Each tensor as it is now, whole: its master where it has one."""
    import deepspeed

    optimizer, found = engine.optimizer, {}
    groups = zip(getattr(optimizer, "fp16_groups", ()), getattr(optimizer, "fp32_groups", ()), strict=False)
    masters = {id(own): master for group in groups for own, master in zip(*group, strict=True)}
    for name, tensor in tensors.items():
        master = masters.get(id(tensor))
        if engine.zero_optimization() and tensor.requires_grad:
            master = deepspeed.utils.safe_get_full_fp32_param(tensor)
        with deepspeed.zero.GatheredParameters(tensor):
            found[name] = widened(tensor if master is None else master)
    return found


def widened(tensor):
    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.float() if tensor.is_floating_point() else tensor


def train(seed):
    import deepspeed

    dice, stage, folder = random.Random(seed), seed % 4, Path(str(seed))
    torch.manual_seed(seed)
    is_bf16 = dice.random() < 0.75
    model, net = build(dice, torch.bfloat16 if is_bf16 else torch.float32)
    base = {name: widened(tensor) for name, tensor in dice.choice([model, net]).state_dict().items()}
    trained, count = [each for each in model.parameters() if each.requires_grad], dice.randint(1, 2)
    groups = [{"params": trained[first::count]} for first in range(min(count, len(trained)))]
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "bf16": {"enabled": is_bf16},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "stage3_prefetch_bucket_size": 0},
    }
    engine = deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]
    engine.backward(engine(torch.randint(7, (3,))).float().pow(2).mean())
    engine.step()
    # Views are made late, since DeepSpeed moves each parameter's memory when it starts.
    for turned, weight in net.transposes if stage < 3 else ():
        turned.data = weight.data.t()
    has_view = stage < 3 and dice.random() < 0.4
    if has_view:
        net.register_buffer("corner", net.embed.weight.data[1:3].t())

    engine.save_checkpoint(folder / "whole")
    engine.save_checkpoint(folder / "without-frozen", exclude_frozen_parameters=True)
    state = model.state_dict(keep_vars=True)
    truth = values(engine, state)
    hidden = values(engine, dict(model.named_parameters()))
    if has_view:
        (key,) = (key for key in state if key.endswith("corner"))
        truth[key] = truth[key.replace("corner", "embed.weight")][1:3].t().contiguous()
    frozen = {key for key, each in state.items() if isinstance(each, nn.Parameter) and not each.requires_grad}
    if engine.global_rank == 0:
        rest = {key: state[key].detach() for key in state if key not in frozen}
        buffers = [key for key in state if not isinstance(state[key], nn.Parameter)]
        torch.save({"model": rest, "buffer_names": buffers}, folder / "without-frozen.pt")
        save_file(base, folder / "base.safetensors")
        plain = truth if stage == 3 else {key: widened(tensor) for key, tensor in state.items()}
        facts = {"stage": stage, "truth": truth, "plain": plain, "hidden": hidden, "frozen": frozen}
        facts["has_new_head"] = model is not net and "v_head.weight" not in base
        facts["has_reused_layer"] = len(list(net.layers.modules())) < len(
            list(net.layers.named_modules(remove_duplicate=False))
        )
        facts["has_unclear_names"] = hasattr(model, "teacher") or bool(getattr(model, "shown_as", ""))
        torch.save(facts, folder / "facts.pt")
    engine.destroy()


def train_all(seeds):
    for seed in seeds:
        train(seed)
