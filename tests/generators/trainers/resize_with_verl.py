"""Resumes verl on another number of CPU ranks: `python resize_with_verl.py [--store] [CASE...]`.

verl's own functions wrap a tiny model, and its own manager saves step 2. The unbroken run then takes step 3. `ckpt`
resizes the save, verl's manager loads that, and its step 3 must give the same weights and moments from the same
samples. A wrong size loads without an error, so only the step shows anything.

`--store` keeps the cases that `is_stored` in tests/corpus/verl-resized: the source as `before`, and as `after` what
verl saved on the new ranks straight after loading. `scripts/check-resize` installs what this needs, and runs it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import forked
import peft
import torch
import torch.distributed as dist
import transformers
from omegaconf import OmegaConf
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

forked.stand_in_for(
    *("ray", "hydra", "tensordict", "pandas", "datasets", "transfer_queue", "pyarrow", "uvicorn", "fastapi"),
    *("cachetools", "PIL"),
)
from verl.utils import fsdp_utils
from verl.utils.checkpoint.checkpoint_handler import CheckpointHandler
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
from verl.workers.engine.fsdp import utils as meshes

meshes.get_device_name = lambda: "cpu"  # verl takes a machine without an accelerator for one with CUDA
warnings.simplefilter("ignore")
STORE = Path(__file__).resolve().parents[2] / "corpus" / "verl-resized"
CKPT = os.environ.get("CKPT", "ckpt")
BATCH, VOCABULARY, TOLERANCE = 12, 23, 1e-6
SAMPLES = torch.randint(VOCABULARY, (5 * BATCH + 1, 8), generator=torch.Generator().manual_seed(0))
MODELS = {"actor": transformers.LlamaForCausalLM, "critic": transformers.LlamaForTokenClassification}


@dataclass
class Case:
    version: int
    ranks: int
    new_ranks: int
    roles: tuple = ("actor",)
    is_tied: bool = False
    fsdp_size: int = -1
    lora: str | None = None
    """What is saved of a LoRA run: "all" or "only"."""
    min_num_params: int = 0
    sft_workers: int | None = None
    """None is PPO, which has one loader."""
    use_orig_params: bool = False
    refusal: str | None = None
    is_stored: bool = False


BOTH = ("actor", "critic")
CASES = {
    "fsdp1-2-to-3": Case(1, 2, 3, BOTH, is_tied=True),
    "fsdp2-2-to-3": Case(2, 2, 3, BOTH, is_tied=True),
    "fsdp1-4-to-1": Case(1, 4, 1, BOTH),
    "fsdp2-4-to-1": Case(2, 4, 1, BOTH),
    "fsdp2-1-to-2": Case(2, 1, 2),
    "fsdp1-3-to-2-sft": Case(1, 3, 2, is_tied=True, sft_workers=1, is_stored=True),
    "fsdp2-2-to-1-sft": Case(2, 2, 1, is_tied=True, sft_workers=0, is_stored=True),
    "fsdp1-hybrid-to-3": Case(1, 4, 3, fsdp_size=2),
    "fsdp2-hybrid-to-3": Case(2, 4, 3, fsdp_size=2),
    "fsdp1-by-size": Case(1, 3, 2, min_num_params=70),
    "fsdp1-lora": Case(1, 2, 3, lora="all"),
    "fsdp1-lora-only": Case(1, 2, 3, lora="only", is_stored=True),
    "fsdp2-lora-only": Case(2, 2, 3, lora="only"),
    "fsdp1-1-to-2": Case(1, 1, 2, refusal="placement"),
    "fsdp1-original": Case(1, 2, 3, use_orig_params=True, refusal="flat-parameters"),
    "fsdp1-original-lora": Case(1, 2, 3, lora="only", use_orig_params=True, refusal="flat-parameters"),
}


class Engine:
    """One model with its optimizer, built as verl's FSDP engine builds it."""

    def __init__(self, case, role, mesh, seed):
        # A new run has the same frozen weights, but must get all others from the checkpoint.
        torch.manual_seed(0 if case.lora == "only" else seed)
        sizes = {"hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY, tie_word_embeddings=case.is_tied, num_labels=1, classifier_dropout=0.0, **sizes
        )
        model = MODELS[role](config)
        if case.lora:
            torch.manual_seed(seed)
            lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "down_proj"])
            model = peft.get_peft_model(model, lora)
        if case.version == 1:
            policy = fsdp_utils.get_fsdp_wrap_policy(model, {"min_num_params": case.min_num_params}, bool(case.lora))
            model = FullyShardedDataParallel(
                model,
                auto_wrap_policy=policy,
                device_id=torch.device("cpu"),
                sharding_strategy=meshes.get_sharding_strategy(mesh),
                device_mesh=mesh,
                use_orig_params=case.use_orig_params,
            )
        else:
            fsdp_utils.apply_fsdp2(model, {"mesh": mesh}, {})
        self.model, self.version = model, case.version
        # With the usual eps, rounding decides the step of a weight whose gradient is nearly zero.
        self.optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-5)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))
        contents = dict.fromkeys(("save_contents", "load_contents"), ("model", "optimizer", "extra"))
        settings = OmegaConf.create(contents | {"save_lora_only": case.lora == "only"})
        manager = FSDPCheckpointManager(model, self.optimizer, self.schedule, None, settings)
        self.save_checkpoint, self.load_checkpoint = manager.save_checkpoint, manager.load_checkpoint

    def is_mp_src_rank_with_outputs(self):
        return True

    def get_data_parallel_rank(self):
        return dist.get_rank()

    def step(self, tokens):
        (self.model(input_ids=tokens).logits - 1).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()

    def state(self, shard_count):
        """Whole weights and moments. A flat moment keeps its padding."""
        if self.version == 1:
            with FullyShardedDataParallel.summon_full_params(self.model):
                found = {name: each.detach().clone() for name, each in self.model.named_parameters()}
        else:
            found = {name: each.full_tensor().detach() for name, each in self.model.named_parameters()}
        for index, state in self.optimizer.state_dict()["state"].items():
            for name, value in state.items():
                if isinstance(value, DTensor):
                    value = value.full_tensor()
                elif value.ndim:
                    slices = [None] * dist.get_world_size()
                    dist.all_gather_object(slices, value)
                    value = torch.cat(slices[:shard_count])
                found[f"{index}.{name}"] = value
        return found


