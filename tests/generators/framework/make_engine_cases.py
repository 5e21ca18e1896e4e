"""old-* and cuda-* cases: a plain DeepSpeed training loop, on any release. Started by run_cases.py."""

import old_release_shims
import torch
import torch.distributed as dist
from live_truth import live_state, load_spec, write_case
from tiny_net import TinyNet, parameter_groups


def engine_config(spec):
    zero = {"stage": spec["stage"]}
    if spec["stage"]:
        zero.update(reduce_bucket_size=5000, allgather_bucket_size=5000, overlap_comm=False)
    if spec["stage"] == 3:
        zero.update(stage3_param_persistence_threshold=12, stage3_prefetch_bucket_size=500)
    zero.update(spec.get("zero", {}))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "steps_per_print": 1000,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }
    if spec["precision"] == "fp16":
        config["fp16"] = {
            "enabled": True,
            "loss_scale": 0,
            "hysteresis": 1,
            "initial_scale_power": spec.get("initial_scale_power", 8),
        }
    elif spec["precision"] == "bf16":
        config["bf16"] = {"enabled": True}
    config.update(spec.get("config", {}))
    return config


def main():
    spec = load_spec()
    if spec.get("cpu_stand_in"):
        old_release_shims.cpu_stands_in_for_cuda()
    deepspeed = old_release_shims.start_deepspeed()

    torch.manual_seed(spec["seed"])
    model = TinyNet(**spec.get("model", {}))
    groups = parameter_groups(model, spec.get("groups", 1))
    config = engine_config(spec)
    how = {"model_parameters": groups} if "optimizer" in config else {"optimizer": torch.optim.AdamW(groups, lr=0.01)}
    engine = deepspeed.initialize(model=model, config_params=config, **how)[0]

    torch.manual_seed(spec["seed"] + 1 + dist.get_rank())
    while engine.global_steps - engine.skipped_steps < 3:
        assert engine.global_steps < 40, "the loss scale never settled"
        engine.backward(engine(torch.randint(model.vocab, (2, 7)).to(engine.device)))
        engine.step()
    if old_release_shims.release() < (0, 6):  # Adam's step was an int in the torch of their time
        for state in engine.optimizer.optimizer.state.values():
            state["step"] = int(state["step"])
    engine.save_checkpoint("ckpt")

    by_address = spec["stage"] == 0 or old_release_shims.release() < (0, 17)
    tensors, other, frozen = live_state(model, engine, by_address)
    facts = {"skipped_steps": engine.skipped_steps} if engine.skipped_steps else {}
    if spec.get("frozen_not_saved"):
        facts["not_saved_keys"] = frozen
        tensors = {k: v for k, v in tensors.items() if k not in frozen}
    write_case(
        spec,
        tensors,
        deepspeed=deepspeed.__version__,
        framework="deepspeed",
        global_steps=engine.global_steps,
        non_tensor_keys=other,
        **facts,
    )


if __name__ == "__main__":
    main()
