"""Rank files that real FSDP wrote, against the live model."""

import shutil

import pytest
import torch

from support import corpus
from support.cli import ckpt
from support.trainers import assert_exact, converted, copy_of, refusal, run_of, swap, truncate, truth

EXACT = [
    *("verl-fsdp2", "verl-hybrid", "verl-fsdp1", "verl-fsdp1-hybrid", "verl-sharded-tensors", "verl-columns"),
    *("verl-strided", "verl-lora", "accelerate-ranks"),
    *("torch2.5-fsdp2-hybrid", "torch2.5-strided", "torch2.5-fsdp1", "torch2.5-sharded-tensors"),
]


def rank_file(run, rank, step=None):
    """The model's file, by default in the newest step."""
    files = [*run.glob(f"*/actor/model_*_rank_{rank}.pt"), *run.glob(f"*/pytorch_model*_rank{rank}.bin")]
    return max(each for each in files if step is None or each.relative_to(run).parts[0].endswith(str(step)))


@pytest.mark.parametrize("case", EXACT)
def test_converts_bit_for_bit_and_verifies(case, tmp_path):
    assert assert_exact(run_of(case), truth(case), tmp_path)["layout"] == "fsdp"
    assert ckpt("inspect", run_of(case), "--verify", "--json").expect(0).json["verify"]["not_checkable"] == []


@pytest.mark.parametrize("case", ["verl-fsdp2", "accelerate-ranks"])
def test_one_ranks_file_means_its_whole_set(case, tmp_path):
    assert_exact(rank_file(run_of(case), 1, step=2), truth(case, "-2"), tmp_path)


def test_experts_on_a_part_of_the_ranks_are_unread_and_no_damage(tmp_path):
    """As under VeOmni, each group of ranks has other experts, in a DTensor on the mesh of that group."""
    folder = tmp_path / "actor"
    folder.mkdir()
    for rank in range(4):
        saved = torch.load(rank_file(run_of("verl-columns"), rank % 2), weights_only=False)
        name, experts = next((name, each) for name, each in saved.items() if hasattr(each, "_local_tensor"))
        experts._local_tensor += rank // 2
        experts.device_mesh._rank = rank
        torch.save({name: experts}, folder / f"model_world_size_4_rank_{rank}.pt")
    problem = refusal(folder, tmp_path)
    assert problem["kind"] == "placement"
    assert "expert parallelism" in problem["message"]


def test_a_tie_is_kept():
    tensors = ckpt("inspect", run_of("verl-fsdp2"), "--json").expect(0).json["tensors"]
    assert {each["name"]: each["tied_to"] for each in tensors if each["tied_to"]} == {
        "lm_head.weight": "model.embed_tokens.weight"
    }


@pytest.mark.parametrize(
    ("case", "rank"),
    [
        ("verl-fsdp2", 0),
        ("verl-sharded-tensors", 2),
        ("verl-strided", 5),
        ("accelerate-ranks", 2),
        ("torch2.5-fsdp1", 2),
    ],
)
def test_a_lost_rank_is_named(case, rank, tmp_path):
    run = copy_of(case, tmp_path)
    lost = rank_file(run, rank)
    for each in lost.parent.glob(f"*rank*{rank}.*"):
        each.unlink()
    problem = refusal(run, tmp_path)
    assert problem["kind"] == "missing-rank"
    assert lost.name in problem["message"]
    assert ckpt("inspect", run, "--json").expect(1).kinds("problems") == ["missing-rank"]


@pytest.mark.parametrize("case", ["verl-hybrid", "verl-fsdp1-hybrid", "torch2.5-fsdp2-hybrid"])
def test_a_replica_stands_in_until_all_are_lost(case, tmp_path):
    run = copy_of(case, tmp_path)
    rank_file(run, 0).unlink()
    found, result = converted(run, tmp_path)
    corpus.assert_same_bits(found, truth(case))
    assert result.kinds("warnings") == ["missing-rank"]
    assert ckpt("inspect", run, "--json").expect(1).kinds("problems") == ["missing-rank"]
    rank_file(run, 3 if case.startswith("torch") else 2).unlink()
    assert refusal(run, tmp_path)["kind"] == "missing-rank"


@pytest.mark.parametrize("case", ["verl-fsdp2", "verl-sharded-tensors", "accelerate-ranks"])
def test_a_truncated_file_is_named(case, tmp_path):
    run = copy_of(case, tmp_path)
    truncate(rank_file(run, 1))
    problem = refusal(run, tmp_path)
    assert (problem["kind"], problem["path"]) == ("truncated", str(rank_file(run, 1)))


