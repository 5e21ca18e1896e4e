"""verl's FSDP rank files for another world size.

The truth is what verl's manager saved on the new ranks, in runs whose next step equalled the unbroken run's.
tests/generators/trainers/resize_with_verl.py made those.
"""

import shutil
import zipfile

import pytest
import torch

from ckpt_cli import CkptError
from ckpt_cli.core.containers.nodes import Global, Instance, TorchTensor, descendants
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.fsdp.sharded import RankReader
from ckpt_cli.core.layouts.fsdp.write.dtensors import require_resizable
from ckpt_cli.core.layouts.fsdp.write.folder import resized_folder
from ckpt_cli.core.layouts.options import ResizeOptions
from support import corpus, stores, trainers
from support.cli import ckpt, ckpt_process
from support.resizing import bytes_of

STORED = corpus.CORPUS / "verl-resized"
FSDP1, FSDP2, LORA = "fsdp1-3-to-2-sft", "fsdp2-2-to-1-sft", "fsdp1-lora-only"
STEP, TRACKER = "global_step_2", "latest_checkpointed_iteration.txt"


def source(case, folder):
    stored = STORED / case / "before"
    return shutil.copytree(stored if stored.is_dir() else trainers.run_of(case), folder / "run")


def resized(run, to, size, *flags, code=0):
    return ckpt("restore", run, "--to", to, "--world-size", size, "--json", "--no-fsync", *flags).expect(code)


def refusal(run, size=2, *flags):
    """The kind and the message."""
    error = resized(run, run.parent / "out", size, *flags, code=2).json["error"]["problems"][0]
    assert not (run.parent / "out").exists()
    return f"{error['kind']}: {error['message']}"


def nodes(path):
    return read_torch(Location(str(path)).open())


def spelled(node):
    """Every field and byte, but for cached hashes, which differ between processes."""
    if isinstance(node, TorchTensor):
        return node.dtype.name, node.shape, bytes_of(node.data)
    if isinstance(node, Instance):
        return spelled([node.maker, node.args, node.state])
    if isinstance(node, dict):
        fields = {key: spelled(value) for key, value in node.items() if key != "_hash"}
        return fields, spelled(getattr(node, "state", None))
    return (type(node).__name__, *map(spelled, node)) if isinstance(node, list | tuple) else node


def rank_files(folder, *stems):
    files = [file for stem in stems or ("model", "optim") for file in folder.rglob(f"{stem}_world_size_*")]
    assert files
    return {str(file.relative_to(folder)): spelled(nodes(file)) for file in files}


def edit(run, pattern, change):
    files = list(run.rglob(pattern))
    assert files
    for file in files:
        corpus.edit(file, change)


def first(saved):
    return next(iter(saved.values()))


@pytest.mark.parametrize(("case", "size"), [(FSDP1, 2), (FSDP2, 1), (LORA, 3)])
def test_the_files_are_those_that_verl_saves_on_the_new_ranks(case, size, tmp_path):
    out, after = tmp_path / "out", STORED / case / "after"
    report = resized(STORED / case / "before", out, size).json
    assert (report["path"], report["world_size"], report["zero_stage"]) == (str(out / STEP), size, None)
    assert corpus.snapshot(out).keys() == corpus.snapshot(after).keys()
    assert rank_files(out) == rank_files(after)
    for file in after.rglob("*"):
        ours = out / file.relative_to(after)
        if file.suffix in (".json", ".txt"):
            assert ours.read_text() == file.read_text()
        elif file.name.startswith("extra_state"):
            assert spelled(nodes(ours)["lr_scheduler"]) == spelled(nodes(file)["lr_scheduler"])
    assert ckpt("restore", out, "--json").expect(0).json["level"] == "full"
    assert (len(report["notes"]), report["warnings"]) == (2, [])


@pytest.mark.parametrize(("case", "size"), [(FSDP1, 3), ("verl-fsdp2", 3), ("verl-fsdp1", 3), ("torch2.5-fsdp1", 3)])
@pytest.mark.parametrize("between", [2, 13])
def test_there_and_back(case, size, between, tmp_path):
    run = source(case, tmp_path)
    resized(run, tmp_path / "there", between)
    back = resized(tmp_path / "there", tmp_path / "back", size).json["path"].rpartition("/")[2]
    assert rank_files(tmp_path / "back" / back) == rank_files(run / back)


