"""To FP8 and back, beside a torch script that takes a shard at a time. Run as a program, it is that script."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import Contender, compare
from benchmarks.workshop import CKPT, Workshop

_BLOCK = 128


def fp8(shop: Workshop) -> None:
    """A bf16 model of 1 B and of 3 B to fp8-block and back (18 GB of disk)."""
    _race(shop, "1 B", with_rivals=True)
    _race(shop, "3 B", with_rivals=False)


def fp8_small(shop: Workshop) -> None:
    """The same at 0.2 B, for a quick look."""
    _race(shop, "0.2 B", with_rivals=True)


def _race(shop: Workshop, size: str, with_rivals: bool) -> None:
    whole, plain, coded = (shop.folder / name for name in ("whole", "plain", "fp8"))
    subprocess.run([sys.executable, "-m", "benchmarks.merging", "make", size, whole, shop.folder / "lora"], check=True)
    for source, out, flags in ((whole, plain, []), (plain, coded, ["--quantize", "fp8-block"])):
        subprocess.run([CKPT, "export", source, out, *flags, "--max-shard-size", "1GB", "-q", "--no-fsync"], check=True)
        shutil.rmtree(whole, ignore_errors=True)
    for way, source, flags in (("to", plain, ["--quantize", "fp8-block"]), ("from", coded, ["--dequantize"])):
        command = [CKPT, "export", source, shop.out / "model", *flags, "--max-shard-size", "1GB"]
        contenders = [Contender(f"`ckpt export {' '.join(flags)} --no-fsync`", [*command, "--no-fsync"], [source])]
        if with_rivals:
            script = [sys.executable, "-m", __name__, way, source, shop.out]
            contenders.append(Contender("torch, a shard at a time, which does not sync", script, [source], 0, 2))
        contenders.append(Contender(f"`ckpt export {' '.join(flags)}`", command, [source], 0, 1))
        shop.race(f"{size} parameters {way} fp8-block", *contenders)
        if with_rivals:
            compare(f"{way} FP8, against torch", *contenders[:2], "at most 0.5x")
    shop.clear()


def _with_torch(way: str, source: Path, out: Path) -> None:
    import torch
    from safetensors.torch import load_file, save_file

    def in_blocks(weight: torch.Tensor) -> torch.Tensor:
        return weight.float().view(len(weight) // _BLOCK, _BLOCK, -1, _BLOCK)

    homes = {}
    if way == "from" and (index := source / "model.safetensors.index.json").exists():
        homes = json.loads(index.read_text())["weight_map"]
    for shard in sorted(source.glob("*.safetensors")):
        tensors, results = load_file(shard), {}
        for name, tensor in tensors.items():
            scale_name = f"{name}_scale_inv"
            if name.endswith("_proj.weight") and way == "to":
                blocks = in_blocks(tensor)
                scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / 448
                results[name] = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(tensor.shape)
                results[scale_name] = scales[:, 0, :, 0].contiguous()
            elif name.endswith("_proj.weight"):
                scales = (tensors if scale_name in tensors else load_file(source / homes[scale_name]))[scale_name]
                results[name] = (in_blocks(tensor) * scales[:, None, :, None]).bfloat16().view(tensor.shape)
            elif not name.endswith("_scale_inv"):
                results[name] = tensor
        save_file(results, out / shard.name, {"format": "pt"})


if __name__ == "__main__":
    _with_torch(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
