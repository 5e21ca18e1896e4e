"""verl's MegatronCheckpointManager, with Megatron's own weights and named masters in the optimizer's folder."""

from dataclasses import replace
from types import SimpleNamespace

import make_megatron_cases as megatron
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, get_megatron_optimizer
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig

from managers.verl_loop import handler_of

# isort: split
from verl.trainer.config import CheckpointConfig
from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager

RANKS = 2
CASE = megatron.Case("torch_dist", dp=RANKS, layers=1, optimizer="fully_reshardable")


class Bridge:
    """mbridge needs a GPU. This writes the same file, and leaves the weights under Megatron's names."""

    def save_weights(self, models, weights_path):
        if torch.distributed.get_rank() == 0:
            save_file(self.weights_of(models), f"{weights_path}/model.safetensors", {"format": "pt"})

    def load_weights(self, models, weights_path):
        saved = load_file(f"{weights_path}/model.safetensors")
        for name, value in self.weights_of(models).items():
            value.copy_(saved[name])

    def weights_of(self, models):
        return {name: value.data for name, value in megatron.named_parameters([each.module for each in models], CASE)}


def without_transformer_engine():
    """Megatron then loads one tensor as the count of all parameters, which torch's Adam would add to for each."""
    set_states = DistributedOptimizer._set_main_param_and_optimizer_states

    def with_own_count(self, parameter, tensors):
        group, at = self.model_param_group_index_map[parameter]
        state = self.optimizer.state[self.optimizer.param_groups[group]["params"][at]]
        state["step"] = state["step"].clone()
        set_states(self, parameter, {**tensors, "step": state["step"]})

    DistributedOptimizer._set_main_param_and_optimizer_states = with_own_count


def train(job, bridge=None):
    """With a `bridge`, all else is at verl's defaults too."""
    case = replace(CASE, optimizer="dp_reshardable") if bridge else CASE
    megatron.without_cuda()
    parallel_state.initialize_model_parallel()
    tensor_parallel.get_cuda_rng_tracker().set_states({"model-parallel-rng": torch.get_rng_state()})
    config, chunks = megatron.built(case)
    buckets = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    models = [DistributedDataParallel(config, buckets, each) for each in chunks]
    settings = {"lr": 0.01, "bf16": True, "params_dtype": torch.bfloat16, "clip_grad": 0.0}
    optimizer = get_megatron_optimizer(OptimizerConfig(**settings, use_distributed_optimizer=True), models)
    saving = SimpleNamespace(
        dist_ckpt_optim_fully_reshardable=not bridge, distrib_optim_fully_reshardable_mem_efficient=False
    )
    manager = MegatronCheckpointManager(
        config=SimpleNamespace(model=SimpleNamespace(path=""), megatron=saving),
        checkpoint_config=CheckpointConfig(),
        model_config=None,
        transformer_config=config,
        role="actor",
        model=models,
        arch="LlamaForCausalLM",
        hf_config=LlamaConfig(),
        param_dtype=torch.bfloat16,
        share_embeddings_and_output_weights=False,
        processing_class=None,
        optimizer=optimizer,
        optimizer_scheduler=None,
        use_distributed_optimizer=True,
        use_dist_checkpointing=not bridge,
        bridge=bridge,
    )
    handler = handler_of(job, manager, "actor" if bridge else "")
    if job.run.exists():
        without_transformer_engine()
        optimizer.step()  # torch's Adam has no state to load into before that
        # Under this megatron-core, loading the weights spoils the description from which the optimizer's is made.
        manager.checkpoint_load_contents = ["model"]
        handler.load_checkpoint()
        manager.checkpoint_load_contents = ["optimizer", "extra"]
    for step in job.begin(handler.load_checkpoint()):
        for name, value in megatron.named_parameters(chunks, case):
            value.main_grad.copy_(megatron.noise(name, value, step))
        optimizer.step()
        job.record(step, megatron.gathered(chunks, optimizer, case))
        job.arm(step, lambda _, target: "/extra/" in target or "data_" in target)
        handler.save_checkpoint(step)
