"""Write a Llama-shaped verl step of FSDP2 rank files for timing, without training anything.

The files hold torch's own DTensors. One process plays each rank in turn. Needs torch.
"""

import argparse
import re
from collections import Counter, OrderedDict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from make_large_checkpoint import llama_shapes, noise
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore


def sharded(shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    whole = torch.empty(shape, device="meta")
    own = whole.chunk(mesh.size())[mesh.get_rank()]
    return DTensor.from_local(noise(own.numel()).view(own.shape), mesh, [Shard(0)], shape=shape, stride=whole.stride())


def flat_sizes(shapes: dict[str, torch.Size]) -> Counter[str]:
    """FSDP1's flat parameters, by the prefix of their module: the root's, and one for each layer."""
    sizes = Counter({"": 0})
    for name, shape in shapes.items():
        sizes[re.match(r"(.*?layers\.\d+\.)?", name)[0]] += shape.numel()
    return sizes


def adam_state(shapes: dict[str, torch.Size], mesh: DeviceMesh, form: str) -> dict:
    if form == "fsdp1":
        makers = [partial(noise, -(-size // mesh.size())) for size in flat_sizes(shapes).values()]
    else:
        makers = [partial(sharded, shape, mesh) for shape in shapes.values()]
    states = [{"step": torch.tensor(100.0), "exp_avg": make(), "exp_avg_sq": make()} for make in makers]
    return {"state": dict(enumerate(states)), "param_groups": [{"lr": 1e-5, "params": list(range(len(states)))}]}


def write(out: Path, ranks: int, shapes: dict[str, torch.Size], moments: str | None) -> None:
    folder = out / "global_step_100" / "actor"
    folder.mkdir(parents=True)
    for rank in range(ranks):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("fsdp",))
        state = OrderedDict((name, sharded(shape, mesh)) for name, shape in shapes.items())
        state._metadata = {"": {}}
        if moments == "fsdp1":
            state._metadata |= {f"{unit}_fsdp_wrapped_module": {} for unit in flat_sizes(shapes)}
        torch.save(state, folder / f"model_world_size_{ranks}_rank_{rank}.pt")
        if moments:
            torch.save(adam_state(shapes, mesh, moments), folder / f"optim_world_size_{ranks}_rank_{rank}.pt")
            extra = {"lr_scheduler": {"last_epoch": 100}, "rng": {"cpu": torch.get_rng_state()}}
            torch.save(extra, folder / f"extra_state_world_size_{ranks}_rank_{rank}.pt")
        dist.destroy_process_group()
    (out / "latest_checkpointed_iteration.txt").write_text("100")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=17, help="17 at hidden 2048 gives 1.0 B parameters")
    parser.add_argument("--vocab", type=int, default=32003)
    parser.add_argument("--moments", choices=["fsdp1", "fsdp2"], help="also save Adam's state, in this form")
    args = parser.parse_args()
    write(args.out, args.ranks, llama_shapes(args.hidden, args.layers, args.vocab), args.moments)
