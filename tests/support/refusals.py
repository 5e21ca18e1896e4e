"""For each kind of refusal, a situation in which a user meets it. Each is built in the current folder."""

import argparse
import json
import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import load_file, save_file

import ckpt_cli
from support import corpus, megatron_runs, trainers
from support.cli import ckpt
from support.lora_models import adapted, llama, save_adapter, saved
from support.small_models import Net, Stateful
from support.small_tokenizer import save_small_tokenizer
from support.user_classes import Point

ADAPTER = Path("adapter/adapter_model.safetensors")
SITUATIONS = {}


@dataclass
class Job:
    """One job, as a command and as a call."""

    source: object
    out: str = "out.safetensors"
    options: dict = field(default_factory=dict)
    command: str = "convert-zero"

    def run(self, *more):
        flags = [
            word
            for name, value in self.options.items()
            for word in [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
        ]
        if self.command == "average":
            return ckpt(self.command, *self.source, "--output", self.out, *flags, "--json", "--no-fsync", *more)
        out = ["--to", self.out] if self.command == "restore" else [self.out]
        return ckpt(self.command, self.source, *out, *flags, "--json", "--no-fsync", *more)

    def call(self, **more):
        if self.command == "average":
            return ckpt_cli.average(self.source, output=self.out, no_fsync=True, **self.options, **more)
        if self.command == "restore":
            return ckpt_cli.restore(self.source, to=self.out, no_fsync=True, **self.options, **more)
        return ckpt_cli.convert(self.source, self.out, no_fsync=True, **self.options, **more)


@dataclass
class Load:
    """A `load_into`, for the kinds that only a live model meets."""

    model: torch.nn.Module
    source: str


def situation(build):
    SITUATIONS[build.__name__.replace("_", "-")] = build
    return build


def edit_json(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))


def edit_weights(path, change):
    save_file({name: each.clone() for name, each in change(load_file(path)).items()}, path, {"format": "pt"})


def an_adapter(dtype=torch.float32, **settings):
    """In `adapter`, for the model in `base`."""
    save_adapter(adapted(saved(llama().to(dtype), Path("base").absolute()).float()), "adapter")
    edit_json("adapter/adapter_config.json", **settings)
    return Job("adapter", "out", {"merge_lora": True})


def a_model(folder="run", **settings):
    llama().save_pretrained(folder)
    edit_json(f"{folder}/config.json", **settings)
    return Job(folder, "out")


@situation
def adapter_incomplete():
    job = an_adapter()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(24)}, "0"))
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save("adapter/tokenizer.json")
    return job


@situation
def adapter_zero():
    an_adapter(lora_alpha=0)
    return Job("adapter", "out", {"format": "peft"})


@situation
def assumed_tie():
    run = corpus.copy_of("z3-bf16-w3", Path())
    turned = lambda state: state["module"].update({"head.turned": state["module"]["head.weight"].t()})  # noqa: E731
    corpus.edit(corpus.only(run, "zero_pp_rank_0_*model_states.pt"), turned)
    return Job(run)


@situation
def base_differs():
    job = an_adapter()
    shutil.copytree("base", "other")
    edit_weights("other/model.safetensors", lambda state: {name: each + 0.1 for name, each in state.items()})
    return Job(job.source, job.out, {**job.options, "base": "other"})


@situation
def base_unused():
    save_file(corpus.expected("z2-bf16-w3-frozen") | {"tower.weight": torch.ones(2)}, "base.safetensors")
    return Job(corpus.source("z2-bf16-w2-exclude-frozen"), options={"base": "base.safetensors"})


@situation
def block_size():
    llama().save_pretrained("model")
    return Job("model", "out", {"quantize": "fp8-block"})


@situation
def config_misfit():
    return a_model(num_hidden_layers=3)


@situation
def config_unknown():
    run = corpus.copy_of("z2-bf16-w3-round-robin", Path())
    corpus.edit(corpus.only(run, "mp_rank*"), lambda state: state.update(ds_config="ds_config.json"))
    return Job(run, "out", {"world_size": 2}, "restore")


@situation
def extra_state_dropped():
    torch.save(Stateful({"scale": 0.25}).state_dict(), "last.pt")
    return Job("last.pt")


@situation
def frozen_not_saved():
    return Job(corpus.source("z2-bf16-w2-exclude-frozen"), "out")


@situation
def hollow():
    state = Net().state_dict()
    torch.save({name: torch.empty(0) if each.dim() == 2 else each for name, each in state.items()}, "model.pt")
    return Job("model.pt")


@situation
def inert():
    torch.save(Stateful(Point(1, 2.0)).state_dict(), "last.pt")
    return Load(Stateful(), "last.pt")


@situation
def masters_differ_from_copy():
    run = corpus.copy_of("z2-bf16-w3", Path())
    corpus.edit(corpus.only(run, "mp_rank*"), lambda state: state["module"]["head.weight"].clamp_(-0.001, 0.001))
    return Job(run)


