"""Loading into models whose parameters are spread over ranks. Each function runs on every rank of `run_ranks`."""

import torch
from torch import nn

import ckpt_cli


def tied_model():
    """No size divides by two, so the last rank's shards are short."""
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3))
    model[1].weight = model[0].weight
    return model


def trained_once(model):
    """The outputs before and after a step, which show that gradients reach the loaded parameters."""
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        output = model(torch.ones(2, 5))
        output.sum().backward()
        optimizer.step()
        outputs.append(output.tolist())
    return outputs


def load_into_dtensors(path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh, found = init_device_mesh("cpu", (2,)), {}

    def columns(model):
        plan = {"2": ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())}
        return parallelize_module(model, mesh, plan)

    def layout(model):
        return [(str(getattr(each, "placements", None)), each.shape) for each in model.parameters()]

    for name, shard in {"fsdp": lambda model: fully_shard(model, mesh=mesh), "columns": columns}.items():
        for device in ("meta", "cpu"):
            with torch.device(device):
                model = shard(tied_model())
            before = layout(model)
            ckpt_cli.load_into(model, path, strict=True)
            whole = tied_model()
            ckpt_cli.load_into(whole, model.state_dict(), strict=True)
            is_kept = layout(model) == before and model[0].weight is model[1].weight
            rows = len(model[2].weight.to_local())
            found[name, device] = is_kept, rows, trained_once(model), trained_once(whole)
    return found


def load_while_gathered(path):
    """For each way to gather: the weights inside the block, after it, and after a step that cannot move them."""
    import deepspeed

    from ckpt_cli.zero_to_fp32 import load_state_dict_from_zero_checkpoint

    def start():
        model = tied_model()
        zero = {"stage": 3, "reduce_bucket_size": 500, "stage3_param_persistence_threshold": 0}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        optimizer = torch.optim.Adam(model.parameters(), 0.0)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], model

    def weights(model, enabled=True):
        with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=enabled):
            return {name: each.tolist() for name, each in model.state_dict().items()}

    found = {}
    for modifier_rank, count in ((0, None), (None, None), (None, 1)):
        engine, model = start()
        with deepspeed.zero.GatheredParameters(list(model.parameters())[:count], modifier_rank=modifier_rank):
            ckpt_cli.load_into(model, path, strict=True)
            seen = [] if count else [weights(model, enabled=False)]
        seen.append(weights(model))
        engine.backward(engine(torch.ones(1, 5)).sum())
        engine.step()
        found[modifier_rank, count] = [*seen, weights(model)]
    engine.save_checkpoint("run")
    _, model = start()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        assert load_state_dict_from_zero_checkpoint(model, "run") is model
    return {**found, "drop-in": [weights(model)]}


def load_into_experts():
    import deepspeed

    whole, split = (deepspeed.moe.layer.MoE(4, nn.Linear(4, 4), 2, ep_size) for ep_size in (1, 2))
    ckpt_cli.load_into(split, split.state_dict(), strict=True)
    ckpt_cli.load_into(split, whole.state_dict(), exclude="*deepspeed_experts*")
    try:
        ckpt_cli.load_into(split, whole.state_dict())
    except ckpt_cli.CkptError as error:
        return error.kind, torch.equal(*(each.deepspeed_moe.gate.wg.weight for each in (whole, split)))
