"""Slimming loses the optimizer's state and nothing else, or leaves the save alone and says why."""

import json
import os
import shutil
import zipfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpt_cli
from ckpt_cli.core.operations.prune import apply
from support import corpus, trainers, whole_runs
from support.cli import ckpt, ckpt_process
from support.crashed_runs import MODEL_FILE, SHARD
from support.pruning import ONE, actions, prune
from support.whole_runs import aged, save_dcp, trained

RELEASED = corpus.ROOT / "tests" / "compatibility" / "abd4c46" / "stored" / "slimmed"
RANK_FILE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"


def left_alone(run, *flags):
    """The problem for which the older of two checkpoints is as it was."""
    before = corpus.snapshot(aged(run))
    older, newer = prune(run, *ONE, *flags, code=1)["checkpoints"]
    assert (older["action"], newer["action"], corpus.snapshot(run)) == ("leave", "keep", before)
    return older["problems"][0]


def test_a_checkpoint_nested_in_a_step_stays(tmp_path):
    run = whole_runs.distributed(tmp_path, (1, 2))
    nested = corpus.snapshot(save_dcp(trained(7), run / "step-1" / "teacher"))
    assert actions(prune(aged(run), *ONE)) == ["slim", "keep"]
    assert corpus.snapshot(run / "step-1" / "teacher") == nested
    ckpt("convert-zero", run / "step-1", tmp_path / "ema.safetensors", "--key", "ema").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "ema.safetensors"), trained(-1)["model"])


@pytest.mark.parametrize("is_same", [True, False])
def test_every_ranks_client_state_stays_and_a_part_is_not_taken_for_the_whole(is_same, tmp_path):
    run = whole_runs.tags(tmp_path, (1, 2))
    tag, parts = run / "global_step1", [torch.rand(4)] * 2 if is_same else [torch.rand(4), torch.rand(4)]
    for rank, part in enumerate(parts):
        corpus.edit(tag / RANK_FILE.format(rank), lambda saved, part=part: saved.update(ema={"a.weight": part}))
    prune(aged(run), *ONE)
    saved = torch.load(tag / "slimmed_tag.pt", weights_only=False)
    held = [saved["client_state"], *saved["rest"].values()]
    assert [each["ema"]["a.weight"].tolist() for each in held if "ema" in each] == [
        part.tolist() for part in parts[: 1 if is_same else 2]
    ]
    result = ckpt("convert-zero", tag, tmp_path / "ema.pt", "--key", "ema", "--json")
    assert result.code == 0 if is_same else result.kinds("error") == ["one-rank"]
    prune(aged(run), *ONE, "--dtype", "bf16")
    assert torch.load(tag / "slimmed_tag.pt", weights_only=False)["rest"].keys() == saved["rest"].keys()


@pytest.mark.parametrize("flags", [(), ("--dtype", "bf16")])
@pytest.mark.parametrize("length", [10, 2 << 20])
def test_safetensors_metadata_stays(length, flags, tmp_path):
    run, noted = whole_runs.trainer(tmp_path, (10, 20)), {"format": "np", "lora_adapter_metadata": "é" + "a" * length}
    path = run / "checkpoint-10" / "model.safetensors"
    save_file({"w.weight": torch.ones(4, 4)}, path, noted)
    assert actions(prune(aged(run), *ONE, *flags)) == ["slim", "keep"]
    assert noted.items() <= safe_open(path, "pt").metadata().items()
    assert prune(run, *ONE, *flags)["checkpoints"][0]["reasons"] == ["slimmed already"]


def another_owner():
    groups = [group for group in os.getgroups() if group != os.getegid()]
    if os.geteuid() and not groups:
        pytest.skip("this account can give a file to no other user or group")
    return (os.geteuid(), groups[0]) if os.geteuid() else (1234, 4321)


def status_of(path):
    status = path.stat()
    return status.st_uid, status.st_gid, status.st_mode, int(status.st_mtime)


