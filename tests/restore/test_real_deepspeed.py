"""Real DeepSpeed on two CPU ranks: a save is killed, and the run goes on as if it had not been."""

import shutil

import pytest
import torch

from support import training_runs as runs
from support.cli import ckpt
from support.crashed_runs import MODEL_FILE, SHARD, cut
from support.ranks import RanksFailedError, run_ranks

WEIGHTS, NO_OPTIMIZER = {"at_least": "weights"}, {"at_least": "no-optimizer"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a copy of a run that saved at steps 2 and 4, and what each rank saw of it up to step 7."""
    made = {}

    def copy(folder, stage, **settings):
        key = (stage, *settings.items())
        if key not in made:
            home = tmp_path_factory.mktemp("trained")
            made[key] = home, run_ranks(runs.train_and_save, stage, (2, 4), 7, settings, folder=home)
        shutil.copytree(made[key][0] / "run", folder / "run")
        return made[key][1]

    return copy


def assert_holds(found, saved, names=None, with_masters=True):
    """Both right after the load and after a step at lr 0, which would bring stale masters back."""
    for moment in ("loaded", "stepped"):
        assert found[moment]["scale"] == saved["scale"]
        for name in names or saved["weights"]:
            assert found[moment]["weights"][name] == saved["weights"][name], (moment, name)
            if with_masters:
                assert found[moment]["masters"][name] == saved["masters"][name], (moment, name)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("death", [(None, True), ("reused", False)], ids=["torn shard", "overwritten tag"])
def test_after_a_killed_save_and_apply_stock_deepspeed_gives_the_same_losses(tmp_path, trained, stage, death):
    (tmp_path / "whole").mkdir()
    uninterrupted = trained(tmp_path / "whole", stage)
    with pytest.raises(RanksFailedError):
        run_ranks(runs.die_in_a_save, stage, *death, folder=tmp_path)
    found = ckpt("restore", tmp_path / "run", "--apply", "--json").expect(0).json
    assert (found["global_steps"], found["level"], found["skipped"][0]["damaged"]) == (2, "full", True)
    for resumed, whole in zip(run_ranks(runs.stock_resume, stage, folder=tmp_path), uninterrupted, strict=True):
        assert (resumed["start"], resumed["losses"]) == (2, whole["losses"][2:])


def test_the_reported_arguments_load_a_tag_that_lost_a_shard(tmp_path, trained):
    saved = trained(tmp_path, 2)[0]["states"][4]
    (tmp_path / "run" / "global_step4" / SHARD).unlink()
    found = ckpt("restore", tmp_path / "run", "--tag", "global_step4", "--json").expect(0).json
    resumed, _ = run_ranks(runs.stock_resume, 2, found["load_checkpoint"], 0, folder=tmp_path)
    assert resumed["state"]["weights"] == resumed["state"]["masters"] == saved["weights"]
    call = ckpt("restore", tmp_path / "run", "--tag", "global_step4").out.partition("Load it with\n")[2].strip()
    assert run_ranks(runs.resume_by_call, 2, call, folder=tmp_path)[0]["weights"] == saved["weights"]


@pytest.mark.parametrize("stage", [0, 3])
def test_resume_passes_over_a_torn_tag_and_gives_the_same_losses(tmp_path, trained, stage):
    uninterrupted = trained(tmp_path, stage)
    cut(tmp_path / "run" / "global_step4" / (SHARD if stage else MODEL_FILE))
    ranks = run_ranks(runs.resume_and_step, stage, None, None, 7, folder=tmp_path)
    for found, whole in zip(ranks, uninterrupted, strict=True):
        result = found["result"]
        assert (result.level, result.tag, result.reasons, result.client_state) == (
            "full",
            "global_step2",
            {},
            {"seen": 2},
        )
        assert list(result.skipped) == ["run/global_step4"]
        assert found["losses"] == whole["losses"][2:]


LEVELS = {
    "no scheduler was saved": ({"scheduler": None}, {}, "no-scheduler", "no state of a scheduler"),
    "another scheduler": ({}, {"scheduler": "Cosine"}, "no-scheduler", "another scheduler"),
    "another optimizer": ({}, {"optimizer": "SGD"}, "no-optimizer", "another optimizer"),
    "an optimizer with the same settings": ({}, {"optimizer": "Adamax"}, "no-optimizer", "exp_inf"),
    "parameters in another order": ({}, {"swapped": True}, "no-optimizer", "another order"),
    "a new head": ({}, {"classes": 3}, "partial", "head"),
}


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        *((2, cause) for cause in LEVELS),
        *((3, cause) for cause in ("no scheduler was saved", "another optimizer", "a new head")),
        *((0, cause) for cause in ("another optimizer", "parameters in another order")),
    ],
)
def test_each_level_is_reached_by_a_real_cause(tmp_path, trained, stage, cause):
    before, after, level, words = LEVELS[cause]
    saved = trained(tmp_path, stage, **before)[0]["states"][4]
    ranks = run_ranks(runs.resume_and_step, stage, after, {"at_least": "partial"}, folder=tmp_path)
    assert ranks[0]["result"] == ranks[1]["result"]
    for found in ranks:
        result = found["result"]
        assert (result.level, result.client_state) == (level, {"seen": 4})
        assert next(iter(result.reasons)) == "full"
        assert words in list(result.reasons.values())[-1]
        assert (found["start"], found["lr"]) == (0 if level == "partial" else 4, 0.05)
        kept = [name for name in saved["weights"] if level != "partial" or not name.startswith("head")]
        assert_holds(found, saved, kept)
        if level == "partial":
            assert found["stepped"]["weights"]["head.weight"] == found["fresh"]["weights"]["head.weight"]


def test_with_its_shards_lost_stage_2_resumes_from_the_model_file(tmp_path, trained):
    saved = trained(tmp_path, 2)[0]["states"][4]
    for shard in (tmp_path / "run").glob(f"*/{SHARD}"):
        shard.unlink()
    for found in run_ranks(runs.resume_and_step, 2, folder=tmp_path):
        assert (found["error"], found["untouched"]) == ("below-level", True)
        assert 'at_least="weights"' in found["message"]
    for found in run_ranks(runs.resume_and_step, 2, None, WEIGHTS, folder=tmp_path):
        assert (found["result"].level, found["result"].tag, found["start"]) == ("weights", "global_step4", 0)
        assert "rank 1 is missing" in found["result"].reasons["no-optimizer"]
        assert_holds(found, {**saved, "masters": saved["weights"]})


def test_with_a_model_file_lost_stage_3_resumes_from_its_masters(tmp_path, trained):
    saved = trained(tmp_path, 3)[0]["states"][4]
    for model_file in (tmp_path / "run").glob("*/zero_pp_rank_1_*model_states.pt"):
        model_file.unlink()
    for found in run_ranks(runs.resume_and_step, 3, None, WEIGHTS, folder=tmp_path):
        assert found["result"].level == "weights"
        assert_holds(found, saved)


@pytest.mark.parametrize(("stage", "new_stage", "world_size"), [(2, 2, 3), (3, 3, 1), (3, 1, 2)])
def test_at_another_world_size_or_stage_the_masters_still_load(tmp_path, trained, stage, new_stage, world_size):
    saved = trained(tmp_path, stage)[0]["states"][4]
    for found in run_ranks(runs.resume_and_step, new_stage, None, NO_OPTIMIZER, world_size=world_size, folder=tmp_path):
        assert (found["result"].level, found["start"]) == ("no-optimizer", 4)
        assert "--world-size" in found["result"].reasons["full"]
        assert_holds(found, saved)


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        (2, {"zero": {"round_robin_gradients": True}}),
        (1, {"config": {"data_types": {"grad_accum_dtype": "fp32"}}}),
        (3, {"zero": {"sub_group_size": 30}, "frozen": True}),
    ],
    ids=["round robin", "BF16_Optimizer", "sub-groups and frozen"],
)
def test_masters_find_their_places_in_any_layout(tmp_path, trained, stage, settings):
    saved = trained(tmp_path, 2)[0]["states"][4]
    for found in run_ranks(
        runs.resume_and_step, stage, {**settings, "optimizer": "SGD"}, NO_OPTIMIZER, folder=tmp_path
    ):
        assert found["result"].level == "no-optimizer"
        assert_holds(found, saved, with_masters=False)


@pytest.mark.parametrize("stage", [1, 3])
def test_frozen_weights_that_were_left_out_do_not_lower_the_level(tmp_path, stage):
    settings = {"frozen": True}
    saved = run_ranks(runs.save_without_frozen, stage, folder=tmp_path)[0]["states"][4]
    for found in run_ranks(runs.resume_and_step, stage, settings, folder=tmp_path):
        assert found["result"].level == "full"
        assert_holds(found, saved, [name for name in saved["weights"] if not name.startswith("a.")])


def test_a_pipeline_resumes_each_stage_with_its_own_layers(tmp_path):
    whole = [weights for _, weights in run_ranks(runs.pipeline_run, folder=tmp_path)]
    resumed = run_ranks(runs.pipeline_run, "AdamW", 1, folder=tmp_path)
    assert resumed == [("full", {step: each[step] for step in (2, 3, 4)}) for each in whole]
    resumed = run_ranks(runs.pipeline_run, "SGD", 1, 2, folder=tmp_path)
    assert resumed == [("no-optimizer", {2: each[2]}) for each in whole]


def test_no_checkpoint_yet_is_a_fresh_start(tmp_path):
    for found in run_ranks(runs.resume_and_step, 2, folder=tmp_path):
        assert (bool(found["result"]), found["result"].level, found["loaded"]) == (False, None, found["fresh"])


@pytest.mark.parametrize(
    ("settings", "options", "broken_rank", "kind"),
    [
        ({"classes": 3}, WEIGHTS, None, "below-level"),
        (None, None, None, "nothing-usable"),
        (None, None, 1, "not-found"),
    ],
)
def test_all_ranks_refuse_together_and_leave_the_engine_alone(tmp_path, trained, settings, options, broken_rank, kind):
    trained(tmp_path, 3)
    for shard in (tmp_path / "run").glob(f"*/{SHARD}") if kind == "nothing-usable" else ():
        cut(shard)
    for found in run_ranks(runs.resume_and_step, 3, settings, options, None, broken_rank, folder=tmp_path):
        assert (found["error"], found["untouched"]) == (kind, True)


@pytest.mark.parametrize(("stage", "primary"), [(None, "restore.pt"), (3, "deepspeed_restore")])
def test_restorer_on_two_ranks_falls_back_to_its_backup_and_gives_the_same_losses(tmp_path, stage, primary):
    whole = run_ranks(runs.restorer_loop, stage, 5, folder=tmp_path)
    run = tmp_path / "run"
    cut(run / primary if stage is None else run / primary / "global_step4" / SHARD)
    for resumed, wanted in zip(run_ranks(runs.restorer_loop, stage, 5, 1, folder=tmp_path), whole, strict=True):
        assert (resumed["start"], resumed["losses"]) == (2, wanted["losses"][2:])
    found = ckpt("restore", run, "--json").expect(0).json
    assert (found["path"], found["global_steps"], found["level"]) == (str(run / primary), 4, "full")
    assert len(list(run.iterdir())) == len([primary, "its backup", "log", ".ckpt-set-aside"])
    assert torch.load(run / primary / "restore_ckpt.pt" if stage else run / primary)["ckpt_format"] == 1


def test_restorers_rotation_of_folders_may_stop_between_any_two_renames(tmp_path):
    (tmp_path / "moments").mkdir()
    moments, _ = run_ranks(runs.restorer_loop, 2, 6, 0, tmp_path / "moments", folder=tmp_path)
    steps = [ckpt("restore", each, "--apply", "--json").expect(0).json["global_steps"] for each in moments]
    assert steps == [4, 4, 6, 6, 6]  # the first rename is DeepSpeed's own, of `latest`
    assert all((each / "deepspeed_restore" / "restore_ckpt.pt").exists() for each in moments)