@pytest.mark.parametrize(
    ("case", "flat"),
    [("verl-fsdp1-hybrid", "verl-fsdp1"), ("verl-hybrid", "verl-fsdp1"), ("torch2.5-fsdp2-hybrid", "torch2.5-fsdp1")],
)
def test_a_hybrid_mesh_becomes_one_axis(case, flat, tmp_path):
    result = resized(trainers.run_of(case), tmp_path / "out", 3)
    assert result.says("set `fsdp_size` to -1")
    trainers.assert_exact(tmp_path / "out", trainers.truth(case), tmp_path)
    name = "model_world_size_3_rank_1.pt"
    ours, real = (first(nodes(corpus.only(each, name))) for each in (tmp_path / "out", trainers.run_of(flat)))
    assert spelled(ours.args[3][1]["_spec"]) == spelled(real.args[3][1]["_spec"])


def test_fsdp1_on_one_rank_gets_whole_tensors_and_no_padding(tmp_path):
    resized(STORED / FSDP1 / "before", tmp_path / "out", 1)
    model, optimizer = (torch.load(corpus.only(tmp_path, f"{stem}_world*")) for stem in ("model", "optim"))
    assert {type(each) for each in model.values()} == {torch.Tensor}
    del model["lm_head.weight"]  # tied
    assert sum(len(each["exp_avg"]) for each in optimizer["state"].values()) == sum(map(torch.numel, model.values()))
    assert refusal((tmp_path / "out").rename(tmp_path / "run"), 2).startswith("placement: holds whole tensors")


def test_the_critic_the_data_and_the_ties_come_along(tmp_path):
    run, out = trainers.run_of("verl-fsdp2"), tmp_path / "out"
    result = resized(run, out, 4)
    assert result.says("leave `train_batch_size` and `ppo_mini_batch_size`")
    old, new = run / "global_step_4", out / "global_step_4"
    assert (new / "data.pt").read_bytes() == (old / "data.pt").read_bytes()
    trainers.assert_exact(new / "critic", trainers.truth("verl-fsdp2", "-critic"), tmp_path)
    for rank in range(4):
        extra = nodes(new / f"critic/extra_state_world_size_4_rank_{rank}.pt")
        assert spelled(extra) == spelled(nodes(old / f"critic/extra_state_world_size_3_rank_{rank % 3}.pt"))
    model = nodes(new / "actor/model_world_size_4_rank_0.pt")
    head, embedding = (model[name].args[3][1] for name in ("lm_head.weight", "model.embed_tokens.weight"))
    assert head["_local_tensor"].storage is embedding["_local_tensor"].storage


def test_tensors_of_a_gpu_are_written_for_the_cpu(tmp_path):
    run = source(FSDP2, tmp_path)
    for file in run.rglob("model_*.pt"):
        with zipfile.ZipFile(file) as archive:
            pickled = archive.read(f"{file.stem}/data.pkl")
        corpus.rezip(file, {"data.pkl": pickled.replace(b"\3\0\0\0cpu", b"\4\0\0\0cuda")})
    resized(run, tmp_path / "out", 3)
    saved = nodes(corpus.only(tmp_path / "out", "model*rank_2.pt"))
    made = [each for each in descendants(saved) if isinstance(each, Instance)]
    assert {each.args for each in made if each.maker == Global("torch", "device")} == {("cpu",)}
    assert {each.attributes["_device_type"] for each in made if each.class_name.endswith("DeviceMesh")} == {"cuda"}


def test_it_needs_no_torch(tmp_path):
    command = ["restore", STORED / FSDP1 / "before", "--to", tmp_path / "out", "--world-size", 2]
    ckpt_process(*command, prelude="import sys; sys.modules['torch'] = None").expect(0)


def test_a_folder_of_the_steps_name_is_the_step(tmp_path):
    assert resized(STORED / LORA / "before", tmp_path / STEP, 3).json["path"] == str(tmp_path / STEP)
    assert rank_files(tmp_path) == rank_files(STORED / LORA / "after")
    assert not list(tmp_path.rglob(TRACKER))