@pytest.mark.parametrize(
    ("make", "old", "new"),
    [
        (whole_runs.trainer, "checkpoint-1/model.safetensors", "checkpoint-1/model.safetensors"),
        (whole_runs.tags, f"global_step1/{SHARD}", "global_step1/slimmed_tag.pt"),
    ],
)
def test_owner_group_mode_and_age_stay(make, old, new, tmp_path):
    run = make(tmp_path, (1, 2))
    for path in run.rglob("*"):
        os.chown(path, *another_owner())
        os.utime(path, (1_700_000_000,) * 2)
        path.chmod(0o750 if path.is_dir() else 0o640)
    before = status_of(run / old), status_of((run / old).parent)
    assert actions(prune(run, *ONE)) == ["slim", "keep"]
    assert (status_of(run / new), status_of((run / new).parent)) == before


def test_files_of_several_owners_are_left(tmp_path):
    run = whole_runs.tags(tmp_path, (1, 2))
    os.chown(run / "global_step1" / SHARD, *another_owner())
    assert "several owners" in left_alone(run)["message"]


def test_files_that_cannot_be_given_back_are_left(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    run = whole_runs.trainer(tmp_path, (1, 2))
    os.chown(run / "checkpoint-1" / "model.safetensors", *another_owner())
    monkeypatch.setattr(os, "chown", refuse)
    assert left_alone(run)["hint"] == "Run prune as that user."


def wrapped_optimizer(step):
    torch.save({"base": trained(1)["optimizer"], "slow_weights": [torch.rand(3)]}, step / "optimizer.pt")


def safetensors_as_optimizer(step):
    save_file({"a.weight": torch.rand(999)}, step / "optimizer.pt")


def text_as_optimizer(step):
    (step / "optimizer.pt").write_text("notes on the optimizer")


def with_another_entry(step):
    with zipfile.ZipFile(step / "optimizer.pt", "a") as archive:
        archive.writestr("optimizer/notes.txt", "mine")


def two_saves_in_a_file(step):
    with open(step / "optimizer.pt", "wb") as file:
        for content in trained(1)["optimizer"], trained(1)["model"]:
            torch.save(content, file, _use_new_zipfile_serialization=False)


def average_in_optimizers_folder(step):
    save_dcp({"optimizer": trained(1)["optimizer"], "ema": {"state": trained(2)["model"]}}, step / "optimizer_0")
    save_dcp({"optimizer": trained(2)["optimizer"]}, step.with_name("checkpoint-2") / "optimizer_0")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (wrapped_optimizer, "slow_weights"),
        (safetensors_as_optimizer, "a.weight"),
        (text_as_optimizer, "is not known"),
        (with_another_entry, "notes.txt"),
        (two_saves_in_a_file, "goes on after"),
        (average_in_optimizers_folder, "ema.state."),
    ],
)
def test_an_optimizers_file_that_holds_more_is_left(spoil, words, tmp_path):
    run = whole_runs.trainer(tmp_path, (1, 2))
    spoil(run / "checkpoint-1")
    problem = left_alone(run)
    assert (problem["kind"], words in problem["message"]) == ("would-lose", True)


def test_an_optimizers_folder_goes(tmp_path):
    run = whole_runs.trainer(tmp_path, (1, 2))
    for step in list(run.iterdir()):
        save_dcp({"optimizer": trained(1)["optimizer"]}, step / "optimizer_0")
    assert actions(prune(aged(run), *ONE)) == ["slim", "keep"]
    assert not (run / "checkpoint-1" / "optimizer_0").exists()


def test_sharded_tensors_beside_the_model_are_left(tmp_path):
    run = trainers.copy_of("verl-fsdp2", tmp_path)
    actor, critic = (run / "global_step_2" / role for role in ("actor", "critic"))
    state = actor / "extra_state_world_size_3_rank_1.pt"
    torch.save({"ema": torch.load(critic / "model_world_size_3_rank_1.pt", weights_only=False)}, state)
    assert "sharded or special tensors" in left_alone(run)["message"]


def test_masters_without_names_are_not_slimmed_away_unasked(tmp_path):
    case, step = "megatron-dist-buckets", "iter_0000001"
    run = trainers.copy_of("megatron-dist", tmp_path)
    shutil.rmtree(run / step)
    shutil.copytree(trainers.run_of(case) / step, run / step)
    before = corpus.snapshot(aged(run) / step)
    assert "--dtype bf16 accepts that" in ckpt("prune", run, "--keep-last", "1", "--apply", "--json").out
    assert corpus.snapshot(run / step) == before
    ckpt("prune", run, "--keep-last", "1", "--dtype", "bf16", "--apply").expect(0)
    assert [each.name for each in (run / step).iterdir()] == ["slimmed.pt"]
    trainers.assert_exact(run / step, trainers.truth(case), tmp_path)


def test_a_data_file_that_the_index_does_not_name_is_left(tmp_path):
    run = whole_runs.distributed(tmp_path, (1, 2))
    shutil.copy(run / "step-2" / "__0_0.distcp", run / "step-1" / "__7_0.distcp")
    problem = left_alone(run)
    assert (problem["kind"], os.path.basename(problem["path"])) == ("would-lose", "__7_0.distcp")
    assert "what it holds is not known" in problem["message"]


@pytest.mark.parametrize("flags", [(), ("--delete",)])
def test_a_link_to_a_file_beside_it_is_not_followed(flags, tmp_path):
    step = whole_runs.trainer(tmp_path, (1, 2)) / "checkpoint-1"
    (step / "model.safetensors").rename(step / "mine")
    (step / "model.safetensors").symlink_to("mine")
    assert left_alone(step.parent, *flags)["kind"] == "unsafe-path"


def zero_2(folder):
    """Two tags, whose model files have a copy of the masters."""
    run = corpus.copy_of("z2-bf16-w2-three-tags", folder)
    shutil.rmtree(run / "best")
    return run


def change_copies(tag, count, change=torch.neg):
    def edit(saved):
        names = sorted(saved["module"], key=lambda name: -saved["module"][name].numel())[:count]
        saved["module"] |= {name: change(saved["module"][name]) for name in names}

    corpus.edit(tag / MODEL_FILE, edit)


def one_element(tensor):
    changed = tensor.clone()
    changed.view(-1)[tensor.numel() // 3] += 1
    return changed


@pytest.mark.parametrize(("count", "change"), [(1, torch.neg), (99, torch.neg), (1, one_element)])
def test_a_model_file_that_says_more_than_its_masters_is_left(count, change, tmp_path):
    run = zero_2(tmp_path)
    change_copies(run / "global_step9", count, change)
    assert left_alone(run)["kind"] == "masters-differ-from-copy"


def test_a_torn_tag_is_left(tmp_path):
    run = zero_2(tmp_path)
    shutil.copy(run / "global_step10" / MODEL_FILE, run / "global_step9")
    (run / "global_step9").rename(run / "before")
    corpus.edit(run / "before" / MODEL_FILE, lambda saved: saved.update(global_steps=1))
    assert left_alone(run)["kind"] == "mixed-steps"


def test_weights_with_nan_are_left(tmp_path):
    run = whole_runs.trainer(tmp_path, (1, 2))
    save_file({"w.weight": torch.full((4, 4), torch.nan)}, run / "checkpoint-1" / "model.safetensors")
    assert left_alone(run)["kind"] == "non-finite"


def test_a_save_without_its_weights_keeps_its_optimizer(tmp_path):
    run = whole_runs.trainer(tmp_path, (1, 2))
    (run / "checkpoint-1" / "model.safetensors").unlink()
    assert left_alone(run)["kind"] == "no-weights"


@pytest.mark.parametrize("flags", [(), ("--delete",)])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda tag: change_copies(tag, 1),
        lambda tag: change_copies(tag, 1, lambda each: each * torch.nan),
        lambda tag: shutil.copy(tag.with_name("global_step9") / SHARD, tag),
    ],
    ids=["differs", "nan", "torn"],
)
def test_nothing_goes_on_the_word_of_an_unsound_save(spoil, flags, tmp_path):
    run = zero_2(tmp_path)
    spoil(run / "global_step10")
    before = corpus.snapshot(aged(run))
    assert len(prune(run, *ONE, *flags)["warnings"]) == 1
    assert corpus.snapshot(run) == before


