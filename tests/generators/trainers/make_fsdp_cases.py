"""FSDP rank files, and what torch's distributed writers save: `python make_fsdp_cases.py [CASE...]`.

Real FSDP trains a tiny model on CPU ranks, at sizes that do not divide. verl's files are written by the calls of its
FSDPCheckpointManager, and accelerate's by its own functions. The truth is gathered from the live model. The cases named
`torch2.5-*` are made only by that release, and need nothing but torch and safetensors.
"""

import json
import types
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import forked
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardedStateDictConfig, StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

IS_OLD = torch.__version__.startswith("2.5")
if not IS_OLD:
    import peft
    from accelerate.utils import FullyShardedDataParallelPlugin, fsdp_utils
    from transformers import LlamaConfig, LlamaForCausalLM

warnings.simplefilter("ignore")
VOCABULARY = 23


@dataclass
class Case:
    ranks: int
    mesh: dict | None
    """None gives ShardedTensors."""
    version: int = 2
    saver: str = "verl"
    model: str = "net"
    steps: tuple = (2,)
    roles: tuple = ("actor",)
    has_optimizer: bool = False
    config: dict = field(default_factory=dict)


CASES = {
    "verl-fsdp2": Case(
        3, {"fsdp": 3}, 2, "verl", "llama", (2, 4), ("actor", "critic"), True, {"tie_word_embeddings": True}
    ),
    "verl-hybrid": Case(4, {"ddp": 2, "fsdp": 2}, steps=(2, 4)),
    "verl-fsdp1": Case(3, {"fsdp": 3}, 1, has_optimizer=True),
    "verl-fsdp1-hybrid": Case(4, {"ddp": 2, "fsdp": 2}, 1),
    "verl-sharded-tensors": Case(3, None, 1),
    "verl-columns": Case(2, {"dp_shard": 2}, model="columns"),
    "verl-strided": Case(6, {"fsdp": 3, "tp": 2}),
    "verl-lora": Case(2, {"fsdp": 2}, model="lora"),
    "verl-lora-only": Case(2, {"fsdp": 2}, saver="verl-lora-only", model="lora"),
    "verl-partial": Case(2, {"fsdp": 2}, saver="verl-partial"),
    "accelerate-ranks": Case(3, {"dp_shard": 3}, saver="accelerate", steps=(2, 4), has_optimizer=True),
    "accelerate-flat": Case(2, None, 1, saver="accelerate-local"),
    "hub-shards": Case(2, {"dp_shard": 2}, saver="hub", model="llama", steps=(2, 4)),
    "hub-shards-tp": Case(4, {"dp_shard": 2, "tp": 2}, saver="hub-two-files"),
    "dcp-even": Case(2, {"dp_shard": 2}, saver="dcp", model="even", steps=(1, 2, 3)),
    "torch2.5-fsdp2-hybrid": Case(6, {"ddp": 2, "fsdp": 3}),
    "torch2.5-strided": Case(4, {"fsdp": 2, "tp": 2}, config={"inner": 12}),
    "torch2.5-fsdp1": Case(3, {"fsdp": 3}, 1),
    "torch2.5-sharded-tensors": Case(3, None, 1),
}


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down = nn.Linear(8, inner), nn.Linear(inner, 8)
        self.scale = nn.Parameter(torch.ones(8))  # equal slices, which are no copies
        self.register_buffer("offset", torch.arange(8.0) / 8)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh()) * self.scale + self.offset


class Net(nn.Module):
    def __init__(self, inner=14):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY, 8), nn.ModuleList([Block(inner)])
        self.head = nn.Linear(8, 2)  # fewer rows than ranks

    def forward(self, tokens):
        return self.head(self.layers[0](self.embed(tokens)))


def built(case, role):
    torch.manual_seed(0)
    if case.model == "even":  # so that the ranks' files are alike in all but their values
        model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32))
        return model, model[1:], None
    if case.model in ("net", "columns") or role == "critic":
        model = Net(**({} if role == "critic" else case.config))
        return model, model.layers, None
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, architectures=["LlamaForCausalLM"], **sizes, **case.config)
    model = LlamaForCausalLM(config)
    layers = model.model.layers
    if case.model == "lora":
        if dist.get_rank() == 0:
            model.save_pretrained("base")
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=12, target_modules=["q_proj", "down_proj"])
        model = peft.get_peft_model(model, lora)
    return model, layers, config


def sharded(case, model, layers):
    mesh = case.mesh and init_device_mesh("cpu", tuple(case.mesh.values()), mesh_dim_names=tuple(case.mesh))
    if case.version == 1:
        strategies = torch.distributed.fsdp.ShardingStrategy
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([type(layers[0])]),
            device_id=torch.device("cpu"),
            device_mesh=mesh,
            sharding_strategy=strategies.HYBRID_SHARD if "ddp" in (case.mesh or {}) else strategies.FULL_SHARD,
        )
    if "tp" in case.mesh:
        parallelize_module(layers[0], mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        mesh = mesh[next(iter(case.mesh))]
    by_columns = {"shard_placement_fn": lambda weight: Shard(weight.ndim - 1)} if case.model == "columns" else {}
    for part in (*layers, model):
        fully_shard(part, mesh=mesh, **by_columns)
    return model


def gathered(model, version):
    """What the model computes with, by FSDP's own all-gather."""
    if version == 1:
        with FullyShardedDataParallel.summon_full_params(model):
            named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
            return {name.replace("_fsdp_wrapped_module.", ""): value.detach().clone() for name, value in named}
    wrapped = [module for module in model.modules() if hasattr(module, "unshard")]
    for module in wrapped:
        module.unshard()
    named = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers()])
    whole = {name: (v.full_tensor() if isinstance(v, DTensor) else v).detach().clone() for name, v in named.items()}
    for module in wrapped:
        module.reshard()
    return {name: whole[name] for name in model.state_dict()}


