"""verl's FSDPCheckpointManager, under FSDP2."""

import torch

from managers.job import llama, sharded, take_step
from managers.verl_loop import handler_of

# isort: split
from transformers import LlamaForCausalLM  # noqa: F401  once, and not on each rank
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

RANKS = 2


def train(job):
    model = sharded(llama())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    handler = handler_of(job, FSDPCheckpointManager(model, optimizer, scheduler))
    for step in job.begin(handler.load_checkpoint()):
        take_step(model, optimizer, step)
        scheduler.step()
        job.record(step, model.state_dict())
        job.arm(step, lambda _, target: "optim_" in target)
        handler.save_checkpoint(step)
