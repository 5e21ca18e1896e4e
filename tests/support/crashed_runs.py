"""Run folders as crashes leave them, made from real checkpoints."""

import json
import os
import shutil

import torch
from safetensors.torch import save_file

from support.corpus import CORPUS, copy_of

SHARD = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
MODEL_FILE = "mp_rank_00_model_states.pt"


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def state(step):
    torch.manual_seed(step)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "global_step": step}


def tags(folder):
    """global_step9, global_step10, which `latest` names, and nothing else."""
    run = copy_of("z2-bf16-w2-three-tags", folder)
    shutil.rmtree(run / "best")
    return run


def files(folder, **steps):
    run = folder / "run"
    run.mkdir(exist_ok=True)
    for name, step in steps.items():
        torch.save(state(step), run / name)
    return run


def torn_tag(folder):
    run = tags(folder)
    cut(run / "global_step10" / SHARD)
    return run


def torn_trainer(folder):
    run = copy_of("hf-llama-z2", folder)
    cut(run / "checkpoint-4" / "global_step4" / SHARD)
    (run / "checkpoint-4" / "trainer_state.json").unlink()
    return run


def torn_primary_file(folder):
    run = files(folder, **{"restore.pt": 20, "restore_backup.pt": 10})
    cut(run / "restore.pt")
    return run


def primary_and_backup_folders(folder):
    run = folder / "run"
    for name, step in (("deepspeed_restore", 10), ("deepspeed_restore_backup", 9)):
        tag = f"global_step{step}"
        shutil.copytree(CORPUS / "z2-bf16-w2-three-tags" / "ckpt" / tag, run / name / tag)
        (run / name / "latest").write_text(tag)
        torch.save({"global_step": 100 * step}, run / name / "restore_ckpt.pt")
    return run


def torn_primary_folder(folder):
    run = primary_and_backup_folders(folder)
    (run / "deepspeed_restore" / "restore_ckpt.pt").unlink()
    return run


def unfinished_swap(folder):
    return files(folder, **{"restore.pt": 10, "restore.pt.tmp": 20})


def torn_last(folder):
    run = copy_of("lightning-z2", folder)
    shutil.copytree(run / "epoch=0-step=3.ckpt", run / "last.ckpt")
    cut(run / "last.ckpt" / "checkpoint" / MODEL_FILE)
    return run


def finished_and_resumed(folder):
    """Trainer's `save_model` left a tag of step 5 in the output folder, and the run then went on to step 10."""
    run = copy_of("hf-llama-z3", folder)
    shutil.copytree(run / "checkpoint-5" / "global_step5", run / "global_step5")
    (run / "latest").write_text("global_step5")
    return run


def trainer_checkpoint(folder, step, **more):
    """The files that Trainer saves without DeepSpeed. Every value in them is the step."""
    folder.mkdir(parents=True)
    save_file({"w.weight": torch.full((4, 4), float(step)), **more}, folder / "model.safetensors")
    moments = {0: {"step": torch.tensor(float(step)), "exp_avg": torch.full((4, 4), float(step))}}
    torch.save({"state": moments, "param_groups": [{"lr": 0.1, "params": [0]}]}, folder / "optimizer.pt")
    torch.save({"last_epoch": step}, folder / "scheduler.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder
