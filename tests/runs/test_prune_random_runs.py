"""Runs of each layout, with random extras: `prune` loses optimizers' state, the steps in its plan, and nothing else."""

import os
import random
import shutil
import time
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import corpus, trainers, whole_runs
from support.cli import ckpt
from support.crashed_runs import MODEL_FILE, trainer_checkpoint
from support.pruning import ONE, weights
from support.run_contents import contents

SEEDS = range(int(os.environ.get("PRUNE_SEEDS", "2")))


def zero_2(folder):
    for step in (3, 4, 5):
        tag = shutil.copytree(
            corpus.source("z2-bf16-w2-resume") / "global_step3", folder / "run" / f"global_step{step}"
        )
        corpus.edit(tag / MODEL_FILE, lambda saved, step=step: saved.update(global_steps=step))
        for shard in tag.glob("*_optim_states.pt"):
            corpus.edit(shard, partial(whole_runs.count_to, step))
    return folder / "run"


LAYOUTS = {
    "zero-2": zero_2,
    "zero-3": lambda folder: whole_runs.tags(folder, (1, 2, 3)),
    "trainer": lambda folder: whole_runs.trainer(folder, (10, 20, 30)),
    "trainer-zero-3": lambda folder: whole_runs.twice("hf-llama-z3", folder),
    "lightning": lambda folder: whole_runs.lightning(folder, best=30),
    "plain": lambda folder: whole_runs.plain_files(folder, {f"ckpt_{step}.pt": step for step in (1, 2, 3)}),
    "dcp": whole_runs.distributed,
    **{
        case: lambda folder, case=case: trainers.copy_of(case, folder)
        for case in ("accelerate-ranks", "megatron-dist", "megatron-ranks", "verl-fsdp2")
    },
}


def files_in(top):
    return [top] if top.is_file() else sorted(path for path in top.rglob("*") if path.is_file())


def somewhere_in(step, pick):
    """A folder of the step; for a file, the run's."""
    return pick.choice(sorted({path.parent for path in files_in(step) if "extra" not in str(path.relative_to(step))}))


def nested_save(step, pick):
    place = somewhere_in(step, pick) / f"extra_{pick.choice(['ema', 'teacher', 'ref'])}"
    if step.is_dir() and not place.exists():
        makers = [lambda: trainer_checkpoint(place, 7), lambda: whole_runs.save_dcp(whole_runs.trained(7), place)]
        pick.choice(makers)()


def other_model(step, pick):
    name = "extra_head" if step.is_dir() else "extra_final"  # a second series of plain files has the run refused
    save_file({"v.weight": torch.rand(2, 8)}, somewhere_in(step, pick) / f"{name}.safetensors")


def other_model_beside(step, pick):
    content = whole_runs.trained(9, width=8) | {"global_step": pick.choice([0, 999])}
    torch.save(content, step.parent / ("teacher.ckpt" if step.suffix != ".pt" else "teacher_final.pt"))


def junk(step, pick):
    path = somewhere_in(step, pick) / pick.choice(["notes.txt", ".hidden", "extra/optimizer.txt", "extra/data.pt"])
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"junk" + pick.randbytes(20))


def link_to_it(step, pick):
    link = step.parent / "extra_links" / str(pick.random())
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(os.path.relpath(pick.choice([step, *files_in(step)]), link.parent))


def link_out_of_it(step, pick):
    target = step.parents[1] / "outside.txt"
    target.write_text("not the run's")
    (somewhere_in(step, pick) / f"extra_{pick.random()}").symlink_to(pick.choice([target, "nowhere"]))


def metadata(step, pick):
    for path in files_in(step):
        if path.suffix == ".safetensors":
            save_file({name: each.clone() for name, each in load_file(path).items()}, path, {"a": str(pick.random())})


