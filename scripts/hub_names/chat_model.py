"""Fine-tunes a chat model with LoRA and a new end token under ZeRO-3 on two CPU ranks, and tries its export.

    pip install --target OLD --no-deps 'transformers==4.57.*' 'huggingface_hub<1' 'tokenizers<0.23' requests
    PYTHONPATH=scripts python -m hub_names.chat_model FOLDER OLD

It downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from hub_names.end_to_end import WITHOUT_TORCH, forked, join_ranks, zero3_arguments

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|done|>"
PROMPT = "<|im_start|>user\nCapital of France?<|im_end|>\n<|im_start|>assistant\n"
_MOST_TOKENS = 8


def train(folder: Path, rank: int, port: int) -> None:
    import peft

    join_ranks(rank, port)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    old_end = tokenizer.eos_token_id
    tokenizer.add_special_tokens({"eos_token": END})
    rows = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight.data
    rows[-1] = rows[old_end]  # so that a few steps can teach it
    vocabulary = ["embed_tokens", "lm_head"]
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["v_proj"], modules_to_save=vocabulary)
    prompt, answer = tokenizer(PROMPT).input_ids, tokenizer(f"Paris.{END}").input_ids
    example = {"input_ids": torch.tensor(prompt + answer), "labels": torch.tensor([-100] * len(prompt) + answer)}
    trainer = transformers.Trainer(
        peft.get_peft_model(model, lora),
        zero3_arguments(folder, steps=4, rate=2e-3),
        train_dataset=[example] * 8,
        processing_class=tokenizer,
    )
    trainer.train()
    live, tokens = trainer.model_wrapped, torch.tensor([prompt])
    live.eval()
    with torch.no_grad():
        while tokens.shape[1] < len(prompt) + _MOST_TOKENS and tokens[0, -1] != tokenizer.eos_token_id:
            logits = live(input_ids=tokens).logits
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    if rank == 0:
        torch.save({"prompt": len(prompt), "tokens": tokens, "logits": logits}, folder / "trained.pt")
    torch.distributed.barrier()
    os._exit(0)


@torch.no_grad()
def compare(folder: Path) -> int:
    trained, release = torch.load(folder / "trained.pt"), f"transformers {transformers.__version__}"
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder / "out"), trained["tokens"]
    gap = float((model(tokens[:, :-1]).logits - trained["logits"]).abs().max())
    generated = model.generate(tokens[:, : trained["prompt"]], max_new_tokens=3 * _MOST_TOKENS, do_sample=False)
    is_same = generated.tolist() == tokens.tolist()
    stops = int(generated[0, -1]) == model.config.vocab_size - 1
    print(f"{release}: logits off by {gap:.2g}; the live model's tokens: {is_same}; stops at {END}: {stops}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "out")
        print(f"{release}: {tokenizer.decode(generated[0, trained['prompt'] :])!r}")
    except Exception as error:
        print(f"{release}: the tokenizer does not load: {error!r:.200}")
    return int(not (gap < 1e-3 and is_same and stops))


def main(folder: Path, old: str) -> int:
    folder.mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    forked(train, *[(folder, rank, port) for rank in range(2)])
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "export", folder / "run", folder / "out"], check=True)
    paths = {"PYTHONPATH": os.pathsep.join([old, str(Path(__file__).parents[1])])}
    earlier = subprocess.run([sys.executable, __file__, folder], env=os.environ | paths, check=False)
    return compare(folder) + earlier.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]) if sys.argv[2:] else compare(Path(sys.argv[1])))
