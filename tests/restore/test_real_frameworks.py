"""Real Lightning and Trainer runs, resumed by their own code."""

import os

import pytest
import torch

from ckpt_cli import open_checkpoint
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.stream.write_local import write_files
from ckpt_cli.core.trainers.registry import progress_warnings
from support.cli import ckpt
from support.corpus import copy_of, edit, snapshot
from support.crashed_runs import cut
from support.hints import AWKWARD, follows, pasted
from support.training_runs import Net, batch

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = "epoch_loop.batch_progress"


def fit(folder, accumulation, resume_from=None):
    """Two epochs of 7 batches. Gives the epoch, batch and logger's step of each batch trained on, and the weights."""
    import lightning.pytorch as pl

    seen = []

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, _, index):
            seen.append((self.current_epoch, index, self.trainer.fit_loop.epoch_loop._batches_that_stepped))
            return self.net(batch(index))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    torch.manual_seed(0)
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, save_last=True)
    task, quiet = Task(), {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=accumulation, callbacks=saver, **quiet
    )
    trainer.fit(task, torch.utils.data.DataLoader(range(7)), ckpt_path=resume_from)
    return seen, task.net.head.weight.tolist()


def progress_in(path):
    return torch.load(path, weights_only=False)["loops"]["fit_loop"][BATCHES]


# With 3 batches a step, each epoch ends on a short step, so that steps times 3 would be too many.
@pytest.mark.parametrize(
    ("accumulation", "step", "total", "current"),
    [(1, 9, 9, 2), (3, 2, 6, 6), (3, 3, 7, 7), (3, 4, 10, 3)],
)
def test_fixed_progress_resumes_at_the_next_batch(tmp_path, accumulation, step, total, current):
    whole, weights = fit(tmp_path / "run", accumulation)
    lagging = tmp_path / "run" / f"step={step}.ckpt"
    assert progress_in(lagging)["total"]["completed"] == total - 1
    is_exact = fit(tmp_path / "unfixed", accumulation, lagging) == (whole[total:], weights)
    assert ckpt("inspect", lagging, "--json").expect(0).kinds("warnings") == ([] if is_exact else ["progress-lag"])
    before = snapshot(tmp_path / "run")
    found = ckpt("restore", lagging, "--to", tmp_path / "out", "--fix-progress", "--json").expect(0).json
    assert (found["warnings"], snapshot(tmp_path / "run")) == ([], before)
    fixed = progress_in(found["path"])
    assert (set(fixed["total"].values()), set(fixed["current"].values())) == ({total}, {current})
    assert progress_warnings(open_checkpoint(found["path"])) == []
    assert fit(tmp_path / "resumed", accumulation, found["path"]) == (whole[total:], weights)


def test_counters_that_all_lag_are_worked_out_from_the_accumulation(tmp_path):
    fit(tmp_path / "run", 3)
    path = tmp_path / "run" / "step=2.ckpt"
    lagging = dict.fromkeys(("ready", "started", "processed", "completed"), 4)
    edit(path, lambda saved: saved["loops"]["fit_loop"][BATCHES].update(total=dict(lagging), current=dict(lagging)))
    ckpt("restore", path, "--to", tmp_path / "out", "--fix-progress", "--accumulate-grad-batches", 3).expect(0)
    fixed = progress_in(tmp_path / "out" / path.name)
    assert {*fixed["total"].values(), *fixed["current"].values()} == {6}


@follows
@pytest.mark.parametrize("case", ["lightning-1.6-z2", "lightning-1.9-z2", "lightning-z3"])
def test_progress_is_fixed_in_every_model_file_of_a_deepspeed_folder(tmp_path, case):
    run, out = copy_of(case, tmp_path / AWKWARD), tmp_path / "out.ckpt"
    assert progress_warnings(open_checkpoint(run)) == []
    for path in run.rglob("*model_states.pt"):
        saved = read_torch(Location(str(path)).open())
        for scope in ("total", "current"):
            saved["loops"]["fit_loop"][BATCHES][scope]["completed"] -= 2  # a recent release makes up for one
        rewrite(saved, path)
    (warning,) = ckpt("restore", run, "--json").expect(0).json["warnings"]
    pasted(warning["hint"], DIR=out).expect(0)
    counts = [read_torch(Location(str(path)).open())["loops"]["fit_loop"][BATCHES] for path in out.rglob("*model_*")]
    assert [(each["total"]["completed"], each["current"]["completed"]) for each in counts] == [(3, 3)] * len(counts)
    assert len(counts) == len(list(run.rglob("*model_states.pt")))
    ckpt("diff-state", run, out, "--optimizer").expect(0)


def rewrite(nodes, path):
    """Through our own writer, since these files name classes that cannot be imported."""
    with Stream() as stream:
        write_files(stream, [torch_file("edited", nodes)], path.parent, fsync=False)
    os.replace(path.with_name("edited"), path)


def test_lightning_resumes_from_last_after_apply(tmp_path):
    run = tmp_path / "run"
    whole, weights = fit(run, 1)
    for step in range(11, 15):
        (run / f"step={step}.ckpt").unlink()
    cut(run / "last.ckpt")
    cut(run / "step=10.ckpt")
    ckpt("restore", run, "--apply").expect(0)
    assert sorted(os.listdir(run / ".ckpt-set-aside")) == ["last.ckpt", "step=10.ckpt"]
    assert fit(run, 1, "last") == (whole[9:], weights)


def train_with_trainer(folder, resume=None, seed=0):
    import transformers

    class Model(Net):
        def forward(self, ids):
            return {"loss": super().forward(ids.flatten())}

    torch.manual_seed(seed)
    arguments = transformers.TrainingArguments(
        folder, max_steps=6, save_steps=2, logging_steps=1, learning_rate=0.05, use_cpu=True, report_to="none"
    )
    trainer = transformers.Trainer(Model(dropout=0.3), arguments, train_dataset=[{"ids": batch(i)} for i in range(64)])
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model.head.weight.tolist()


def test_trainer_resumes_by_itself_after_apply(tmp_path):
    weights = train_with_trainer(tmp_path)
    cut(tmp_path / "checkpoint-6" / "optimizer.pt")
    (tmp_path / "checkpoint-4" / "scheduler.pt").unlink()
    assert ckpt("restore", tmp_path, "--print-path").expect(0).out == f"{tmp_path}/checkpoint-2\n"
    found = ckpt("restore", tmp_path, "--apply", "--json").expect(0).json
    assert [each["level"] for each in found["skipped"]] == ["no-optimizer", "no-scheduler"]
    assert train_with_trainer(tmp_path, resume=True, seed=1) == weights
    assert sorted(os.listdir(tmp_path / ".ckpt-set-aside")) == ["checkpoint-4", "checkpoint-6"]