def client_state(step, pick):
    """In any of its torch files: another rank's, or an optimizer's."""
    paths = [path for path in files_in(step) if path.suffix in (".pt", ".ckpt") and zipfile.is_zipfile(path)]
    if paths := [path for path in paths if "extra" not in str(path.relative_to(step))]:
        value = pick.choice([{"shadow": torch.rand(5)}, str(pick.random()), [pick.random()]])
        saved = torch.load(path := pick.choice(paths), "cpu", weights_only=False)
        if path.name != "optimizer.pt" and isinstance(saved, dict):
            torch.save(saved | {"ema_of_rank": value}, path)


EXTRAS = (nested_save, other_model, other_model_beside, junk, link_out_of_it, metadata, client_state)


def shuffle_times(run, pick, spread):
    for path in (run, *sorted(run.rglob("*"))):
        os.utime(path, (time.time() - 7200 - spread * pick.random(),) * 2, follow_symlinks=False)


def everything_in(top):
    """Each file's bytes, and each link's target."""
    paths = (path for path in top.rglob("*") if path.is_symlink() or path.is_file())
    return {path: os.readlink(path) if path.is_symlink() else path.read_bytes() for path in paths}


def prune_and_compare(run, steps, extras, flags):
    """The actions that it took."""
    held, tables = {step: contents(step) for step in steps}, {step: weights(step) for step in steps}
    before = everything_in(run.parent)
    plan = ckpt("prune", run, *ONE[:2], *flags, "--json").json["checkpoints"]
    assert everything_in(run.parent) == before
    done = ckpt("prune", run, *ONE, *flags, "--json")
    assert done.json["checkpoints"] == plan
    after = everything_in(run.parent)
    removed, written = ({Path(path) for each in plan for path in each[key]} for key in ("removed", "written"))
    assert before.keys() - after.keys() == removed
    assert {path for path in after if before.get(path) != after[path]} == written
    deleted = {Path(each["path"]) for each in plan if each["action"] == "delete"}
    assert deleted <= set(steps[:-1])
    assert extras <= after.keys()
    assert all(path.exists() for path in after if path.is_symlink() and after[path] != "nowhere")
    for step in set(steps) - deleted:
        assert held[step].lost_in(contents(step)) == []
        assert weights(step) == tables[step]
    assert not any(path.is_relative_to(steps[-1]) for path in removed | written)
    ckpt("prune", run, *ONE, *flags).expect(done.code)
    assert everything_in(run.parent) == after
    return {each["action"] for each in plan}


@pytest.mark.slow
@pytest.mark.parametrize("action", ["slim", "delete"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_else_is_lost(layout, action, tmp_path):
    original, taken = LAYOUTS[layout](tmp_path), []
    for seed in SEEDS:
        pick = random.Random(f"{layout} {action} {seed}")
        torch.manual_seed(seed)
        run = shutil.copytree(original, tmp_path / str(seed) / "run")
        steps = sorted(path for path in run.iterdir() if not path.name.startswith("latest"))
        own = everything_in(run).keys()
        # A link to a step, or times that lie far apart, often keep every step whole.
        extras, spread = ((*EXTRAS, link_to_it), pick.choice([30, 100_000])) if seed % 2 else (EXTRAS, 30)
        for add in pick.choices(extras, k=6):
            add(pick.choice([*steps, steps[0]]), pick)
        shuffle_times(run, pick, spread)
        added = everything_in(run.parent).keys() - own
        taken += prune_and_compare(run, steps, added, ["--delete"] * (action == "delete"))
    assert action in taken, "no seed had anything pruned, so nothing was shown"


def test_the_comparison_finds_a_loss(tmp_path):
    step = whole_runs.tags(tmp_path, (1,)) / "global_step1"
    other_rank = step / "zero_pp_rank_1_mp_rank_00_model_states.pt"
    corpus.edit(other_rank, lambda saved: saved.update(ema=torch.rand(3)))
    (step / "notes.txt").write_text("mine")
    held = contents(step)
    corpus.edit(other_rank, lambda saved: saved.pop("ema"))
    (step / "notes.txt").write_text("other")
    assert held.lost_in(contents(step)) == ["global_step1/notes.txt", f"global_step1/{other_rank.name}.ema"]
