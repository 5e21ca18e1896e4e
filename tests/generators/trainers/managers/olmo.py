"""OLMo-core's Checkpointer."""

import forked
import torch
import torch._inductor.lowering

from managers.job import Tiny, sharded, take_step

forked.stand_in_for("triton", "google", "pandas")
from olmo_core.train.checkpoint import Checkpointer
from olmo_core.train.train_module import BasicTrainModule

RANKS = 2


def train(job):
    model = sharded(Tiny())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    module, checkpointer = BasicTrainModule(model, optimizer, 8), Checkpointer(work_dir=job.run.parent / "work")
    state = {"global_step": 0, "epoch": 1, "world_size": RANKS}
    if job.run.exists() and checkpointer.contains_checkpoint(job.run):
        state = checkpointer.load(checkpointer.latest_checkpoint(job.run), module)
    for step in job.begin(state["global_step"]):
        take_step(model, optimizer, step)
        job.record(step, model.state_dict())
        job.arm(step, lambda number, _: number == 3)
        checkpointer.save(job.run / checkpointer.checkpoint_dirname(step), module, state | {"global_step": step})
