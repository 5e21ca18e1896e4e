"""Write a Llama-shaped verl step of FSDP2 rank files for timing, without training anything.

The files hold torch's own DTensors. One process plays each rank in turn. Needs torch.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from make_large_checkpoint import llama_shapes, noise
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore


def write(out: Path, ranks: int, shapes: dict[str, torch.Size]) -> None:
    folder = out / "global_step_100" / "actor"
    folder.mkdir(parents=True)
    for rank in range(ranks):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        mesh, state = init_device_mesh("cpu", (ranks,), mesh_dim_names=("fsdp",)), {}
        for name, shape in shapes.items():
            whole = torch.empty(shape, device="meta")
            own = whole.chunk(ranks)[rank]
            local = noise(own.numel()).view(own.shape)
            state[name] = DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=whole.stride())
        torch.save(state, folder / f"model_world_size_{ranks}_rank_{rank}.pt")
        dist.destroy_process_group()
    (out / "latest_checkpointed_iteration.txt").write_text("100")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=17, help="17 at hidden 2048 gives 1.0 B parameters")
    parser.add_argument("--vocab", type=int, default=32003)
    args = parser.parse_args()
    write(args.out, args.ranks, llama_shapes(args.hidden, args.layers, args.vocab))
