"""Lightning's ModelCheckpoint under ModelParallelStrategy. `restore` names the save to resume from."""

import subprocess

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

from managers.job import Tiny, loss_of, sharded

RANKS = 1


class Module(lightning.LightningModule):
    def __init__(self, job, rate=1.0):
        super().__init__()
        self.save_hyperparameters(ignore="job")
        self.job, self.net = job, Tiny()

    def configure_model(self):
        sharded(self.net)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.rate)

    def on_train_start(self):
        self.job.begin(self.global_step)

    def training_step(self, *_):
        return loss_of(self.net, self.global_step + 1)

    def on_train_batch_end(self, *_):
        self.job.record(self.global_step, self.state_dict())
        self.job.arm(self.global_step, lambda _, target: target.endswith("meta.pt"))


def train(job):
    path = None
    if job.run.exists():
        path = subprocess.check_output(["ckpt", "restore", job.run, "--print-path"], text=True).strip()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saver, strategy = ModelCheckpoint(job.run, save_top_k=-1), ModelParallelStrategy(1, 1)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=1, strategy=strategy, max_epochs=job.last_step, callbacks=[saver], **quiet
    )
    trainer.fit(Module(job, rate=0.01), torch.utils.data.DataLoader([0]), ckpt_path=path)
