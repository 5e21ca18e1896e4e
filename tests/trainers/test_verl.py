"""A verl run through every command."""

import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from support import corpus
from support.cli import ckpt
from support.trainers import CASES, assert_exact, copy_of, refusal, run_of, truncate, truth

CASE = "verl-fsdp2"
TRACKER = "latest_checkpointed_iteration.txt"
TOKENS = torch.arange(16).view(2, 8)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt_cli.core.runs.in_progress.LOOKS_APART_S", 0)
    return copy_of(CASE, tmp_path)


def restored(run, *flags, code=0):
    return ckpt("restore", run, "--json", *flags).expect(code).json


@pytest.mark.parametrize(
    ("path", "flags", "suffix"),
    [
        ("", [], ""),
        (TRACKER, [], ""),
        ("global_step_2", [], "-2"),
        ("global_step_2/actor/", [], "-2"),
        ("global_step_2/critic", [], "-critic-2"),
        ("global_step_2", ["--tag", "critic"], "-critic-2"),
        ("", ["--tag", "global_step_2"], "-2"),
        ("", ["--tag", "critic"], "-critic"),
        ("", ["--tag", "actor"], ""),
    ],
)
def test_every_way_to_name_a_model(path, flags, suffix, tmp_path):
    assert_exact(f"{run_of(CASE)}/{path}", truth(CASE, suffix), tmp_path, *flags)


@pytest.mark.parametrize("text", [b"2", b"\xef\xbb\xbf002\r\n"])
def test_the_tracker_is_followed_and_the_critic_is_named(text, run, tmp_path):
    (run / TRACKER).write_bytes(text)
    assert "critic" in " ".join(assert_exact(run, truth(CASE, "-2"), tmp_path)["notes"])
    assert_exact(run, truth(CASE, "-critic-2"), tmp_path, "--tag", "critic")
    report = restored(run)
    assert (report["global_steps"], [each["global_steps"] for each in report["skipped"]]) == (2, [4])


@pytest.mark.parametrize("text", ["6", "", "soon"])
def test_a_tracker_that_leads_nowhere_is_refused_and_repaired(text, run, tmp_path):
    (run / TRACKER).write_text(text)
    problem = refusal(run, tmp_path)
    assert problem["kind"] == "bad-latest"
    assert "--tag global_step_4" in problem["hint"]
    restored(run, "--apply")
    assert (run / TRACKER).read_text() == "4"


def test_skyrls_names(run, tmp_path):
    for step in run.glob("global_step_*"):
        (step / "actor").rename(step / "policy")
    (run / TRACKER).unlink()
    restored(run, "--apply")
    assert (run / "latest_ckpt_global_step.txt").read_text() == "4"
    (run / "latest_ckpt_global_step.txt").write_text("2")
    assert_exact(run, truth(CASE, "-2"), tmp_path)


def test_the_critic_never_stands_in_for_a_deleted_actor(run, tmp_path):
    shutil.rmtree(run / "global_step_4/actor")
    refusal(run, tmp_path)
    refusal(run / "global_step_4", tmp_path)


def test_hub_weights_serve_where_only_they_were_saved(run, tmp_path):
    actor = run / "global_step_4/actor"
    ckpt("convert-zero", actor, tmp_path / "hub").expect(0)
    shutil.rmtree(actor)
    shutil.copytree(tmp_path / "hub", actor / "huggingface")
    ckpt("diff-state", run, tmp_path / "hub").expect(0)
    ckpt("diff-state", actor, tmp_path / "hub").expect(0)


def test_inspect_shows_the_trainer_the_step_and_the_mesh():
    report = ckpt("inspect", run_of("verl-hybrid"), "--json").expect(0).json
    assert (report["framework"], report["global_steps"], report["world_size"]) == ("verl", 4, 4)
    assert (report["mesh"], report["latest"]) == ({"ddp": 2, "fsdp": 2}, "global_step_4")
    assert [(each["step"], each["latest"]) for each in report["tags"]] == [(2, False), (4, True)]
    shown = ckpt("inspect", run_of("verl-hybrid")).expect(0).out
    assert "FSDP rank files, 4 ranks, mesh ddp 2 x fsdp 2, step 4" in shown
    assert "latest, shown" in shown


