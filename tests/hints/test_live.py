"""The commands that `Restorer` and `resume` suggest are run as they are printed, and do what they promise."""

import re
import shlex
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import ckpt_cli
from support import corpus
from support import training_runs as runs
from support.cli import ckpt
from support.ranks import run_ranks
from support.small_models import model_of
from support.whole_runs import aged, count_to


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my $runs").mkdir()
    return tmp_path / "my $runs"


def follow(message):
    (line,) = set(re.findall(r"`ckpt ([^`]*)`", message))
    ckpt(*shlex.split(line)).expect(0)


def test_an_engines_weights_are_narrowed_by_an_export(folder):
    def start(**options):
        return run_ranks(runs.restorer_at, folder / "run", 2, {}, options, world_size=1, folder=folder)[0]

    refusal, (_, weights) = start(dtype=torch.bfloat16), start()
    follow(refusal)
    exported = load_file(folder / "run" / "export-bfloat16" / "model.safetensors")
    assert {name: (exported[name].dtype, exported[name].tolist()) for name in weights} == {
        name: (torch.bfloat16, values) for name, values in weights.items()
    }


@pytest.mark.parametrize(
    ("stage", "zero"), [(2, {"round_robin_gradients": True}), (3, {"sub_group_size": 30})], ids=["size", "stage"]
)
def test_restorer_resumes_in_full_from_the_resized_copy(folder, stage, zero):
    def start(run):
        return run_ranks(runs.restorer_at, run, stage, {"seed": 1, "zero": zero}, {}, folder=folder)[0]

    ((_, weights),) = run_ranks(runs.restorer_at, folder / "run", 2, {}, {}, world_size=1, folder=folder)
    refusal = start(folder / "run")
    follow(refusal)
    assert start(re.search(r"and resume from (.*)", refusal)[1]) == ("full", weights)


def test_resume_resumes_in_full_from_the_resized_copy(folder, monkeypatch):
    monkeypatch.chdir(folder)
    saved = run_ranks(runs.train_and_save, 3, (2,), 2, folder=folder)[0]["states"][2]
    (refused,) = run_ranks(runs.resume_and_step, 1, world_size=1, folder=folder)
    follow(refused["message"])
    (folder / "run").rename("old")
    (folder / re.search(r"and resume from (.*)", refused["message"])[1]).rename("run")
    (found,) = run_ranks(runs.resume_and_step, 1, world_size=1, folder=folder)
    assert (found["result"].level, found["loaded"]) == ("full", saved)


def test_the_call_that_restore_prints_for_another_model_loads_what_fits(folder):
    source, model = runs.Net(), runs.Net(classes=3)
    optimizer = torch.optim.Adam(source.parameters())
    ckpt_cli.save({"model": source.state_dict(), "optimizer": optimizer.state_dict()}, folder / "run" / "restore.pt")
    torch.save(model.state_dict(), folder / "model.pt")
    (call,) = ckpt_cli.restore(folder / "run", model=folder / "model.pt").call
    exec(call, {"ckpt_cli": ckpt_cli, "model": model})
    assert torch.equal(model.a.weight, source.a.weight)


@pytest.mark.filterwarnings("ignore:.*keep the model's own")
@pytest.mark.parametrize("case", ["z2-bf16-w2-exclude-frozen", "z3-bf16-w3"])
def test_the_call_that_restore_prints_for_a_slimmed_save_loads_it(folder, case):
    run = corpus.copy_of(case, folder)
    tag = run / (run / "latest").read_text().strip()
    for file in shutil.copytree(tag, run / "global_step99").glob("*model_states.pt"):
        corpus.edit(file, lambda state: state.update(global_steps=99))
    for file in (run / "global_step99").glob("*optim_states.pt"):
        corpus.edit(file, partial(count_to, 99))
    (run / "latest").write_text("global_step99")
    aged(run)
    ckpt_cli.prune(run, keep_last=1, apply=True)
    wanted = corpus.expected(case)
    model = model_of(wanted | ({"frozen.weight": torch.ones(2)} if "frozen" in case else {}))
    (call,) = ckpt_cli.restore(run, tag=tag.name).call
    exec(call, {"ckpt_cli": ckpt_cli, "model": model})
    saved = ckpt_cli.open_checkpoint(tag).tensors
    corpus.assert_same_bits(*({name: each[name] for name in saved} for each in (model.state_dict(), wanted)))
