"""Trains with Trainer under ZeRO-3 on two CPU ranks, exports without torch, and compares the logits.

    pip install --target OLD --no-deps 'transformers==4.57.*' 'huggingface_hub<1' 'tokenizers<0.23' requests
    python scripts/hub_names/end_to_end.py FOLDER OLD

It downloads google/vit-base-patch16-224, and builds a small Mixtral.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
import transformers

CLASSES = {"vit": "ViTForImageClassification", "mixtral": "MixtralForCausalLM"}
EXPORTS = ("config-alone", "with-base", "state-dict-names")
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from ckpt_cli.__main__ import main; main()"


def base_of(kind: str, folder: Path) -> str:
    return "google/vit-base-patch16-224" if kind == "vit" else str(folder / "base")


def batch(kind: str) -> dict[str, torch.Tensor]:
    random = torch.Generator().manual_seed(0)
    if kind == "vit":
        return {"pixel_values": torch.randn(2, 3, 224, 224, generator=random)}
    return {"input_ids": torch.randint(3, 64, (2, 16), generator=random)}


def prepare(kind: str, folder: Path) -> None:
    if kind == "mixtral":
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4)
        transformers.MixtralForCausalLM(config).save_pretrained(folder / "base")
    model = getattr(transformers, CLASSES[kind]).from_pretrained(base_of(kind, folder))
    torch.save(model(**batch(kind)).logits.detach(), folder / "untrained.pt")


def join_ranks(rank: int, port: int) -> None:
    import accelerate
    import deepspeed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    torch.distributed.init_process_group("gloo")
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    # Trainer starts DeepSpeed on several ranks only where it sees a GPU.
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))


def zero3_arguments(folder: Path, steps: int, rate: float) -> transformers.TrainingArguments:
    zero = {"stage": 3, "reduce_bucket_size": 5_000_000, "overlap_comm": False}
    return transformers.TrainingArguments(
        output_dir=str(folder / "run"),
        max_steps=steps,
        save_steps=steps,
        learning_rate=rate,
        per_device_train_batch_size=1,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        ddp_backend="gloo",
        optim="adamw_torch",
        deepspeed={"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto", "zero_optimization": zero},
    )


def train(kind: str, folder: Path, rank: int, port: int) -> None:
    join_ranks(rank, port)
    arguments = zero3_arguments(folder, steps=3, rate=1e-4 if kind == "vit" else 1e-2)
    model = getattr(transformers, CLASSES[kind]).from_pretrained(base_of(kind, folder))
    ((key, inputs),) = batch(kind).items()
    rows = [{key: row, "labels": index if kind == "vit" else row} for index, row in enumerate(inputs)]
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=rows * 4)
    trainer.train()
    trainer.model_wrapped.eval()
    with torch.no_grad():
        logits = trainer.model_wrapped(**batch(kind)).logits
    if rank == 0:
        torch.save(logits, folder / "trained.pt")
    torch.distributed.barrier()
    os._exit(0)


def export(kind: str, folder: Path) -> None:
    flags = (["--strict"], ["--strict", "--base", base_of(kind, folder)], ["--names", "state-dict"])
    for name, more in zip(EXPORTS, flags, strict=True):
        command = [sys.executable, "-c", WITHOUT_TORCH, "convert-zero", folder / "run", folder / name, *more]
        subprocess.run(command, check=True)


def compare(root: Path) -> int:
    """The export under state-dict names is the control: transformers 4 must get it wrong."""
    transformers.logging.set_verbosity_error()
    failures = 0
    for kind, class_name in CLASSES.items():
        trained = torch.load(root / kind / "trained.pt")
        moved = float((torch.load(root / kind / "untrained.pt") - trained).abs().max())
        for name in EXPORTS:
            model = getattr(transformers, class_name).from_pretrained(root / kind / name)
            gap = float((model(**batch(kind)).logits.detach() - trained).abs().max())
            is_control = name == EXPORTS[-1] and transformers.__version__.startswith("4")
            failures += (gap < 1e-4) == is_control
            print(f"transformers {transformers.__version__}, {kind}, {name}: off by {gap:.2g}, trained by {moved:.2g}")
    return failures


def forked(target: object, *calls: tuple[object, ...]) -> None:
    children = [multiprocessing.get_context("fork").Process(target=target, args=call) for call in calls]
    for child in children:
        child.start()
    for child in children:
        child.join()
    if any(child.exitcode for child in children):
        sys.exit(1)


def main(root: Path, old: str) -> int:
    for kind in CLASSES:
        folder = root / kind
        folder.mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        forked(prepare, (kind, folder))
        forked(train, *[(kind, folder, rank, port) for rank in range(2)])
        export(kind, folder)
    earlier = subprocess.run([sys.executable, __file__, root], env=os.environ | {"PYTHONPATH": old}, check=False)
    return compare(root) + earlier.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]) if sys.argv[2:] else compare(Path(sys.argv[1])))