@situation
def merge_doubt():
    return an_adapter(target_modules=["q_proj"])


@situation
def missing_code():
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    return a_model(model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)


@situation
def missing_weights():
    return Job(corpus.source("z3-bf16-w2-left-out"))


@situation
def mixed_steps():
    run = trainers.copy_of("torchtitan-llama", Path())
    shutil.copy(run / "step-2/__1_0.distcp", run / "step-1")
    return Job(run / "step-1")


@situation
def newer_checkpoint():
    a_model("run/checkpoint-10")
    shutil.copytree("run/checkpoint-10", "run", dirs_exist_ok=True)
    edit_weights("run/model.safetensors", lambda state: {name: each + 0.1 for name, each in state.items()})
    return Job("run")


@situation
def no_values():
    torch.save(torch.nn.Linear(2, 2).state_dict(), "last.pt")
    model = torch.nn.Linear(2, 2)
    model.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    return Load(model, "last.pt")


@situation
def non_finite():
    save_file({"fc.weight": torch.full((2, 2), torch.nan)}, "last.safetensors")
    return Job("last.safetensors")


@situation
def zeroed():
    save_file({"fc.weight": torch.zeros(32, 32)}, "last.safetensors")
    return Job("last.safetensors")


@situation
def one_rank():
    torch.save({"model": Net().state_dict(), "args": argparse.Namespace(tensor_model_parallel_size=2)}, "rank.pt")
    return Job("rank.pt")


@situation
def one_shard():
    for rank in range(2):
        torch.save(Net().state_dict(), f"consolidated.0{rank}.pth")
    return Job("consolidated.00.pth")


@situation
def overflow():
    save_file({"fc.weight": torch.full((2, 2), 1e5)}, "last.safetensors")
    return Job("last.safetensors", options={"dtype": "fp16"})


@situation
def setting_ignored():
    a_model(hidden_act="gelu")
    save_small_tokenizer("run")
    return Job("run", "out.gguf")


@situation
def setting_unknown():
    run = megatron_runs.with_flags("mixtral", Path(), scale_by_depth=True)
    return Job(run, "out", {"base": megatron_runs.base_of("mixtral", Path())})


@situation
def tokenizer_differs():
    a_model()
    save_small_tokenizer("run", lstrip=True)
    return Job("run", "out.gguf")


@situation
def configs_differ():
    for name, base in (("short", 10_000), ("long", 500_000)):
        Path(name).mkdir()
        save_file({"layer.weight": torch.ones(2, 2)}, f"{name}/model.safetensors")
        Path(name, "config.json").write_text(json.dumps({"model_type": "other", "rope_theta": base}))
    return Job(["short", "long"], command="average")


@situation
def several_models():
    return Job(corpus.copy_of("situations/accelerate-two-models", Path()))


@situation
def several_runs():
    for version, step in enumerate((900, 4)):
        (folder := Path(f"logs/lightning_logs/version_{version}/checkpoints")).mkdir(parents=True)
        torch.save(trained(step, hyper_parameters={"lr": 0.1**version}), folder / f"epoch=0-step={step}.ckpt")
    return Job("logs", "out.ckpt", command="restore")


@situation
def taken_as_frozen():
    return Job(corpus.source("z1-bf16-w2-frozen"), "out", {"world_size": 3, "stage": 3}, "restore")


@situation
def tie_differs():
    torch.save(Net().state_dict(), "last.pt")
    return Load(Net(tied=True), "last.pt")


@situation
def unread_candidate():
    Path("run").mkdir()
    torch.save(trained(100), "run/step_100.ckpt")
    torch.save(trained(900), "new.ckpt")
    with zipfile.ZipFile("new.ckpt") as old, zipfile.ZipFile("run/step_900.ckpt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return Job("run", "out.ckpt", command="restore")


@situation
def unused_rule():
    save_file({"fc.weight": torch.ones(2, 2), "reward_head.weight": torch.ones(1, 2)}, "last.safetensors")
    return Job("last.safetensors", options={"exclude": "reward_head"})


@situation
def update_rounded():
    job = an_adapter(torch.bfloat16)
    edit_weights(ADAPTER, lambda state: {name: each * 0.02 for name, each in state.items()})
    return job


@situation
def world_size_unknown():
    return Job(trainers.run_of("hub-shards-tp"))


@situation
def wrong_rank():
    run = trainers.copy_of("dcp-even", Path())
    shutil.rmtree(run / "step-1")
    trainers.swap(*run.glob("step-3/*.distcp"))
    return Job(run)


def trained(step, **more):
    """A checkpoint as Lightning lays it out."""
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()], "lr_schedulers": []}
    return {**state, "global_step": step, "epoch": 0, "pytorch-lightning_version": "2.6.0", **more}
