"""torchtitan 0.4's CheckpointManager, which cleans its folder before each save."""

from unittest.mock import MagicMock

import forked
import torch._inductor.lowering  # noqa: F401  before triton has a stand-in
from torch.distributed import pipelining

from managers.job import Tiny, sharded, take_step

forked.stand_in_for("triton", "datasets", "wandb", "grain", "renderers", "torch.utils.tensorboard")
for newer in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(newer, MagicMock())
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

RANKS = 2


class Counters(dict):
    """Stands for the trainer and for its data loader, which save a few numbers each."""

    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)


def train(job):
    model, progress = sharded(Tiny()), Counters(step=0, ntokens_seen=0)
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=0.01)]).build(model_parts=[model])
    schedules = LRSchedulersContainer(optimizers, lambda step: 1 / (1 + step))
    manager = CheckpointManager(
        CheckpointManager.Config(folder=str(job.run), interval=1),
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedules,
        ema=None,
        extra_states={"train_state": progress, "dataloader": Counters(version=1, dp_world_size=RANKS)},
        sd_adapter=None,
    )
    manager.load()
    for step in job.begin(progress["step"]):
        take_step(model, optimizers, step)
        schedules.step()
        progress["step"] = step
        job.record(step, model.state_dict())
        job.arm(step, lambda number, _: number == 3)
        manager.save(step)
    manager.close()  # which waits for its deletions
