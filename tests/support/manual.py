"""The pages of the manual, and the files that their examples speak of."""

import os
import re
import shutil
from pathlib import Path

from support import corpus
from support.small_tokenizer import save_small_tokenizer

PAGES = [*sorted(corpus.ROOT.glob("*.md")), *sorted((corpus.ROOT / "docs").glob("*.md"))]
SHELLS = ("bash", "sh")
RUNS = {
    "deepspeed": "z2-bf16-w2-three-tags",
    "crashed": "z2-bf16-w2-three-tags",
    "trainer": "hf-llama-z3",
    "chat": "hf-llama-z3",
    "accelerate": "hf-accelerate-z3",
    "lora": "hf-lora-z3",
    "lightning": "lightning-z2",
    "fsdp": "dcp-fsdp2-w3-nested",
    "accelerate-fsdp": "trainers/accelerate-ranks",
    "hf-shards": "trainers/hub-shards",
    "verl": "trainers/verl-fsdp2",
    "megatron": "trainers/megatron-ranks-qwen2",
    "torchtitan": "trainers/torchtitan-llama",
}
TEXTS = {
    "old.yaml": "lr: 1e-3\nlocal_rank: 0\n",
    "new.yaml": "lr: 1e-4\n",
    "train.py": "import os, sys\nassert os.path.isfile(sys.argv[2] + '/trainer_state.json')\n",
    "models.py": "import transformers\n"
    "def build():\n"
    "    return transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained('base-model'))\n",
    "runs/trainer/README.md": "# A model card\n",
    "runs/trainer/figures/loss.png": "a picture",
    "hub-cache/models--my-org--my-base/refs/main": "abc",
}


def fenced(page):
    """Each block of code, as its language and its text."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", (corpus.ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [text for language, text in fenced(page) if language in languages]


def spans(page):
    """What stands between single backticks, outside the blocks."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return [" ".join(span.split()).replace(r"\|", "|") for span in re.findall(r"`([^`]+)`", prose)]


def make_readers_folder():
    """Fills the working folder. Its `hub-cache` stands for the reader's Hugging Face cache."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(corpus.ROOT / "examples", "examples")
    for name, case in RUNS.items():
        shutil.copytree(corpus.CORPUS / case / "ckpt", f"runs/{name}")
    for name, run in (("qwen2-config", "megatron"), ("llama-config", "torchtitan")):
        shutil.copytree(corpus.CORPUS / RUNS[run] / "base", name)
    for name, part in (("base-nf4", "base"), ("runs/qlora", "run"), ("qlora-adapter", "adapter")):
        shutil.copytree(corpus.CORPUS / "quantized/qlora" / part, name)
    save_small_tokenizer("runs/chat")
    os.truncate(corpus.only(Path("runs/crashed/global_step10"), "*rank_1*"), 999)
    shutil.copytree(corpus.source("hf-llama-z2"), "base-model", ignore=shutil.ignore_patterns("global_step*", "latest"))
    shutil.copytree("base-model", "hub-cache/models--my-org--my-base/snapshots/abc")
    base = load_file("base-model/model.safetensors")
    torch.save({f"module.{name}": each for name, each in base.items()}, "wrapped.pt")
    save_file({name: torch.empty(0) for name in base}, "runs/trainer/model.safetensors")
    for node in range(2):
        shutil.copytree(
            corpus.source("z2-fp32-w2"), f"node{node}/run", ignore=shutil.ignore_patterns(f"zero_pp_rank_{1 - node}*")
        )
    for name, text in TEXTS.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
