"""`convert-zero --all-tags`, as from cron beside a job."""

import json
import os
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file

from support import corpus, whole_runs
from support.cli import ckpt
from support.crashed_runs import SHARD, cut, trainer_checkpoint


def states(run, out, *flags, code=0):
    report = ckpt("convert-zero", run, run.parent / out, "--all-tags", *flags, "--json").expect(code).json
    return [each["state"] for each in report["outputs"]]


@pytest.mark.parametrize("name", ["{step}.safetensors", "{step:04d}.pt", "{tag}"])
def test_only_what_is_not_there_is_written(name, tmp_path):
    run, out = whole_runs.tags(tmp_path, (1, 2)), f"out/{name}"
    assert states(run, out, "--dry-run") == ["planned"] * 2
    assert states(run, out) == ["written"] * 2
    shutil.copytree(whole_runs.tags(tmp_path / "later", (3,)), run, dirs_exist_ok=True)
    assert states(run, out, "--jobs", 1) == ["up-to-date", "up-to-date", "written"]
    for step, path in enumerate(sorted((tmp_path / "out").iterdir()), 1):
        ckpt("diff-state", run / f"global_step{step}", path).expect(0)


def test_other_flags_or_another_save_need_force_and_a_broken_output_does_not(tmp_path):
    run, out, flags = whole_runs.trainer(tmp_path, (10, 20)), "out/{step}", ("--max-shard-size", "1KB")
    states(run, out, *flags)
    assert states(run, out, *flags, "--dtype", "bf16", code=2) == ["failed"] * 2
    shutil.rmtree(run / "checkpoint-20")
    trainer_checkpoint(tmp_path / "again", 21).rename(run / "checkpoint-20")
    (run / "checkpoint-20" / "trainer_state.json").write_text('{"global_step": 20}')
    weights = tmp_path / "out/10/model.safetensors"
    os.truncate(weights, weights.stat().st_size - 1)
    assert states(run, out, *flags, code=2) == ["written", "failed"]
    (tmp_path / "out/10/config.json").unlink()
    assert states(run, out, *flags, "--force") == ["written", "written"]
    assert load_file(tmp_path / "out/20/model.safetensors")["w.weight"].unique().tolist() == [21]


@pytest.mark.parametrize("make", [whole_runs.tags, whole_runs.trainer, partial(whole_runs.lightning, best=30)])
def test_an_exact_output_is_not_replaced_from_a_checkpoint_that_was_rounded_since(make, tmp_path):
    run = make(tmp_path)
    states(run, "out/{tag}")
    ckpt("prune", run, "--keep-last", 1, "--dtype", "bf16", "--apply").expect(0)
    *rounded, newest = states(run, "out/{tag}", "--force")
    assert (set(rounded), newest) == ({"up-to-date"}, "written")


def test_damage_shows_in_the_exit_code_and_a_save_in_progress_does_not(tmp_path):
    run = whole_runs.tags(tmp_path)
    (run / "latest").write_text("global_step3")
    cut(run / "global_step4" / SHARD)
    assert states(run, "out/{step}") == ["written", "written", "written", "being-written"]
    corpus.flip_master_bit(run / "global_step2" / SHARD)
    assert states(whole_runs.aged(run), "new/{step}", code=2) == ["written", "failed", "written", "failed"]
    assert sorted(os.listdir(tmp_path / "new")) == ["1", "3"]


def test_trainer_has_not_finished_before_its_state_is_there(tmp_path):
    run = whole_runs.trainer(tmp_path, (10,))
    (trainer_checkpoint(run / "checkpoint-20", 20) / "trainer_state.json").unlink()
    assert states(run, "out/{step}") == ["written", "being-written"]


@pytest.mark.parametrize(("tag", "name"), [("a/b", "a_b"), ("..x", "_x"), ("x.pt.pt", "x_pt"), ("{step}", "{step}")])
def test_a_tags_name_steers_nothing(tag, name, tmp_path):
    run = whole_runs.tags(tmp_path, (1,))
    os.renames(run / "global_step1", run / tag)
    (run / "latest").write_text(tag)
    states(run, "out/{tag}")
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.safetensors")] == [
        f"out/{name}/model.safetensors"
    ]


def test_a_step_is_written_once_and_never_into_the_run_as_a_checkpoint(tmp_path):
    run = whole_runs.lightning(tmp_path, (10, 20))
    shutil.copy(run / "step=20.ckpt", run / "last.ckpt")
    assert states(run, "out/{step}.pt") == ["written"] * 2
    assert states(run, "run/step-{step}", code=2) == ["failed"] * 2
    assert ckpt("convert-zero", run, tmp_path / "one", "--all-tags", "--json").expect(2).kinds("error") == ["usage"]


def test_a_merge_is_made_again_when_its_alpha_is_corrected_or_a_file_is_lost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus.ROOT / "tests/corpus/lora/llama/base", "base")
    config = shutil.copytree(corpus.ROOT / "tests/corpus/lora/llama/z2/lean", tmp_path / "run" / "checkpoint-2")
    config /= "adapter_config.json"
    whole_runs.aged(tmp_path / "run")

    def state(base="base"):
        words = ("convert-zero", "run", "out/{step}", "--all-tags", "--merge-lora", "--base", base, "--json")
        return ckpt(*words).expect(0).json["outputs"][0]["state"]

    assert (state(), state(tmp_path / "base")) == ("written", "up-to-date")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 999}))
    assert (state(), state()) == ("written", "up-to-date")
    os.remove("out/2/config.json")
    assert state() == "written"
    ckpt("convert-zero", "run", "fresh", "--merge-lora", "--base", "base").expect(0)
    ckpt("diff-state", "fresh", "out/2").expect(0)


def test_a_folder_at_the_url_of_a_file_system(tmp_path):
    run = whole_runs.trainer(tmp_path, (10,))
    ckpt("convert-zero", run, f"local://{tmp_path}/out/{{step}}", "--all-tags").expect(0)
    ckpt("diff-state", run, tmp_path / "out" / "10").expect(0)
