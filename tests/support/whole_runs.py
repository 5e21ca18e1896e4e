"""Runs of several checkpoints, as their trainers leave them."""

import json
import os
import shutil
import time
import warnings

import torch

from support import corpus
from support.crashed_runs import trainer_checkpoint
from support.small_models import Net


def aged(run, hours=2):
    """As if nothing had been written for a while, so that no command waits to see whether it still grows."""
    for path in (run, *run.rglob("*")):
        os.utime(path, (time.time() - 3600 * hours,) * 2, follow_symlinks=False)
    return run


def count_to(step, shard):
    """Makes a ZeRO shard's optimizer one of this step."""
    saved = shard["optimizer_state_dict"]
    for state in (saved.get("base_optimizer_state") or saved["optimizer_state_dict"])["state"].values():
        state["step"] = torch.tensor(float(step))


def tags(folder, steps=(1, 2, 3, 4)):
    """Stage 3 tags, in each of which the masters are those of the corpus case times the step."""
    run, (source,) = folder / "run", corpus.source("z3-bf16-w2-tied").glob("global_step*")
    for step in steps:
        tag = shutil.copytree(source, run / f"global_step{step}")
        for path in tag.glob("*model_states.pt"):
            corpus.edit(path, lambda saved, step=step: saved.update(global_steps=step))
        for path in tag.glob("*optim_states.pt"):
            corpus.edit(path, lambda saved, step=step: _scale(saved["optimizer_state_dict"], step))
    (run / "latest").write_text(f"global_step{steps[-1]}")
    return aged(run)


def _scale(optimizer, step):
    for flat in optimizer["fp32_flat_groups"]:
        flat.data.mul_(step)
    for state in optimizer["optimizer_state_dict"]["state"].values():
        state["step"] = torch.tensor(float(step))


def trainer(folder, steps=(10, 20, 30, 40), best=None):
    """Trainer without DeepSpeed. The loss is 1 / step, and the best has the accuracy 0.9."""
    for step in steps:
        save = trainer_checkpoint(folder / "run" / f"checkpoint-{step}", step)
        log = [{"step": at, "loss": 1 / at} for at in range(5, step + 1, 5)]
        log += [
            {"step": at, "eval_loss": 3.0, "eval_accuracy": 0.9 if at == best else 0.5} for at in steps if at <= step
        ]
        ranking = {"best_metric": 0.9, "best_model_checkpoint": f"/elsewhere/checkpoint-{best}"}
        state = {"global_step": step, "log_history": log} | (ranking if best and best <= step else {})
        (save / "trainer_state.json").write_text(json.dumps(state))
        (save / "config.json").write_text("{}")
    return aged(folder / "run")


def lightning(folder, steps=(10, 20, 30), best=10):
    """Lightning without DeepSpeed, with an average of the weights beside them."""
    (folder / "run").mkdir(parents=True)
    for step in steps:
        torch.manual_seed(step)
        model = Net(tied=True)
        optimizer = torch.optim.Adam(model.parameters())
        sum(each.sum() for each in model.parameters()).backward()
        optimizer.step()
        monitor = {"monitor": "val_loss", "current_score": torch.tensor(step / 4)}
        content = {
            "state_dict": model.state_dict(),
            "optimizer_states": [optimizer.state_dict()],
            "ema": {"shadow": torch.rand(3)},
            "callbacks": {"ModelCheckpoint": monitor | {"best_model_path": f"C:\\logs\\step={best}.ckpt"}},
            "global_step": step,
            "pytorch-lightning_version": "2.5.0",
        }
        torch.save(content, folder / "run" / f"step={step}.ckpt")
    return aged(folder / "run")


def plain_files(folder, steps):
    """A hand-written loop's files, from each one's name to its step."""
    (folder / "run").mkdir()
    for name, step in steps.items():
        optimizer = {"state": {0: {"exp_avg": torch.zeros(999)}}, "param_groups": [{"lr": 0.1}]}
        content = {"model": {"w.weight": torch.full((2, 2), float(step))}, "optimizer": optimizer, "step": step}
        torch.save(content, folder / "run" / name)
    return aged(folder / "run")


def twice(case, folder):
    """A run in which the corpus case is the older of two checkpoints."""
    source, run = corpus.source(case), folder / "run"
    source = source.parent if (source.parent / "latest").is_file() else source
    whole = sorted(source.glob("checkpoint-*"))[-1:] or [source]
    for step in (1, 2):
        shutil.copytree(whole[0], run / f"checkpoint-{step}")
        (run / f"checkpoint-{step}" / "trainer_state.json").write_text(f'{{"global_step": {step}}}')
        torch.save({}, run / f"checkpoint-{step}" / "scheduler.pt")
    return aged(run)


def save_dcp(content, folder):
    import torch.distributed.checkpoint as dcp  # slow to import

    with warnings.catch_warnings(action="ignore"):
        dcp.save(content, checkpoint_id=folder, no_dist=True)
    return folder


def trained(seed, width=32):
    """A model and its optimizer, as a hand-written loop saves them."""
    torch.manual_seed(seed)
    model = torch.nn.Linear(width, 32)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(width)).square().sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def distributed(folder, steps=(1, 2, 3)):
    """A hand-written loop's distributed checkpoints, each with an average of the weights."""
    for step in steps:
        save_dcp(trained(step) | {"ema": trained(-step)["model"], "step": step}, folder / "run" / f"step-{step}")
    return aged(folder / "run")
