"""Stage 3 checkpoints of any width and size, laid out as DeepSpeed does, with known weights."""

from collections import OrderedDict

import torch


def stage_3(run, ranks, numels, frozen=(), moments=True):
    """Writes `run`, and returns its weights."""
    generator = torch.Generator().manual_seed(ranks)
    weights = {f"layers.{index}.weight": torch.randn(numel, generator=generator) for index, numel in enumerate(numels)}
    frozen = [name for index, name in enumerate(weights) if index in frozen]
    weights |= {name: weights[name].bfloat16().float() for name in frozen}
    slices = {
        name: torch.nn.functional.pad(each, (0, -len(each) % ranks)).view(ranks, -1) for name, each in weights.items()
    }
    flats = torch.cat([each for name, each in slices.items() if name not in frozen], dim=1)
    (run / "tag").mkdir(parents=True)
    (run / "latest").write_text("tag")
    model = {
        "module": OrderedDict((name, torch.empty(0, dtype=torch.bfloat16)) for name in weights),
        "param_shapes": [{name: each.shape for name, each in weights.items() if name not in frozen}],
        "frozen_param_shapes": {name: weights[name].shape for name in frozen},
        "dp_world_size": ranks,
        "global_steps": 5,
        "ds_version": "0.16.9",
    }
    for rank in range(ranks):
        flat, path = flats[rank].clone(), run / "tag" / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
        state = {"step": torch.tensor(5.0)} | ({"exp_avg": flat * 2, "exp_avg_sq": flat * 3} if moments else {})
        inner = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        inner["optimizer_state_dict"] = {"state": {0: state}, "param_groups": [{"lr": 0.1, "params": [0]}]}
        torch.save({"optimizer_state_dict": inner}, run / "tag" / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        if frozen or not rank:
            torch.save(
                model | {"frozen_param_fragments": {name: slices[name][rank].bfloat16() for name in frozen}}, path
            )
        else:
            path.hardlink_to(run / "tag" / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    return weights


def peak_memory_prelude(path):
    """For `ckpt_process`: leaves the process's peak resident memory, in MiB, in `path`."""
    return f"""
import atexit, re
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
atexit.register(lambda: open({str(path)!r}, "w").write(str(peak())))
"""
