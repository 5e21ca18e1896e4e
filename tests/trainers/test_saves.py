"""What each trainer needs in a save, and does to its folder. The stored runs are those of the real managers.

Those in `KILLED` have three whole saves, and what a kill in the fourth left.
"""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import corpus, whole_runs
from support.cli import ckpt
from support.crashed_runs import cut
from support.hints import AWKWARD, follows, pasted
from support.trainers import converted, refusal
from support.whole_runs import aged

STORED = corpus.CORPUS / "managers"
KILLED = {
    "accelerate_named": "checkpoints/checkpoint_{}",
    "hub_trainer": "checkpoint-{}",
    "lightning_sharded": "epoch={1}-step={0}.ckpt",
    "olmo": "step{}",
    "titan": "step-{}",
    "verl_fsdp": "global_step_{}",
    "verl_megatron": "global_step_{}",
    "verl_megatron_defaults": "global_step_{}",
}
pytestmark = pytest.mark.usefixtures("no_wait_between_looks")


@pytest.fixture
def no_wait_between_looks(monkeypatch):
    monkeypatch.setattr("ckpt_cli.core.runs.in_progress.LOOKS_APART_S", 0)


def copy_of(case, folder):
    return aged(shutil.copytree(STORED / case / "run", folder / "run", symlinks=True))


def repaired(case, folder):
    run = copy_of(case, folder)
    answer("restore", run, "--apply")
    return run


def save_of(case, run, step):
    return run / KILLED[case].format(step, step - 1)


def answer(*words, code=0):
    return ckpt(*words, "--json").expect(code).json


def actions(run, *flags, code=0):
    return [each["action"] for each in answer("prune", run, "--keep-last", 1, *flags, code=code)["checkpoints"]]


def assert_weights(source, case, step, folder, *flags):
    found, wanted = converted(source, folder, *flags)[0], load_file(STORED / case / f"expected-{step}.safetensors")
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name].float(), wanted[name].float()) for name in wanted)


@pytest.mark.parametrize("case", KILLED)
def test_a_killed_run_is_repaired_and_slimmed(case, tmp_path):
    run = copy_of(case, tmp_path)
    restored = answer("restore", run, "--apply")
    assert (restored["path"], restored["level"]) == (str(save_of(case, run, 3)), "full")
    assert not save_of(case, run, 4).exists()
    rounding = ["--dtype", "bf16"] if case == "verl_megatron_defaults" else []
    assert actions(run, "--apply", *rounding) == ["slim", "slim", "keep"]
    for step in (1, 2, 3):
        assert_weights(save_of(case, run, step), case, step, tmp_path)
    assert answer("restore", run)["actions"] == []
    assert actions(run, *rounding) == ["keep"] * 3


@pytest.mark.parametrize("case", KILLED)
def test_the_killed_save_never_counts_as_the_whole_one(case, tmp_path):
    run = copy_of(case, tmp_path)
    before = sorted(save_of(case, run, 3).rglob("*"))
    ckpt("prune", run, "--keep-last", 1, "--delete", "--apply")
    assert sorted(save_of(case, run, 3).rglob("*")) == before
    assert not save_of(case, run, 1).exists()


@pytest.mark.parametrize("case", KILLED)
def test_force_renews_a_backup(case, tmp_path):
    run, backup = repaired(case, tmp_path), tmp_path / "backup"
    answer("restore", save_of(case, run, 2), "--to", backup)
    answer("restore", run, "--to", backup, "--force")
    assert_weights(backup, case, 3, tmp_path)
    assert answer("restore", backup)["level"] == "full"


@pytest.mark.parametrize(
    ("case", "pattern", "harm"),
    [
        ("verl_megatron_defaults", "actor/optimizer/dist_ckpt/__0_*.distcp", cut),
        ("verl_megatron_defaults", "actor/optimizer/dist_ckpt/metadata.json", os.unlink),
        ("verl_megatron_defaults", "actor/optimizer", shutil.rmtree),
        ("verl_megatron_defaults", "actor/extra/dist_ckpt/.metadata", os.unlink),
        ("verl_megatron_defaults", "actor/ckpt_contents.json", os.unlink),
        ("verl_megatron", "optimizer/dist_ckpt/__0_*.distcp", cut),
        ("verl_megatron", "extra", shutil.rmtree),
        ("verl_megatron", "data_0.pt", os.unlink),
        ("verl_fsdp", "extra_state_*", os.unlink),
        ("olmo", ".metadata.json", os.unlink),
        ("olmo", "train/rank0.pt", os.unlink),
        ("olmo", "train/rank1.pt", cut),
        ("lightning_sharded", "meta.pt", cut),
    ],
)
def test_a_save_without_all_that_a_resume_needs_is_passed_over(case, pattern, harm, tmp_path):
    run = repaired(case, tmp_path)
    for path in list(save_of(case, run, 3).glob(pattern)):
        harm(path)
    assert answer("restore", aged(run))["path"] == str(save_of(case, run, 2))
    assert actions(run, "--delete")[1:] == ["keep", "keep"]


