"""dcp-* cases: torch.distributed.checkpoint folders from FSDP2 or tensor parallelism. Started by run_cases.py."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from live_truth import load_spec, write_case
from tiny_net import TinyNet, parameter_groups
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def shard(model, spec):
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    if spec["parallel"] == "tensor":
        for block in model.blocks:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return
    options = {"mesh": mesh}
    if spec["precision"] == "bf16-mixed":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    if spec.get("dim1"):  # FSDP2 shards other dimensions than 0 only where they divide evenly
        options["shard_placement_fn"] = lambda p: Shard(1) if p.ndim == 2 and p.shape[1] % ranks == 0 else None
    for block in model.blocks:
        fully_shard(block, **options)
    fully_shard(model, **options)


def main():
    spec = load_spec()
    dist.init_process_group("gloo")
    torch.manual_seed(spec["seed"])
    model = TinyNet(**spec.get("model", {}))
    if spec["precision"] == "bf16":
        model.bfloat16()
    shard(model, spec)
    optimizer = torch.optim.AdamW(parameter_groups(model, spec.get("groups", 1)), lr=1e-2, foreach=False)
    torch.manual_seed(spec["seed"] + 1 + (0 if spec["parallel"] == "tensor" else dist.get_rank()))
    for _ in range(3):
        model(torch.randint(model.vocab, (2, 7))).backward()
        optimizer.step()
        optimizer.zero_grad()

    model_state, optimizer_state = get_state_dict(model, optimizer)
    state = {"model": model_state, "optimizer": optimizer_state, "step": 3}
    prefix = "model."
    if "nest_under" in spec:
        state, prefix = {spec["nest_under"]: state}, f"{spec['nest_under']}.model."
    dcp.save(state, storage_writer=dcp.FileSystemWriter("ckpt", **spec.get("writer", {})))

    tensors = {}
    for key, value in model.state_dict().items():
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        tensors[key] = whole.float() if whole.is_floating_point() else whole
    write_case(spec, tensors, framework="torch.distributed.checkpoint", global_steps=3, saved_key_prefix=prefix)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
