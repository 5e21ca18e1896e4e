"""lightning-* cases: Lightning's DeepSpeedStrategy, which needs a GPU. Started by run_cases.py.

Each rank is a one-device "node", so that several ranks can share one GPU over gloo.
"""

import argparse
import dataclasses
import importlib
import os
import pathlib
import pickle

import old_release_shims
import torch
from live_truth import live_state, load_spec, write_case
from tiny_net import TinyNet, parameter_groups
from torch import nn

SPEC = load_spec()
if SPEC.get("cpu_stand_in"):
    old_release_shims.cpu_stands_in_for_cuda()
deepspeed = old_release_shims.start_deepspeed()
pl = importlib.import_module(SPEC.get("package", "lightning.pytorch"))
environments = importlib.import_module(f"{pl.__name__}.plugins.environments")


@dataclasses.dataclass
class DataSettings:
    """A class of the training script's own, which no reader of the checkpoint can import."""

    folder: pathlib.PurePosixPath
    length: int


class Calibrator(nn.Module):
    """Has extra state: a dict, or that dict pickled into an integer tensor of bytes."""

    def __init__(self, dtype):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(3) + 0.5)
        self.dtype_name, self.seen = dtype, 0

    def forward(self, loss):
        self.seen += 1
        return loss * self.gain.float().pow(2).mean()

    def get_extra_state(self):
        state = {"seen": self.seen, "labels": ["cat", "dog"], "threshold": 0.25}
        if self.dtype_name is None:
            return state
        return torch.tensor(list(pickle.dumps(state, protocol=4)), dtype=getattr(torch, self.dtype_name))

    def set_extra_state(self, state):
        self.seen = (pickle.loads(bytes(state.tolist())) if torch.is_tensor(state) else state)["seen"]


class Task(pl.LightningModule):
    def __init__(self, lr, sizes, options, data):
        super().__init__()
        self.save_hyperparameters()
        if not SPEC.get("configure_model"):
            self.build()

    def build(self):
        # "attribute" may be "module": a key of the user's own that looks like a wrapper's prefix.
        setattr(self, SPEC.get("attribute", "model"), TinyNet(**self.hparams.sizes))
        self.calibrators = nn.ModuleList(Calibrator(dtype) for dtype in SPEC.get("extra_state", []))

    if SPEC.get("configure_model"):

        def configure_model(self):
            if not hasattr(self, "calibrators"):
                self.build()

    def on_train_start(self):
        for buffer in self.buffers():  # zero.Init leaves some of them on the CPU
            buffer.data = buffer.data.to(self.device)

    def training_step(self, batch, index):
        loss = getattr(self, SPEC.get("attribute", "model"))(batch)
        for calibrator in self.calibrators:
            loss = calibrator(loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(parameter_groups(self, SPEC.get("groups", 1)), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


class TakeTruth(pl.Callback):
    def on_train_end(self, trainer, task):
        engine = trainer.strategy.model
        tensors, other, frozen = live_state(task, engine, by_address=old_release_shims.release() < (0, 17))
        facts = {}
        if SPEC.get("strategy", {}).get("exclude_frozen_parameters"):
            facts["not_saved_keys"] = frozen
            tensors = {k: v for k, v in tensors.items() if k not in frozen}
        write_case(
            SPEC,
            tensors,
            deepspeed=deepspeed.__version__,
            global_steps=engine.global_steps,
            framework=f"{pl.__name__.split('.')[0]} {pl.__version__}",
            non_tensor_keys=other,
            **facts,
        )


def allow_cpu():
    """Lift DeepSpeedStrategy's checks that its device is a GPU."""
    strategies = pl.strategies.deepspeed
    strategies.CUDAAccelerator = strategies.GPUAccelerator = pl.accelerators.CPUAccelerator
    strategies._validate_device_index_selection = lambda devices: None
    strategies.DeepSpeedStrategy.root_device = torch.device("cpu", 0)


def main():
    if SPEC["device"] == "cpu":
        allow_cpu()
    world_size = SPEC["world_size"]
    os.environ.update(NODE_RANK=os.environ["RANK"], LOCAL_RANK="0")
    torch.manual_seed(SPEC["seed"])
    data = pathlib.PurePosixPath("data/train")
    if "unimportable-class" in SPEC["features"]:
        data = DataSettings(data, 7)
    task = Task(1e-2, SPEC.get("model", {}), argparse.Namespace(name="tiny", warmup=0), data)
    strategy = pl.strategies.DeepSpeedStrategy(
        stage=SPEC["stage"],
        process_group_backend="gloo",
        initial_scale_power=8,
        overlap_comm=False,
        allgather_bucket_size=5000,
        reduce_bucket_size=5000,
        logging_batch_size_per_gpu=2,
        cluster_environment=environments.LightningEnvironment(),
        **SPEC.get("strategy", {}),
    )
    saver = pl.callbacks.ModelCheckpoint(**SPEC.get("saver", {}))
    saver.dirpath = "ckpt"  # the constructor would make it absolute, and it is saved in the checkpoint
    trainer = pl.Trainer(
        accelerator=SPEC["device"].replace("cuda", "gpu"),
        devices=1,
        num_nodes=world_size,
        strategy=strategy,
        max_epochs=1,
        precision=SPEC["trainer_precision"],
        callbacks=[saver, TakeTruth()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = torch.randint(SPEC.get("model", {}).get("vocab", 29), (6 * world_size, 7))
    trainer.fit(task, torch.utils.data.DataLoader(rows, batch_size=2))


if __name__ == "__main__":
    main()
