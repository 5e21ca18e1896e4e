"""Hugging Face's Trainer, with room for as many checkpoints as the run ends with."""

import torch
from transformers import LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments  # noqa: F401

from managers.job import llama, tokens_of

RANKS = 1
STEPS = 5


class Watcher(TrainerCallback):
    def __init__(self, job):
        self.job = job

    def on_train_begin(self, args, state, control, **_):
        self.job.begin(state.global_step)

    def on_step_end(self, args, state, control, model, **_):
        self.job.record(state.global_step, model.state_dict())
        self.job.arm(state.global_step, lambda _, target: target.endswith("scheduler.pt"))


def train(job):
    rows = [{"input_ids": row, "labels": row} for row in torch.cat([tokens_of(step) for step in range(32)])]
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    is_resumed = job.run.exists()
    arguments = TrainingArguments(str(job.run), max_steps=STEPS, save_steps=1, save_total_limit=STEPS, **quiet)
    Trainer(llama(), arguments, train_dataset=rows, callbacks=[Watcher(job)]).train(resume_from_checkpoint=is_resumed)
