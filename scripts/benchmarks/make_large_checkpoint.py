"""Write a large Llama-shaped ZeRO checkpoint for timing, without training anything.

The files follow DeepSpeed's layout closely enough that its own zero_to_fp32.py
converts them. Use them for speed and memory only: correctness is judged on
tests/corpus, which real DeepSpeed wrote. Needs torch.
"""

import argparse
import json
import math
import shutil
from collections import OrderedDict
from pathlib import Path

import torch


def llama_shapes(hidden: int, layers: int, vocab: int) -> dict[str, torch.Size]:
    mlp = hidden * 11 // 4
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (vocab, hidden)}
    for layer in range(layers):
        prefix = f"model.layers.{layer}."
        for name in "qkvo":
            shapes[f"{prefix}self_attn.{name}_proj.weight"] = (hidden, hidden)
        shapes[f"{prefix}mlp.gate_proj.weight"] = (mlp, hidden)
        shapes[f"{prefix}mlp.up_proj.weight"] = (mlp, hidden)
        shapes[f"{prefix}mlp.down_proj.weight"] = (hidden, mlp)
        shapes[f"{prefix}input_layernorm.weight"] = (hidden,)
        shapes[f"{prefix}post_attention_layernorm.weight"] = (hidden,)
    shapes["model.norm.weight"] = (hidden,)
    shapes["lm_head.weight"] = (vocab, hidden)
    return OrderedDict((name, torch.Size(shape)) for name, shape in shapes.items())


HEAD = 64


def with_experts(shapes: dict[str, torch.Size], hidden: int, experts: int) -> dict[str, torch.Size]:
    """As transformers 5 holds Qwen3-MoE in memory."""
    fused = {
        "mlp.gate_proj.weight": ("mlp.gate.weight", (experts, hidden)),
        "mlp.up_proj.weight": ("mlp.experts.gate_up_proj", (experts, 2 * (hidden // 4), hidden)),
        "mlp.down_proj.weight": ("mlp.experts.down_proj", (experts, hidden, hidden // 4)),
    }
    result = OrderedDict()
    for name, shape in shapes.items():
        ending = name[name.rfind("mlp.") :]
        new, size = fused.get(ending, (ending, shape))
        result[name.removesuffix(ending) + new] = torch.Size(size)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            result[name.replace("_proj", "_norm")] = torch.Size([HEAD])
    return result


def noise(count: int) -> torch.Tensor:
    """Cheap filler whose period is a prime, so a misplaced piece still shows."""
    block = torch.randn(min(count, 1_000_003)) * 0.02
    return block.repeat(math.ceil(count / len(block)))[:count].clone()


def write(out: Path, stage: int, ranks: int, shapes: dict[str, torch.Size], moments: bool, step: int) -> None:
    folder = out / f"global_step{step}"
    folder.mkdir(parents=True)
    total = sum(shape.numel() for shape in shapes.values())
    if stage == 3:
        share = sum(math.ceil(shape.numel() / ranks) for shape in shapes.values())
    else:
        share = 2 * math.ceil(total / (2 * ranks))

    for rank in range(ranks):
        padding = max(0, (rank + 1) * share - total) if stage < 3 else 0
        adam = {"step": torch.tensor(float(step))}
        if moments:
            adam |= {"exp_avg": noise(share), "exp_avg_sq": noise(share).square()}
        inner = {"state": {0: adam}, "param_groups": [{"lr": 1e-4, "params": [0]}]}
        state = {"zero_stage": stage, "partition_count": ranks if stage == 3 else [ranks]}
        if stage == 3:
            state |= {"fp32_flat_groups": [noise(share)], "optimizer_state_dict": inner}
        else:
            state |= {
                "single_partition_of_fp32_groups": [noise(share - padding)],
                "base_optimizer_state": inner,
                "group_paddings": [padding],
            }
        torch.save(
            {"optimizer_state_dict": state, "ds_config": {}, "ds_version": "0.16.9"},
            folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt",
        )

    module = OrderedDict(
        (name, torch.zeros(0 if stage == 3 else shape, dtype=torch.bfloat16)) for name, shape in shapes.items()
    )
    model_state = {
        "module": module,
        "buffer_names": [],
        "optimizer": None,
        "param_shapes": [shapes],
        "frozen_param_shapes": {},
        "frozen_param_fragments": {},
        "shared_params": {},
        "lr_scheduler": None,
        "skipped_steps": 0,
        "global_steps": step,
        "global_samples": step * ranks,
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "ds_config": {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}},
        "ds_version": "0.16.9",
    }
    prefixes = [f"zero_pp_rank_{rank}_" for rank in range(ranks)] if stage == 3 else [""]
    first, *others = (folder / f"{prefix}mp_rank_00_model_states.pt" for prefix in prefixes)
    torch.save(model_state, first)
    for path in others:
        shutil.copyfile(first, path)
    (out / "latest").write_text(folder.name)
    print(f"{out}: stage {stage}, {ranks} ranks, {len(shapes)} tensors, {total / 1e6:.0f} M parameters")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--stage", type=int, default=3, choices=(1, 2, 3))
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=17, help="17 at hidden 2048 gives 1.0 B parameters")
    parser.add_argument("--vocab", type=int, default=32003)
    parser.add_argument("--experts", type=int, default=0, help="makes it a Qwen3-MoE, with a config")
    parser.add_argument("--no-moments", action="store_true", help="leave out Adam's state: a third of the disk")
    parser.add_argument("--step", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    shapes = llama_shapes(args.hidden, args.layers, args.vocab)
    shapes = with_experts(shapes, args.hidden, args.experts) if args.experts else shapes
    write(args.out, args.stage, args.ranks, shapes, not args.no_moments, args.step)
    if args.experts:
        sizes = {"num_hidden_layers": args.layers, "num_experts": args.experts, "vocab_size": args.vocab}
        sizes |= {"hidden_size": args.hidden, "moe_intermediate_size": args.hidden // 4, "head_dim": HEAD}
        sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), args.hidden // HEAD)
        config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], **sizes}
        (args.out / "config.json").write_text(json.dumps(config))