def test_at_a_url_the_tracker_appears_last(tmp_path):
    store, seen = stores.small_store("commit"), []
    store.on_change = lambda _: seen.append({name for name in store.contents("out") if "partial" not in name})
    resized(STORED / LORA / "before", f"{store.root}/out", 3)
    resized(STORED / LORA / "before", tmp_path / "out", 3)
    wanted = {name: content for name, content in corpus.snapshot(tmp_path / "out").items() if content}
    assert store.contents("out") == wanted
    assert all(names == wanted.keys() for names in seen if TRACKER in names)


@pytest.mark.parametrize("case", ["verl-fsdp2", FSDP1])
def test_force_replaces_another_size_of_the_step(case, tmp_path):
    run, out = source(case, tmp_path), tmp_path / "out"
    resized(run, out, 4)
    assert resized(run, out, 2, code=2).kinds("error") == ["exists"]
    resized(run, out, 2, "--force")
    resized(run, tmp_path / "fresh", 2)
    assert corpus.snapshot(out) == corpus.snapshot(tmp_path / "fresh")


def test_force_does_not_point_a_run_at_an_earlier_step(tmp_path):
    run, out = trainers.run_of("verl-fsdp2"), tmp_path / "out"
    resized(run, out, 2, "--tag", STEP)
    resized(run, out, 2, "--force")
    before = corpus.snapshot(out)
    assert before[TRACKER] == b"4"
    assert resized(run, out, 2, "--tag", STEP, "--force", code=2).kinds("error") == ["would-lose"]
    assert corpus.snapshot(out) == before


# The place in the data.


def sampler_of(path):
    state = torch.load(path)
    return state.get("_snapshot", {}).get("_main_snapshot", state)["_sampler_iter_state"]


@pytest.mark.parametrize("case", [FSDP1, FSDP2])
@pytest.mark.parametrize(("size", "words"), [(4, "`data.train_batch_size` at 12"), (5, "to 10 or 15")])
def test_each_new_loader_skips_its_share_of_the_samples(case, size, words, tmp_path):
    assert resized(STORED / case / "before", tmp_path / "out", size).says(words)
    assert [sampler_of(file) for file in tmp_path.rglob("data_*.pt")] == [{"samples_yielded": 24 // size}] * size


def test_one_loader_for_all_ranks_stays_as_it_is(tmp_path):
    run = source(FSDP2, tmp_path)
    (run / STEP / "data_1.pt").unlink()
    assert resized(run, tmp_path / "out", 3).says("One loader")
    assert corpus.only(tmp_path / "out", "data_*").read_bytes() == (run / STEP / "data_0.pt").read_bytes()


def test_ranks_that_share_a_loader_go_on_sharing_one(tmp_path):
    run = tmp_path / "run"
    resized(STORED / FSDP2 / "before", run, 4)
    for rank in (2, 3):
        (run / STEP / f"data_{rank}.pt").unlink()
    assert refusal(run, 3).startswith("sequence-parallel")
    assert resized(run, tmp_path / "out", 6).says("`ulysses_sequence_parallel_size` at 2")
    assert [sampler_of(file) for file in (tmp_path / "out").rglob("data_*.pt")] == [{"samples_yielded": 4}] * 3


def test_a_lost_loader_is_refused(tmp_path):
    run = source(FSDP1, tmp_path)
    (run / STEP / "data_2.pt").unlink()
    assert refusal(run).startswith("data-position: has 2 data_N.pt files")


def test_a_gap_among_the_loaders_is_refused(tmp_path):
    run = tmp_path / "run"
    resized(STORED / FSDP2 / "before", run, 4)
    for rank in (1, 3):
        (run / STEP / f"data_{rank}.pt").unlink()
    assert refusal(run).startswith("data-position: has 2 data_N.pt files")


def test_the_loader_of_one_gpu_is_refused(tmp_path):
    run = shutil.copytree(STORED / FSDP2 / "after", tmp_path / "run")
    assert refusal(run).startswith("data-position: is of a run on one GPU")


@pytest.mark.parametrize(
    ("pattern", "change", "words"),
    [
        ("data_1.pt", lambda saved: saved["_sampler_iter_state"].update(samples_yielded=6), "different places"),
        ("data_*.pt", lambda saved: saved["_sampler_iter_state"].update(sampler_state={"at": 1}), "dealt out"),
        ("data_*.pt", lambda saved: saved.pop("_sampler_iter_yielded"), "dealt out"),
        ("data_*.pt", lambda saved: saved.update(dataset_state={"at": 1}), "dealt out"),
    ],
)
def test_a_place_in_the_data_that_is_not_one_count_is_refused(pattern, change, words, tmp_path):
    run = source(FSDP2, tmp_path)
    edit(run, pattern, change)
    found = refusal(run, 3)
    assert found.startswith("data-position")
    assert words in found


# What the files do not settle.


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("verl-columns", "is not cut by its rows"),
        ("verl-strided", "is not FSDP's alone"),
        ("verl-sharded-tensors", "is no DTensor"),
        ("accelerate-ranks", "not-deepspeed: holds neither"),
    ],
)
def test_other_ways_to_shard_are_refused(case, words, tmp_path):
    assert words in refusal(source(case, tmp_path), 5)