def test_a_flipped_bit_in_verls_optimizer_folder_is_found(tmp_path):
    run = repaired("verl_megatron_defaults", tmp_path)
    shard = max(
        (run / "global_step_3/actor/optimizer/dist_ckpt").glob("*.distcp"), key=lambda each: each.stat().st_size
    )
    corpus.flip_bit(shard, shard.read_bytes().rindex(b"/data/0", 0, shard.read_bytes().rindex(b"/data/0")) + 150, bit=0)
    answer("inspect", aged(run), "--verify", code=1)
    assert answer("restore", run)["global_steps"] == 2


def test_verls_masters_are_not_slimmed_away_unasked(tmp_path):
    run = repaired("verl_megatron_defaults", tmp_path)
    result = ckpt("prune", run, "--keep-last", 1, "--json")
    assert [each["reasons"] for each in result.json["checkpoints"][:2]] == [["no-masters"]] * 2
    assert converted(run, tmp_path)[1].says("those are in the optimizer's folder")


def test_verl_0_8_has_its_optimizer_beside_the_weights(tmp_path):
    run = repaired("verl_megatron_defaults", tmp_path)
    for actor in run.glob("*/actor"):
        (actor / "model/huggingface").rename(actor / "huggingface")
        (actor / "optimizer/dist_ckpt").rename(actor / "dist_ckpt")
        (actor / "ckpt_contents.json").unlink()
        for name in ("model", "optimizer", "extra"):
            shutil.rmtree(actor / name)
    assert answer("restore", aged(run))["level"] == "full"
    (run / "global_step_3/actor/dist_ckpt/.metadata").unlink()
    assert answer("restore", aged(run))["global_steps"] == 2


def verl_on_torchtitan(folder):
    run = folder / "run"
    for step in (1, 2, 3):
        shutil.copytree(STORED / f"titan/run/step-{step}", run / f"global_step_{step}/step-{step}")
        torch.save({"_num_yielded": step}, run / f"global_step_{step}/data.pt")
    (run / "latest_checkpointed_iteration.txt").write_text("3")
    return aged(run)


def test_verl_on_torchtitan(tmp_path):
    run, backup = verl_on_torchtitan(tmp_path), tmp_path / "backup"
    assert_weights(run, "titan", 3, tmp_path)
    answer("restore", run, "--tag", "global_step_2", "--to", backup)
    answer("restore", run, "--to", backup, "--force")
    assert sorted(os.listdir(backup)) == ["data.pt", "step-3"]
    assert actions(run, "--apply") == ["slim", "slim", "keep"]
    assert_weights(run / "global_step_1", "titan", 1, tmp_path)


def test_a_step_that_verl_rotated_away_is_no_save_unless_the_tracker_names_it(tmp_path):
    run = verl_on_torchtitan(tmp_path)
    shutil.rmtree(run / "global_step_1/step-1")
    assert [each["step"] for each in answer("inspect", aged(run))["tags"]] == [2, 3]
    (run / "latest_checkpointed_iteration.txt").write_text("1")
    answer("inspect", aged(run), code=1)
    assert answer("restore", run)["global_steps"] == 3


def test_what_delete_leaves_of_a_torchtitan_step_is_safe_from_its_cleaning(tmp_path):
    run = repaired("titan", tmp_path)
    (run / "step-1/notes.txt").write_text("mine")
    assert actions(aged(run), "--delete", "--apply") == ["delete", "delete", "keep"]
    assert {"notes.txt", "model.safetensors.index.json"} < set(os.listdir(run / "step-1"))
    assert actions(run) == ["keep"]


