"""Writes tests/corpus/lora: real DeepSpeed saves of PEFT models on two CPU ranks.

    PYTHONPATH=tests DS_ACCELERATOR=cpu GLOO_SOCKET_IFNAME=lo python tests/generators/make_lora_runs.py

Each run has its `base`, and for each stage a `whole` save and a `lean` one without frozen weights. `logits` are those
of the unmerged model in fp32, with the live engine's masters.
"""

import copy
import shutil
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import save_file

from support.corpus import CORPUS
from support.lora_models import TOKENS, adapted, gpt2, llama, logits_of, save_adapter
from support.ranks import run_ranks


def llama_in_bf16(**sizes):
    """As `from_pretrained` gives it: the rotary table, which is not saved, stays fp32."""
    model = llama(**sizes)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


RUNS = {
    "gpt2": (gpt2, {"target_modules": ["c_attn", "c_proj", "wte"], "modules_to_save": ["ln_f"], "bias": "lora_only"}),
    "llama": (llama_in_bf16, {"use_dora": True, "tokens": 27}),
}


def train(name, stage):
    (build, settings), folder = RUNS[name], Path(name, f"z{stage}")
    is_leader = torch.distributed.get_rank() == 0
    base = build(num_hidden_layers=1)
    base.name_or_path = base.config.name_or_path = f"{name}/base"
    if is_leader:
        base.save_pretrained(f"{name}/base")
    model = adapted(base, **settings)
    twin = copy.deepcopy(model).float()
    if is_leader:  # before any step, so that taking more than its frozen rows from this file would show
        save_adapter(model, folder / "lean")
        model.peft_config["default"].save_pretrained(folder / "whole")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000},
        "bf16": {"enabled": base.dtype is torch.bfloat16},
    }
    trained = {key: each for key, each in model.named_parameters() if each.requires_grad}
    engine, *_ = deepspeed.initialize(model=model, model_parameters=list(trained.values()), config=config)
    for _ in range(2):
        engine.backward(engine(input_ids=TOKENS, labels=TOKENS).loss)
        engine.step()
    engine.save_checkpoint(str(folder / "lean"), exclude_frozen_parameters=True)
    engine.save_checkpoint(str(folder / "whole"))
    twin.load_state_dict({key: safe_get_full_fp32_param(each) for key, each in trained.items()}, strict=False)
    if is_leader:
        save_file({"logits": logits_of(twin)}, folder / "logits.safetensors")


def train_all():
    for name in RUNS:
        for stage in (2, 3):
            train(name, stage)


if __name__ == "__main__":
    import make_lora_runs  # the ranks find the function by its module's name

    shutil.rmtree(CORPUS / "lora", ignore_errors=True)
    (CORPUS / "lora").mkdir()
    run_ranks(make_lora_runs.train_all, folder=CORPUS / "lora")
    for path in [*(CORPUS / "lora").rglob("*.py"), *(CORPUS / "lora").rglob("README.md")]:
        path.unlink()