def test_weights_that_read_back_otherwise_under_a_sound_checksum_replace_nothing(tmp_path, monkeypatch):
    run = whole_runs.trainer(tmp_path, (1, 2))
    monkeypatch.setattr(apply.page_cache, "drop_file", lambda path: save_file({"w.weight": torch.zeros(4, 4)}, path))
    assert left_alone(run)["kind"] == "not-written"


def test_other_values_that_read_back_otherwise_replace_nothing(tmp_path, monkeypatch):
    def spoil(path):
        corpus.flip_bit(path, path.read_bytes().index(corpus.raw_bytes(shadow)))

    run = whole_runs.lightning(tmp_path, (10, 20), best=20)
    shadow = torch.load(run / "step=10.ckpt")["ema"]["shadow"]
    monkeypatch.setattr(apply.page_cache, "drop_file", spoil)
    assert left_alone(run)["kind"] == "crc-mismatch"


@pytest.mark.parametrize("flags", [(), ("--delete",)])
def test_an_index_cannot_send_prune_to_another_checkpoints_files(flags, tmp_path):
    run = whole_runs.trainer(tmp_path, (1, 2))
    (run / "checkpoint-1" / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": {"w.weight": "../checkpoint-2/model.safetensors"}}
    (run / "checkpoint-1" / "model.safetensors.index.json").write_text(json.dumps(index))
    assert left_alone(run, *flags)["kind"] == "unsafe-path"


def test_torchtitan_still_counts_a_slimmed_step_as_a_checkpoint(tmp_path):
    run = aged(trainers.copy_of("torchtitan-llama", tmp_path))
    prune(run, *ONE)
    assert sorted(os.listdir(run / "step-1")) == ["model.safetensors.index.json", "slimmed.pt"]
    prune(aged(run), *ONE, "--delete")
    assert os.listdir(run) == ["step-2"]


@pytest.mark.parametrize("flags", [(), ("--delete",)])
def test_the_plan_lists_every_file(flags, tmp_path):
    run = whole_runs.tags(tmp_path, (1, 2))
    names = os.listdir(run / "global_step1")
    short, full = (ckpt("prune", run, *ONE[:2], *flags, *more).expect(0).out for more in ((), ("--all",)))
    unwrapped = "".join(full.split())
    assert [(name in short, name in unwrapped) for name in names] == [(False, True)] * 4
    assert ("slimmed_tag.pt" in unwrapped) == (not flags)


@pytest.mark.parametrize(
    "flags", [("--delete", "--dtype", "fp32"), ("--force",), ("--no-fsync",), ("--accept", "non-finite")]
)
def test_a_flag_that_would_do_nothing_is_an_error(flags, tmp_path):
    run = whole_runs.trainer(tmp_path, (1, 2))
    before = corpus.snapshot(run)
    assert ckpt_process("prune", run, *ONE, *flags, "--json").expect(2).kinds("error") == ["usage"]
    assert corpus.snapshot(run) == before


def test_keep_every_needs_steps(tmp_path):
    for epoch in (1, 2):
        torch.save(trained(epoch) | {"epoch": epoch}, tmp_path / f"epoch_{epoch}.pt")
    assert prune(aged(tmp_path), *ONE, "--keep-every", 2, code=2)["error"]["kind"] == "usage"
    assert actions(prune(tmp_path, *ONE, "--delete")) == ["delete", "keep"]


def test_a_url_is_refused():
    with pytest.raises(ckpt_cli.CkptError) as raised:
        ckpt_cli.prune("memory://run", keep_last=1)
    assert raised.value.kind == "remote-apply"


def test_an_earlier_release_kept_only_the_first_ranks_client_state(tmp_path):
    run = whole_runs.tags(tmp_path, (2,))
    tag = shutil.copytree(RELEASED / "ema", run / "global_step1")
    for flags in ((), ("--dtype", "bf16")):
        assert actions(prune(aged(run), *ONE, *flags))[0] == ("slim" if flags else "keep")
        result = ckpt("convert-zero", tag, tmp_path / "ema.pt", "--key", "ema", "--json")
        assert result.kinds("error") == ["one-shard"]