def save_verl(case, model, optimizer, schedule, config, folder):
    rank = dist.get_rank()
    folder.mkdir(parents=True, exist_ok=True)
    if case.version == 1:
        sharding = ShardedStateDictConfig(offload_to_cpu=False)
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT, sharding)
    parts = {"model": model.state_dict()}
    if case.saver == "verl-lora-only":
        parts["model"] = {name: value for name, value in parts["model"].items() if "lora_" in name}
    if case.saver == "verl-partial":
        parts["model"]["total"] = DTensor.from_local(torch.ones(2), model.head.weight.device_mesh, [Partial()])
    if case.has_optimizer:
        parts["optim"] = optimizer.state_dict()
        parts["extra_state"] = {"lr_scheduler": schedule.state_dict(), "rng": {"cpu": torch.get_rng_state()[:8] + 0}}
    for kind, state in parts.items():
        torch.save(state, folder / f"{kind}_world_size_{case.ranks}_rank_{rank}.pt")
    if rank == 0:
        if config is not None:
            config.save_pretrained(folder / "huggingface")
        if case.model == "lora":
            (folder / "lora_train_meta.json").write_text(
                json.dumps({"r": 3, "lora_alpha": 12, "task_type": "CAUSAL_LM"})
            )
        (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": case.version, "world_size": case.ranks}))


def save_accelerate(case, model, optimizer, schedule, folder):
    kind = "LOCAL_STATE_DICT" if case.saver == "accelerate-local" else "SHARDED_STATE_DICT"
    plugin = FullyShardedDataParallelPlugin(fsdp_version=case.version, state_dict_type=kind)
    if case.version == 1:
        plugin.state_dict_config = torch.distributed.fsdp.LocalStateDictConfig()
        plugin.optim_state_dict_config = None
    ranks = types.SimpleNamespace(  # Accelerator itself refuses FSDP on a CPU
        process_index=dist.get_rank(),
        num_processes=case.ranks,
        is_fsdp2=case.version == 2,
        wait_for_everyone=dist.barrier,
    )
    fsdp_utils.logger = types.SimpleNamespace(info=lambda *_, **__: None)
    fsdp_utils.save_fsdp_model(plugin, ranks, model, folder, use_dcp=False)
    if case.has_optimizer:
        fsdp_utils.save_fsdp_optimizer(plugin, ranks, optimizer, model, folder, use_dcp=False)
    torch.save({"cpu": torch.get_rng_state()[:8] + 0}, folder / f"rng_state_{dist.get_rank()}.pth")
    if dist.get_rank() == 0:
        torch.save(schedule.state_dict(), folder / "scheduler.pt")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": schedule.last_epoch}))


def train(case, role):
    model, layers, config = built(case, role)
    model = sharded(case, model, layers)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    for step in range(1, max(case.steps) + 1):
        seed = step + dist.get_rank() // (case.mesh or {}).get("tp", 1)
        tokens = torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(seed))
        loss = model(tokens).square().mean() if config is None else model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step not in case.steps:
            continue
        if case.saver.startswith("verl"):
            save_verl(case, model, optimizer, schedule, config, Path(f"ckpt/global_step_{step}/{role}"))
            if dist.get_rank() == 0:
                torch.save({"_num_yielded": step}, f"ckpt/global_step_{step}/data.pt")
                Path("ckpt/latest_checkpointed_iteration.txt").write_text(str(step))
        elif case.saver.startswith("accelerate"):
            save_accelerate(case, model, optimizer, schedule, Path(f"ckpt/checkpoint-{step}"))
        elif case.saver == "dcp":
            dcp.save(model.state_dict(), checkpoint_id=f"ckpt/step-{step}")
        else:
            state = model.state_dict()
            files = {name: 1 + at % 2 for at, name in enumerate(state)} if case.saver == "hub-two-files" else None
            writer = dcp.HuggingFaceStorageWriter(f"ckpt/step-{step}", files, save_distributed=True)
            dcp.save(state, storage_writer=writer)
        truth = gathered(model, case.version)
        if dist.get_rank() == 0:
            suffix = ("" if role == "actor" else f"-{role}") + ("" if step == max(case.steps) else f"-{step}")
            save_file({name: value.contiguous() for name, value in truth.items()}, f"expected{suffix}.safetensors")


def save_untrained(case):
    """FSDP2 of torch 2.5 shards on a CPU, but needs CUDA for a forward pass. The truth is the model before it."""
    model, layers, config = built(case, "actor")
    if dist.get_rank() == 0:
        save_file(model.state_dict(), "expected.safetensors")
    save_verl(case, sharded(case, model, layers), None, None, config, Path("ckpt/global_step_2/actor"))


def rank_main(case):
    if IS_OLD and case.version == 2:
        save_untrained(case)
        return
    for role in case.roles:
        train(case, role)


if __name__ == "__main__":
    forked.make({name: case for name, case in CASES.items() if name.startswith("torch2.5") == IS_OLD}, rank_main)
