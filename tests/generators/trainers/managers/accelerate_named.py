"""accelerate's `save_state` with automatic names, which takes every entry of its folder for a save."""

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

from managers.job import Tiny, take_step

RANKS = 1


def train(job):
    project = ProjectConfiguration(str(job.run), automatic_checkpoint_naming=True, total_limit=5, iteration=1)
    accelerator, model = Accelerator(cpu=True, project_config=project), Tiny()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    if job.run.exists():
        accelerator.load_state()
    done = int(max((state["step"] for state in optimizer.state.values()), default=0))
    for step in job.begin(done):
        take_step(model, optimizer, step)
        job.record(step, accelerator.unwrap_model(model).state_dict())
        job.arm(step, lambda _, target: "random_states" in target)
        project.iteration = step
        accelerator.save_state()