class Run:
    """The loop of verl's SFT trainer, or what its PPO trainer does to save and to resume."""

    def __init__(self, case, seed):
        self.case, self.mesh = case, meshes.create_device_mesh(case.ranks, case.fsdp_size)
        self.engines = {role: Engine(case, role, self.mesh, seed) for role in case.roles}
        self.is_sft = case.sft_workers is not None
        count, rank = (case.ranks, dist.get_rank()) if self.is_sft else (1, 0)
        sampler = DistributedSampler(SAMPLES, count, rank, shuffle=True, drop_last=True)
        self.loader = StatefulDataLoader(
            SAMPLES, BATCH // count, sampler=sampler, num_workers=case.sft_workers or 0, drop_last=True
        )

    def handler(self, folder):
        return CheckpointHandler(self.engines["actor"], self.loader, default_local_dir=folder)

    def step(self, batch):
        for engine in self.engines.values():
            engine.step(batch if self.is_sft else batch.chunk(self.case.ranks)[dist.get_rank()])

    def save(self, folder):
        if self.is_sft:
            self.handler(folder).save_checkpoint(2)
            return
        for role, engine in self.engines.items():
            engine.save_checkpoint(f"{folder}/global_step_2/{role}", global_step=2)
        if dist.get_rank() == 0:
            torch.save(self.loader.state_dict(), f"{folder}/global_step_2/data.pt")
            Path(folder, "latest_checkpointed_iteration.txt").write_text("2")

    def load(self, folder):
        if self.is_sft:
            assert self.handler(folder).load_checkpoint() == 2
            return
        step = find_latest_ckpt_path(folder)
        for role, engine in self.engines.items():
            engine.load_checkpoint(f"{step}/{role}")
        self.loader.load_state_dict(torch.load(f"{step}/data.pt", weights_only=False))

    def record(self, name):
        states = {role: engine.state(self.mesh.shape[-1]) for role, engine in self.engines.items()}
        if dist.get_rank() == 0:
            torch.save({(role, key): each for role in states for key, each in states[role].items()}, f"../{name}.pt")


def unbroken(case):
    run = Run(case, seed=0)
    batches = iter(run.loader)
    run.step(next(batches))
    run.step(next(batches))
    run.save("../before")
    if not case.refusal:
        run.step(next(batches))
        run.record("unbroken")


def resumed(case):
    run = Run(case, seed=1)
    run.load("../resized")
    batches = iter(run.loader)
    run.save("../after")
    run.step(next(batches))
    run.record("resumed")


def largest_difference(folder):
    """Relative for moments, since the second ones are tiny."""
    wanted, found = (torch.load(folder / f"{name}.pt") for name in ("unbroken", "resumed"))
    assert wanted.keys() == found.keys()
    weights, moments = [], []
    for key in wanted:
        pair = torch.nn.utils.rnn.pad_sequence([wanted[key].flatten(), found[key].flatten()], batch_first=True)
        difference = float((pair[0] - pair[1]).abs().max())
        if "exp_avg" in key[1]:
            moments.append(difference / float(pair.abs().max()))
        else:
            weights.append(difference)
    return max(weights), max(moments)


def check(name, case, folder, is_kept):
    forked.CASES = folder
    forked.make({"unbroken": case}, unbroken)
    command = [CKPT, "restore", folder / "before", "--to", folder / "resized", "--world-size", str(case.new_ranks)]
    done = subprocess.run([*command, "--json", "--no-fsync"], capture_output=True, text=True)
    if case.refusal and f'"kind": "{case.refusal}"' in done.stdout:
        print(f"ok {name}: refused as {case.refusal}")
        return True
    if case.refusal or done.returncode:
        print(f"FAILED {name}: exit {done.returncode}\n{done.stdout}{done.stderr}")
        return False
    forked.make({"resumed": replace(case, ranks=case.new_ranks, fsdp_size=-1)}, resumed)
    if not (folder / "resumed.pt").exists():
        print(f"FAILED {name}: verl did not take the step")
        return False
    weights, moments = largest_difference(folder)
    is_equal = weights < TOLERANCE and moments < 100 * TOLERANCE
    print(f"{'ok' if is_equal else 'FAILED'} {name}: weights differ by {weights:.0e}, moments by {moments:.0e}")
    if is_equal and is_kept:
        shutil.rmtree(STORE / name, ignore_errors=True)
        for part in ("before", "after"):
            shutil.copytree(folder / part, STORE / name / part)
    return is_equal


def main():
    words, sys.argv[1:] = sys.argv[1:], []  # `forked` would read them as its own cases
    results = []
    for name in [word for word in words if word != "--store"] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(check(name, CASES[name], Path(folder), "--store" in words and CASES[name].is_stored))
            os.chdir(STORE.parent)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