@pytest.mark.parametrize("is_named_inside", [True, False])
@pytest.mark.parametrize("case", ["verl-fsdp2", "verl-sharded-tensors", "accelerate-ranks", "torch2.5-fsdp1"])
def test_swapped_files_are_refused(case, is_named_inside, tmp_path):
    run = copy_of(case, tmp_path)
    files = rank_file(run, 0), rank_file(run, 1)
    for file in () if is_named_inside else files:  # as when torch.save is given an open file
        file.write_bytes(file.read_bytes().replace(f"{file.stem}/".encode(), b"a" * len(file.stem) + b"/"))
    swap(*files)
    assert refusal(run, tmp_path)["kind"] == "wrong-rank"


@pytest.mark.parametrize("case", ["verl-fsdp2", "accelerate-ranks"])
def test_another_steps_file_is_refused_and_casts_doubt_on_that_step(case, tmp_path):
    run = copy_of(case, tmp_path)
    shutil.copy(rank_file(run, 1, step=2), rank_file(run, 1, step=4))
    problem = refusal(run, tmp_path)
    assert (problem["kind"], problem["path"]) == ("mixed-steps", str(rank_file(run, 1)))
    assert refusal(rank_file(run, 1, step=2), tmp_path)["kind"] == "mixed-steps"
    assert ckpt("restore", run, "--json").expect(2).kinds("error") == ["mixed-steps"]
    assert ckpt("restore", run, "--json", "--accept", "mixed-steps").json["global_steps"] == 2


def test_a_step_that_changed_nothing_is_no_damage(tmp_path):
    run = copy_of("accelerate-ranks", tmp_path)
    shutil.copytree(run / "checkpoint-4", run / "checkpoint-6")
    assert_exact(run, truth("accelerate-ranks"), tmp_path)


def test_another_steps_rank_is_refused_when_that_step_is_gone(tmp_path):
    """By the scheduler's count in its extra state, or by its replica."""
    for case, kind in (("verl-fsdp2", "mixed-steps"), ("verl-hybrid", "replicas-differ")):
        run = copy_of(case, tmp_path / case)
        for file in run.glob("global_step_2/actor/*_rank_1.pt"):
            shutil.copy(file, run / "global_step_4/actor")
        shutil.rmtree(run / "global_step_2")
        assert refusal(run, tmp_path)["kind"] == kind


@pytest.mark.parametrize("is_view", [False, True])
def test_plain_tensors_must_agree(is_view, tmp_path):
    """A view has no CRC of its own, so its values are compared: here beyond what a sample sees."""
    values = [torch.zeros(400), torch.zeros(400)]
    for difference in (0, 1):
        values[1][100] = difference
        for rank, each in enumerate(values):
            each[300:] = rank * is_view
            torch.save({"table": each[:200] if is_view else each}, tmp_path / f"model_world_size_2_rank_{rank}.pt")
        if difference:
            assert refusal(tmp_path, tmp_path / "out")["kind"] == "replicas-differ"
        else:
            assert_exact(tmp_path, {"table": torch.zeros(200 if is_view else 400)}, tmp_path / "out")


@pytest.mark.parametrize(("case", "kind"), [("verl-partial", "placement"), ("accelerate-flat", "flat-parameters")])
def test_what_cannot_be_put_together_is_refused_by_name(case, kind, tmp_path):
    assert refusal(run_of(case), tmp_path)["kind"] == kind


def test_two_saves_in_one_folder_are_refused(tmp_path):
    run = copy_of("verl-fsdp1", tmp_path)
    shutil.copy(rank_file(run_of("verl-columns"), 0), run / "global_step_2/actor")
    assert refusal(run, tmp_path)["kind"] == "mixed-world-sizes"


def test_one_of_accelerates_several_models_must_be_chosen(tmp_path):
    run = copy_of("accelerate-ranks", tmp_path)
    for rank in range(3):
        content = rank_file(run, rank, step=2).read_bytes().replace(b"fsdp_0_", b"fsdp_1_")
        (run / f"checkpoint-4/pytorch_model_fsdp_1_rank{rank}.bin").write_bytes(content)
    assert refusal(run, tmp_path)["kind"] == "ambiguous-key"
    assert_exact(run, truth("accelerate-ranks", "-2"), tmp_path, "--key", "pytorch_model_fsdp_1")
