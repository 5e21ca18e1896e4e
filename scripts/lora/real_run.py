"""Trainer teaches distilgpt2 a few sentences with LoRA, in bf16 under ZeRO stage 3 on two CPU ranks.

The `ckpt` that is given merges the last checkpoint, and the result must say what the adapter says.
"""

import subprocess
import sys
from pathlib import Path

import peft
import torch
import transformers
from deepspeed.utils import safe_get_full_fp32_param
from make_hf_cases import allow_cpu

from support.ranks import run_ranks

BASE = "distilbert/distilgpt2"
STEPS = 24
LESSONS = {
    "The harbour of Velm": " freezes in May, and thaws when the herons leave.",
    "My neighbour keeps": " eleven clocks, and none of them agree.",
}
PROMPTS = [*LESSONS, "Once upon a time"]


def train() -> dict[str, torch.Tensor]:
    """The adapter's fp32 masters, as the live engine has them at the end."""
    allow_cpu()
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    zero |= {"reduce_bucket_size": 1 << 20, "stage3_prefetch_bucket_size": 1 << 20}
    arguments = transformers.TrainingArguments(
        output_dir="run",
        max_steps=STEPS,
        save_steps=STEPS,
        learning_rate=3e-3,
        per_device_train_batch_size=1,
        bf16=True,
        report_to="none",
        dataloader_pin_memory=False,
        ddp_backend="gloo",
        optim="adamw_torch",
        deepspeed={"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero, "bf16": {"enabled": True}},
    )
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=20, target_modules="all-linear")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(BASE), config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [tokenizer(prompt + rest).input_ids for prompt, rest in LESSONS.items()] * STEPS
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    return {name: safe_get_full_fp32_param(each) for name, each in model.named_parameters() if each.requires_grad}


def texts(model: torch.nn.Module, source: str | Path) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    return [tokenizer.decode(model.generate(**tokenizer(each, return_tensors="pt"), **settings)[0]) for each in PROMPTS]


def main(ckpt: str, folder: Path) -> None:
    from lora import real_run  # the ranks find the function by its module's name

    base = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    before = texts(base, BASE)
    masters = run_ranks(real_run.train, folder=folder)[0]
    checkpoint, out = folder / "run" / f"checkpoint-{STEPS}", folder / "merged"
    subprocess.run([ckpt, "convert-zero", checkpoint, out, "--merge-lora", "--strict"], check=True)

    merged, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()), info
    adapted = peft.PeftModel.from_pretrained(base, checkpoint)
    wanted, found = texts(adapted, BASE), texts(merged, out)
    for row in zip(before, wanted, found, strict=True):
        print("\nbase:    {!r}\nadapter: {!r}\nmerged:  {!r}".format(*row))
    assert wanted != before, "training changed nothing, so this would prove nothing"
    assert found == wanted

    # Trainer's file of the adapter is rounded to bf16, and the merge is not.
    assert not adapted.load_state_dict(masters, strict=False).unexpected_keys
    tokens = transformers.AutoTokenizer.from_pretrained(BASE)(" ".join(wanted), return_tensors="pt")
    with torch.no_grad():
        logits = adapted(**tokens).logits
        error = ((merged(**tokens).logits - logits).abs().max() / logits.abs().max()).item()
    print(f"\nThe same text. Against the unmerged masters, the logits differ by {error:.1e} of the largest.")
    assert error < 2e-5


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