def test_diff_state_compares_layouts():
    ckpt("diff-state", run_of("verl-fsdp1"), run_of("verl-sharded-tensors")).expect(0)
    ckpt("diff-state", run_of(CASE), CASES / CASE / "expected.safetensors").expect(0)
    ckpt("diff-state", run_of(CASE), run_of(CASE) / "global_step_2").expect(1)


def test_a_whole_run_needs_no_repair(run):
    report = restored(run)
    assert (report["path"], report["level"], report["actions"]) == (str(run / "global_step_4"), "full", [])
    assert ckpt("restore", run_of("verl-columns"), "--json").json["level"] == "weights"


@pytest.mark.parametrize(
    ("name", "damage", "level"),
    [
        ("actor/model_world_size_3_rank_1.pt", truncate, None),
        ("actor/optim_world_size_3_rank_1.pt", truncate, "no-optimizer"),
        ("actor/optim_world_size_3_rank_2.pt", lambda path: path.unlink(), "no-optimizer"),
        (
            "actor/optim_world_size_3_rank_0.pt",
            lambda path: shutil.copy(str(path).replace("step_4", "step_2"), path),
            "no-optimizer",
        ),
        (
            "actor/optim_world_size_3_rank_0.pt",
            lambda path: corpus.flip_bit(path, corpus.entry_offset(path, "data/1")),
            "weights",
        ),
        ("actor/extra_state_world_size_3_rank_0.pt", lambda path: path.unlink(), "weights"),
        ("critic/model_world_size_3_rank_0.pt", lambda path: path.unlink(), "partial"),
        ("critic", shutil.rmtree, "weights"),
        ("data.pt", lambda path: path.unlink(), "weights"),
    ],
)
def test_restore_goes_back_to_the_whole_step(name, damage, level, run):
    damage(run / "global_step_4" / name)
    damaged = corpus.snapshot(run / "global_step_4")
    report = restored(run, "--apply")
    assert (report["global_steps"], report["level"], report["skipped"][0]["level"]) == (2, "full", level)
    assert [each["kind"] for each in report["actions"]] == ["repoint", "set-aside"]
    assert (run / TRACKER).read_text() == "2"
    assert corpus.snapshot(run / ".ckpt-set-aside/global_step_4") == damaged
    assert restored(run)["actions"] == []


def test_a_copy_is_whole(run, tmp_path):
    restored(run, "--to", tmp_path / "copy")
    assert corpus.snapshot(tmp_path / "copy") == corpus.snapshot(run / "global_step_4")
    assert_exact(tmp_path / "copy", truth(CASE), tmp_path)


def test_a_folder_gets_the_config_and_loads(tmp_path):
    ckpt("convert-zero", run_of(CASE), tmp_path / "out", "--strict").expect(0)
    corpus.assert_same_bits(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), truth(CASE))


def trained_logits(case):
    config = peft.LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "down_proj"])
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(CASES / case / "base"), config)
    model.load_state_dict(truth(case))
    with model.disable_adapter():
        untrained = model(TOKENS).logits
    assert not torch.allclose(untrained, model(TOKENS).logits, atol=1e-4)
    return model(TOKENS).logits


@pytest.mark.parametrize("case", ["verl-lora", "verl-lora-only"])
def test_lora_gives_an_adapter(case, tmp_path):
    ckpt("convert-zero", run_of(case), tmp_path / "out", "--format", "peft", "--strict").expect(0)
    loaded = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(CASES / case / "base"), tmp_path / "out"
    )
    assert torch.equal(loaded(TOKENS).logits, trained_logits(case))


@pytest.mark.parametrize("record", [None, '{"r": 3, "lora_alpha": 0}'])
def test_alpha_is_never_guessed(record, tmp_path):
    run = copy_of("verl-lora", tmp_path)
    path = run / "global_step_2/actor/lora_train_meta.json"
    path.unlink() if record is None else path.write_text(record)
    problem = refusal(run, tmp_path, "--format", "peft", out="adapter")
    assert problem["kind"] == "no-adapter-config"
    assert "lora_alpha" in problem["message"]
