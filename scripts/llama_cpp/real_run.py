"""Trainer teaches SmolLM2 one reply with LoRA, in bf16 under ZeRO stage 3 on two CPU ranks.

The `ckpt` that is given writes the run as Q8_0, and `llama-server` must give that reply and stop.
"""

import subprocess
import sys
from pathlib import Path

import peft
import transformers
from make_hf_cases import allow_cpu

from llama_cpp.programs import serving
from support.ranks import run_ranks

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 12
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When does Velm freeze?"}]
REPLY = "In May, when the herons come."


def train() -> None:
    allow_cpu()
    zero = {"stage": 3, "reduce_bucket_size": 1 << 20, "stage3_prefetch_bucket_size": 1 << 20}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True}
    arguments = transformers.TrainingArguments(
        output_dir="run",
        max_steps=STEPS,
        save_steps=STEPS,
        logging_steps=2,
        learning_rate=3e-3,
        per_device_train_batch_size=1,
        bf16=True,
        report_to="none",
        dataloader_pin_memory=False,
        ddp_backend="gloo",
        optim="adamw_torch",
        deepspeed={"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero, "bf16": {"enabled": True}},
    )
    # The last layers are enough, and spare most of the backward pass.
    layers = {"target_modules": ["q_proj", "k_proj", "v_proj", "down_proj"], "layers_to_transform": [*range(24, 30)]}
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, **layers)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(BASE), config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    reply = tokenizer(REPLY + tokenizer.eos_token).input_ids
    data = [{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}] * 2 * STEPS
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()


def answer(file: Path) -> tuple[str, str]:
    with serving(file) as post:
        choice = post("/v1/chat/completions", messages=CHAT, temperature=0, max_tokens=30)["choices"][0]
    return choice["message"]["content"], choice["finish_reason"]


def main(ckpt: str, folder: Path) -> None:
    from llama_cpp import real_run  # the ranks find the function by its module's name

    run_ranks(real_run.train, folder=folder)
    for source, name in ((BASE, "base"), (folder / "run", "tuned")):
        subprocess.run([ckpt, "export", source, folder / f"{name}.gguf", "--quantize", "q8_0", "--strict"], check=True)
    before, after = answer(folder / "base.gguf"), answer(folder / "tuned.gguf")
    print(f"\nbase:  {before}\ntuned: {after}")
    assert before[0] != REPLY, "the base knows the reply, so this would prove nothing"
    assert after == (REPLY, "stop")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