def in_state(**values):
    return lambda saved: first(saved["state"]).update(values)


def in_mesh(**fields):
    return lambda saved: vars(first(saved).device_mesh).update(fields)


def as_original_parameters(saved):
    saved["param_groups"][0]["params"] += range(100, 120)


def in_two_groups(saved):
    (group,) = saved["param_groups"]
    saved["param_groups"] = [group | {"params": part} for part in (group["params"][:1], group["params"][1:])]


@pytest.mark.parametrize(
    ("case", "pattern", "change", "words"),
    [
        (FSDP2, "model_*", in_mesh(_peers=2), "newer-format"),
        (FSDP2, "optim_*", in_state(absmax=torch.ones(3)), "optimizer-state: `absmax`"),
        (FSDP1, "optim_*", in_state(qmap=torch.ones(256)), "optimizer-state: `qmap`"),
        (FSDP1, "optim_*", in_state(exp_avg=torch.ones(64, dtype=torch.uint8)), "optimizer-state: `exp_avg`"),
        (FSDP1, "optim_*", in_state(history=[1.0]), "optimizer-state: `history`"),
        (FSDP1, "optim_*rank_1.pt", in_state(norm=1.0), "optimizer-state: `norm`"),
        (FSDP2, "optim_*", lambda saved: saved.update({"state.a.step": 2}), "optimizer-state: is not the state dict"),
        (FSDP1, "optim_*rank_1.pt", lambda saved: saved["state"].pop(1), "flat-parameters: its ranks hold fragments"),
        (FSDP1, "optim_*", as_original_parameters, "flat-parameters: its optimizer has 23"),
        (LORA, "optim_*", as_original_parameters, "flat-parameters: its optimizer has 31"),
        (FSDP1, "optim_*", in_two_groups, "flat-parameters: has 2 groups"),
        (FSDP1, "model_*", lambda saved: saved.pop("model.norm.weight"), "do not add up"),
        (FSDP2, "optim_*rank_1.pt", lambda saved: first(saved["state"]).pop("exp_avg"), "they disagree"),
        (FSDP2, "optim_*rank_1.pt", lambda saved: first(saved["state"]).update(saved["state"][1]), "they disagree"),
        (FSDP2, "model_*", in_mesh(_flatten_mapping={"all": 1}), "is not FSDP's alone"),
        ("verl-hybrid", "model_*", in_mesh(_mesh_dim_names=("dp", "tp")), "is not FSDP's alone"),
        (FSDP2, "optim_*rank_1.pt", lambda saved: saved["state"][1]["step"].add_(1), "replicas-differ"),
        (
            FSDP2,
            "optim_*rank_1.pt",
            lambda saved: setattr(saved["state"][1]["exp_avg"], "_local_tensor", torch.ones(4, 8).half()),
            "cannot be put together",
        ),
    ],
)
def test_an_edited_save_is_refused(case, pattern, change, words, tmp_path):
    run = source(case, tmp_path)
    edit(run, pattern, change)
    assert words in refusal(run, 4)


def test_small_equal_weights_can_leave_a_flat_size_open(tmp_path):
    """The head's bias has two elements, which is less than the padding of 13 ranks."""
    run = tmp_path / "run"
    resized(trainers.run_of("verl-fsdp1"), run, 13)
    edit(run, "model_*", lambda saved: saved.update({"head.twin": saved["head.bias"]}))
    assert "which of its equal weights are tied" in refusal(run, 1)
    resized(run, tmp_path / "settled", 13)


