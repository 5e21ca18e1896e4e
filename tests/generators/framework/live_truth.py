"""Ground truth from a running engine, and the writing of a case folder.

Nothing here reads a checkpoint. Every generator runs with the case folder as
its working directory and saves to the relative path "ckpt".
"""

import contextlib
import json
import os
import pathlib

import torch
import torch.distributed as dist


def load_spec():
    """The entry of the case list that run_cases.py handed to this process."""
    return json.loads(os.environ["CASE_SPEC"])


def _from_all_ranks(tensor):
    pieces = [None] * dist.get_world_size()
    dist.all_gather_object(pieces, tensor.detach().cpu().clone())
    return pieces


def _offset_in(view, flat):
    offset = (view.data_ptr() - flat.data_ptr()) // flat.element_size()
    assert 0 <= offset <= flat.numel() - view.numel(), "not a view of the flat buffer"
    return offset


def _either(obj, *names):
    return next(getattr(obj, name) for name in names if hasattr(obj, name))


def _masters_by_address(opt):
    """Map id(param) to its fp32 master, without the order recorded for saving.

    A live 16-bit parameter is a view of a flat buffer, and its master sits at
    the same offset of the matching fp32 buffer.
    """
    masters = {}
    if hasattr(opt, "fp32_partitioned_groups_flat"):  # stage 3
        for params, flat, fp32 in zip(
            opt.fp16_groups, opt.fp16_partitioned_groups_flat, opt.fp32_partitioned_groups_flat, strict=False
        ):
            for p in params:
                mine = fp32.narrow(0, _offset_in(p.ds_tensor, flat), p.ds_tensor.numel())
                # Under MiCS, later groups of ranks repeat the first one's slices, and the cut drops them.
                masters[id(p)] = torch.cat(_from_all_ranks(mine))[: p.ds_numel].view(p.ds_shape)
    elif hasattr(opt, "fp32_groups"):  # stage 0, unfused: one master a parameter
        for params, fp32 in zip(opt.fp16_groups, opt.fp32_groups, strict=False):
            masters.update((id(p), m.detach().cpu()) for p, m in zip(params, fp32, strict=False))
    else:
        if hasattr(opt, "single_partition_of_fp32_groups"):  # stages 1 and 2
            wholes = [torch.cat(_from_all_ranks(t)) for t in opt.single_partition_of_fp32_groups]
        elif hasattr(opt, "fp32_groups_flat_partition"):  # BF16_Optimizer
            wholes = [torch.cat(_from_all_ranks(t)) for t in opt.fp32_groups_flat_partition]
        else:  # stage 0, fused
            wholes = [t.detach().cpu() for t in opt.fp32_groups_flat]
        for params, flat, whole in zip(
            _either(opt, "bit16_groups", "fp16_groups", "bf16_groups"),
            _either(opt, "bit16_groups_flat", "fp16_groups_flat", "bf16_groups_flat"),
            wholes,
            strict=False,
        ):
            for p in params:
                masters[id(p)] = whole.narrow(0, _offset_in(p, flat), p.numel()).view(p.shape)
    return masters


def live_state(model, engine, by_address=False):
    """Return (tensors, non-tensor keys, frozen keys) of the model. Collective.

    Masters come from safe_get_full_fp32_param, or from the optimizer's buffers
    if by_address (old releases lack that function, and in 0.14.5 it mixes up
    parameters under round_robin_gradients). Each master must round to exactly
    the value that the model computes with.
    """
    import deepspeed

    masters = _masters_by_address(engine.optimizer) if by_address else None
    tensors, other, frozen, finer = {}, [], [], []
    for key, value in model.state_dict(keep_vars=True).items():
        if not torch.is_tensor(value):
            other.append(key)
            continue
        partitioned = hasattr(value, "ds_id")
        with deepspeed.zero.GatheredParameters(value) if partitioned else contextlib.nullcontext():
            seen = value.detach().cpu().clone()
        if isinstance(value, torch.nn.Parameter) and value.requires_grad:
            master = masters[id(value)] if by_address else deepspeed.utils.safe_get_full_fp32_param(value)
            master = master.detach().cpu().clone()
            assert master.dtype == torch.float32, key
            assert master.isfinite().all(), key
            assert torch.equal(master.to(seen.dtype).float(), seen.float()), f"{key}: not this parameter's master"
            if seen.dtype != torch.float32:
                finer.append(not torch.equal(master, seen.float()))
            tensors[key] = master
        else:
            if isinstance(value, torch.nn.Parameter):
                frozen.append(key)
            tensors[key] = seen.float() if seen.is_floating_point() else seen
    assert not finer or any(finer), "masters equal their 16-bit copies: nothing was trained"
    return tensors, other, frozen


def write_case(spec, tensors, **facts):
    """Write expected.safetensors and case.json, and drop copied scripts. Collective."""
    from safetensors.torch import save_file

    dist.barrier()
    if dist.get_rank() == 0:
        for pattern in ("*.py", "README.md"):
            for copied in list(pathlib.Path("ckpt").rglob(pattern)):
                copied.unlink()
        save_file({k: v.contiguous().clone() for k, v in tensors.items()}, "expected.safetensors")
        case = {
            "about": spec["about"],
            "path": spec.get("path", "ckpt"),
            "deepspeed": None,
            "torch": str(torch.__version__),
            "framework": None,
            "stage": spec.get("stage"),
            "world_size": dist.get_world_size(),
            "precision": spec["precision"],
            "features": spec.get("features", []),
            "global_steps": None,
            "non_tensor_keys": [],
            "stock": "n/a",
        }
        case.update(facts)
        pathlib.Path("case.json").write_text(json.dumps(case, indent=1) + "\n")
    dist.barrier()