def test_torchtitan_0_4_keeps_its_last_save_of_the_weights(tmp_path):
    run = repaired("titan", tmp_path)
    (run / "step-9").mkdir()
    shutil.copy(STORED / "titan/expected-3.safetensors", run / "step-9/model.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(run / "step-9/model.safetensors"), "model.safetensors")}
    (run / "step-9/model.safetensors.index.json").write_text(json.dumps(index))
    assert answer("restore", aged(run))["actions"] == []
    assert answer("inspect", run / "step-3")["mesh"] == {"dp": 2}


def test_a_sharded_lightning_save_gives_its_hyperparameters_or_no_ckpt(tmp_path):
    run = copy_of("lightning_sharded", tmp_path)
    answer("convert-zero", save_of("lightning_sharded", run, 3), tmp_path / "one.ckpt")
    assert torch.load(tmp_path / "one.ckpt", weights_only=False)["hyper_parameters"] == {"rate": 0.01}
    problem = refusal(save_of("lightning_sharded", run, 4), tmp_path, out="other.ckpt")
    assert (problem["kind"], os.path.basename(problem["path"])) == ("missing-file", "meta.pt")


def test_accelerate_finds_only_saves_in_its_folder_after_a_repair(tmp_path):
    run = repaired("accelerate_named", tmp_path)
    assert sorted(os.listdir(run / "checkpoints")) == ["checkpoint_1", "checkpoint_2", "checkpoint_3"]


def bridge_run(folder):
    run = shutil.copytree(corpus.CORPUS / "trainers/megatron-dist/ckpt", folder / "run")
    for step in (1, 2):
        (run / f"iter_{step:07d}/run_config.yaml").write_text("model: {}\n")
        torch.save({"step": torch.tensor(step)}, run / f"iter_{step:07d}/train_state.pt")
    shutil.copy(run / "iter_0000002/train_state.pt", run / "latest_train_state.pt")
    return aged(run)


def test_bridges_own_pointer_is_renewed(tmp_path):
    run = bridge_run(tmp_path)
    (run / "iter_0000002/train_state.pt").unlink()
    answer("restore", aged(run), "--apply")
    assert (run / "latest_train_state.pt").read_bytes() == (run / "iter_0000001/train_state.pt").read_bytes()
    assert (run / "latest_checkpointed_iteration.txt").read_text() == "1"


def test_bridges_own_pointer_outweighs_the_tracker(tmp_path):
    run = bridge_run(tmp_path)
    shutil.copy(run / "iter_0000001/train_state.pt", run / "latest_train_state.pt")
    assert converted(aged(run), tmp_path)[1].json["source"] == str(run / "iter_0000001")
    assert actions(run) == ["keep", "keep"]


def test_timms_model_is_its_ema_and_slimming_keeps_both(tmp_path):
    run = copy_of("timm", tmp_path)
    assert_weights(run, "timm", 2, tmp_path, "--tag", "best")
    before = torch.load(run / "checkpoint-0.pth.tar", weights_only=False)
    assert actions(run, "--apply", "--dtype", "bf16")[0] == "slim"
    assert_weights(run / "checkpoint-0.pth.tar", "timm", 1, tmp_path)
    own = converted(run / "checkpoint-0.pth.tar", tmp_path, "--key", "state_dict")[0]
    assert all(torch.equal(own[name].bfloat16(), each.bfloat16()) for name, each in before["state_dict"].items())


def test_torchtunes_one_state_belongs_to_the_epoch_that_it_counts(tmp_path):
    run = copy_of("torchtune", tmp_path)
    assert_weights(run, "torchtune", 3, tmp_path)
    restored = answer("restore", run, "--to", tmp_path / "backup")
    assert (restored["source"], restored["level"]) == (str(run / "epoch_1"), "full")
    assert answer("restore", tmp_path / "backup")["level"] == "full"
    assert actions(run, "--delete")[1:] == ["keep", "keep"]
    cut(run / "recipe_state/recipe_state.pt")
    assert answer("restore", aged(run))["level"] != "full"


def test_composers_link_is_moved_to_the_chosen_save(tmp_path):
    run = copy_of("composer", tmp_path)
    cut(run / "ep3-ba6-rank0.pt")
    assert answer("restore", aged(run), "--apply")["global_steps"] == 4
    assert os.readlink(run / "latest-rank0.pt") == "ep2-ba4-rank0.pt"
    assert actions(aged(run), "--apply")[0] == "slim"
    assert_weights(run / "ep1-ba2-rank0.pt", "composer", 1, tmp_path)
    assert_weights(run / "latest-rank0.pt", "composer", 2, tmp_path)


def test_a_diffusers_save_has_several_models(tmp_path):
    run = copy_of("diffusers", tmp_path)
    assert refusal(run, tmp_path)["kind"] == "several-models"
    assert_weights(run, "diffusers", 3, tmp_path, "--tag", "unet")
    answer("convert-zero", run, tmp_path / "ema", "--tag", "unet_ema")
    assert json.loads((tmp_path / "ema/config.json").read_text())["_class_name"] == "UNet2DModel"
    cut(run / "checkpoint-3/unet_ema/diffusion_pytorch_model.safetensors")
    assert answer("restore", aged(run))["global_steps"] == 2
    assert actions(run, "--delete", "--apply") == ["delete", "keep", "keep"]
    assert not (run / "checkpoint-1").exists()


def test_an_unknown_trainers_checkpoint_is_found_one_folder_down(tmp_path):
    for step in (1, 2):
        trained = whole_runs.trained(step)
        whole_runs.save_dcp({"model": trained["model"]}, tmp_path / f"run/step_{step}/policy_weights")
        whole_runs.save_dcp({"optimizer": trained["optimizer"]}, tmp_path / f"run/step_{step}/optim")
    run = aged(tmp_path / "run")
    assert torch.equal(converted(run, tmp_path)[0]["weight"], trained["model"]["weight"])
    cut(run / "step_2/optim/__0_0.distcp")
    assert answer("restore", aged(run))["global_steps"] == 1
    (run / "step_0").mkdir()
    (run / "step_0/params.pkl").write_bytes(b"some other library's")
    assert answer("inspect", aged(run), "--tag", "step_1")["tags"][0]["state"] == "not-read"


def two_starts(folder, second_seed, hours=(9, 8, 3, 2, 1)):
    """The steps 8 and 10 of one start, and then the steps 2, 4 and 6 of another."""
    for step, age in zip((8, 10, 2, 4, 6), hours, strict=True):
        saved = whole_runs.trained(second_seed if step < 8 else 0)
        saved["model"]["weight"] += step / 1000
        (folder / f"run/step_{step}").mkdir(parents=True)
        torch.save(saved | {"step": step}, folder / f"run/step_{step}/model.pt")
        aged(folder / f"run/step_{step}", age)
    return folder / "run"


@pytest.mark.parametrize("count", [2, 3])
def test_every_command_sees_a_second_run(count, tmp_path):
    run = two_starts(tmp_path, second_seed=1)
    assert ckpt("restore", run, "--json").expect(2).kinds("error") == ["several-runs"]
    refused = ckpt("average", run, "--last", count, "-o", tmp_path / "mean.pt", "--json").expect(2)
    assert refused.kinds("error") == ["several-runs"]
    history = answer("inspect", run, "--history", "--tag", "step_6")["history"]
    assert [each["step"] for each in history["checkpoints"]] == [2, 4, 6]
    assert actions(run) == ["slim", "slim", "keep", "slim", "keep"]


@follows
def test_the_hint_averages_the_run_that_was_written_last(tmp_path):
    run = two_starts(tmp_path / AWKWARD, second_seed=1)
    (problem,) = answer("average", run, "--last", 3, "-o", tmp_path / "mean.pt", code=2)["error"]["problems"]
    inputs = pasted(problem["hint"], "--json", OUT=tmp_path / "mean.pt").expect(0).json["inputs"]
    assert [each["step"] for each in inputs] == [2, 4, 6]


def test_the_times_of_a_copy_make_no_second_run(tmp_path):
    run = two_starts(tmp_path, second_seed=0)
    assert answer("restore", run)["global_steps"] == 10
    assert [each["step"] for each in answer("average", run, "--last", 3, "-o", tmp_path / "m.pt")["inputs"]] == [
        6,
        8,
        10,
    ]
    assert len(answer("inspect", run, "--history")["history"]["checkpoints"]) == 5


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"rope_parameters": {"rope_theta": 500, "rope_type": "default"}, "use_cache": False, "dtype": "float16"}, 0),
        ({"rope_parameters": {"rope_theta": 900, "rope_type": "default"}}, 2),
        ({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}, 2),
    ],
)
def test_an_average_compares_what_the_configs_mean(settings, code, tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20))
    for step, own in ((10, {"rope_theta": 500, "rope_scaling": None, "use_cache": True}), (20, settings)):
        (run / f"checkpoint-{step}/config.json").write_text(json.dumps({"model_type": "other", **own}))
    ckpt("average", aged(run), "--last", 2, "-o", tmp_path / "mean.pt").expect(code)