def test_a_hybrid_mesh_must_have_copies_on_its_first_axis():
    file = Location(str(trainers.run_of("verl-hybrid") / STEP / "actor/model_world_size_4_rank_0.pt")).open()
    tensor = first(read_torch(file))
    mesh, spec = RankReader(file).held("w", tensor).mesh, tensor.args[3][1]["_spec"].state
    spec["placements"] = spec["placements"][-1:] * 2
    with pytest.raises(CkptError, match="is not cut by its rows alone"):
        require_resizable("w", tensor, mesh, 4, file)


@pytest.mark.parametrize(
    ("change", "kind"), [(trainers.truncate, "truncated"), (lambda file: torch.save([], file), "unexpected-structure")]
)
def test_a_file_that_changes_after_the_save_was_judged_is_refused(change, kind, tmp_path):
    folder = source(FSDP2, tmp_path) / STEP
    change(folder / "model_world_size_2_rank_1.pt")
    with pytest.raises(CkptError) as raised:
        resized_folder(Location(str(folder)), ResizeOptions(3))
    assert raised.value.kind == kind


def test_the_version_of_fsdp_must_be_recorded(tmp_path):
    run = source(LORA, tmp_path)
    corpus.only(run, "fsdp_config.json").unlink()
    assert refusal(run, 3).startswith("missing-file: neither")


def test_zeros_flags_are_refused(tmp_path):
    assert refusal(source(FSDP2, tmp_path), 3, "--stage", 3).startswith("usage")


def test_rank_files_of_an_unknown_model_are_refused(tmp_path):
    run = source(LORA, tmp_path)
    shutil.copytree(run / STEP / "actor", run / STEP / "extra/teacher")
    assert refusal(run, 3).startswith("unexpected-structure")


def test_skyrl_is_refused(tmp_path):
    run = source(LORA, tmp_path)
    (run / STEP / "actor").rename(run / STEP / "policy")
    assert "SkyRL" in refusal(run, 3)


@pytest.mark.parametrize(
    ("case", "name", "size"),
    [
        ("verl-fsdp2", "actor/optim_world_size_3_rank_1.pt", 2),
        ("verl-fsdp2", "critic/model_world_size_3_rank_2.pt", 2),
        ("verl-fsdp2", "actor/extra_state_world_size_3_rank_2.pt", 1),  # no new rank takes it
        ("verl-hybrid", "actor/model_world_size_4_rank_3.pt", 3),  # a replica
    ],
)
def test_a_flipped_bit_anywhere_is_found(case, name, size, tmp_path):
    run = source(case, tmp_path)
    file = run / "global_step_4" / name
    tensors = [each for each in descendants(nodes(file)) if isinstance(each, TorchTensor)]
    largest = max((each for each in tensors if each.numel == each.typed.numel), key=lambda each: each.numel)
    corpus.flip_bit(file, corpus.entry_offset(file, f"data/{largest.storage.key}"), bit=0)
    # Without an optimizer the earlier step is no better, so there the command refuses.
    result = resized(run, tmp_path / "out", size, code=2 if case == "verl-hybrid" else 0)
    assert "crc-mismatch" in result.out
    assert (tmp_path / "out" / STEP).exists() == (result.code == 0)
    assert not (tmp_path / "out/global_step_4").exists()


@pytest.mark.parametrize(
    ("case", "pattern", "tensor_in", "kind"),
    [
        (FSDP2, "model_*rank_1.pt", lambda saved: first(saved)._local_tensor, "non-finite"),
        (FSDP2, "optim_*rank_1.pt", lambda saved: saved["state"][1]["exp_avg"]._local_tensor, "optimizer-nan"),
        (FSDP1, "optim_*rank_1.pt", lambda saved: saved["state"][1]["exp_avg"], "optimizer-nan"),
    ],
)
def test_nan_is_not_carried_into_a_new_run(case, pattern, tensor_in, kind, tmp_path):
    run = source(case, tmp_path)
    edit(run, pattern, lambda saved: tensor_in(saved).fill_(torch.nan))
    assert kind in resized(run, tmp_path / "out", 4, code=2).kinds("error")
    assert not (tmp_path / "out").exists()
