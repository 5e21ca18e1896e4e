"""The files around the tag, the advice, and sources that are out of the ordinary."""

import shutil

import pytest
import torch

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.runs.opening import open_checkpoint
from support import corpus
from support.cli import ckpt_process
from support.resizing import contents, edit_shards, leaves, resize, table, tag_of

KEEP = "keep train_micro_batch_size_per_gpu at 2 and set gradient_accumulation_steps to"


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def loaded(folder, pattern):
    return torch.load(corpus.only(folder, pattern), weights_only=False, map_location="cpu")


@pytest.mark.parametrize(
    ("world_size", "donors"),
    [(1, {"rng_state.pth": 0}), (3, {"rng_state_0.pth": 0, "rng_state_1.pth": 1, "rng_state_2.pth": 0})],
)
def test_trainers_files_come_along_with_one_random_state_for_each_process(world_size, donors, tmp_path):
    source, out = corpus.copy_of("hf-lora-z3", tmp_path) / "checkpoint-4", tmp_path / "out"
    (source / "templates").mkdir()
    (source / "templates" / "chat.jinja").write_text("hello")
    before = corpus.snapshot(source)
    resize(source, out, world_size)
    assert corpus.snapshot(source) == before
    wanted = {name: content for name, content in before.items() if not name.startswith(("rng", "global_step"))}
    wanted |= {name: before[f"rng_state_{rank}.pth"] for name, rank in donors.items()}
    assert {name: each for name, each in corpus.snapshot(out).items() if not name.startswith("global_step")} == wanted


def test_each_of_accelerates_models_is_resized(tmp_path):
    run, out = corpus.copy_of("hf-accelerate-z3", tmp_path), tmp_path / "out"
    shutil.copytree(run / "pytorch_model", run / "pytorch_model_1")
    resize(run, out, 3)
    assert [open_checkpoint(out / tag).run.world_size for tag in names(out, "pytorch*")] == [3, 3]
    assert names(out, "random*") == [f"random_states_{rank}.pkl" for rank in range(3)]


def test_a_plain_save_folder_gives_only_its_tag_and_known_files(tmp_path):
    run = corpus.copy_of("z2-bf16-w2-three-tags", tmp_path)
    for name in ("zero_to_fp32.py", "train.log", "global_step10/notes.txt"):
        (run / name).write_text(name)
    result = resize(run, run / "resized", 1)
    assert names(run / "resized") == ["global_step10", "latest", "zero_to_fp32.py"]
    assert (run / "resized" / "global_step10" / "notes.txt").read_text() == "global_step10/notes.txt"
    assert "Left behind, as no part of the checkpoint: train.log." in result.notes


def test_forcing_a_smaller_output_leaves_no_file_of_the_larger(tmp_path):
    source, force = corpus.source("hf-llama-z3"), WriteOptions(force=True, fsync=False)
    resize(source, tmp_path / "out", 4)
    resize(source, tmp_path / "out", 1, 2, force)
    resize(source, tmp_path / "fresh", 1, 2)
    assert corpus.snapshot(tmp_path / "out") == corpus.snapshot(tmp_path / "fresh")


def test_ranks_keep_their_own_buffers_and_new_ranks_get_rank_0s(tmp_path):
    def means(folder, size):
        modules = (loaded(folder, f"*pp_rank_{rank}_*model*")["module"] for rank in range(size))
        return [module["extras.bn.running_mean"].tolist() for module in modules]

    before = means(corpus.source("z3-bf16-w3-buffers"), 3)
    resize(corpus.source("z3-bf16-w3-buffers"), tmp_path / "out", 4)
    assert before[0] != before[1]
    assert means(tmp_path / "out", 4) == [*before, before[0]]


def test_the_loss_scaler_scheduler_and_counters_cross_stages(tmp_path):
    def facts(path):
        each = open_checkpoint(path).run
        return (
            each.loss_scale,
            each.scheduler,
            each.groups,
            each.skipped_steps,
            each.samples,
            each.optimizer_step,
        )

    resize(corpus.source("cuda-fp16-z2"), tmp_path / "out", 2, 3)
    assert facts(tmp_path / "out") == facts(corpus.source("cuda-fp16-z2"))
    scalers = (loaded(each, "*rank_1_*optim*") for each in (tmp_path / "out", corpus.source("cuda-fp16-z2")))
    new, old = (shard["optimizer_state_dict"]["loss_scaler"] for shard in scalers)
    assert (type(new), vars(new)) == (type(old), vars(old))


def test_client_state_with_classes_that_cannot_be_imported_crosses_stages(tmp_path):
    source = corpus.source("z2-bf16-w2-client-state")
    resize(source, tmp_path / "out", 3, 3)
    before, after = (dict(leaves(open_checkpoint(each).client_state)) for each in (source, tmp_path / "out"))
    assert len(before) > 10
    assert after == before


def test_round_robin_is_found_in_the_files_when_the_config_is_only_a_path(tmp_path):
    run = corpus.copy_of("z2-bf16-w3-round-robin", tmp_path)
    resize(run, tmp_path / "known", 2)
    corpus.edit(corpus.only(run, "mp_rank*"), lambda saved: saved.update(ds_config="ds_config.json"))
    result = resize(run, tmp_path / "out", 2, accept="config-unknown")
    assert [warning.kind for warning in result.warnings] == ["config-unknown"]
    known, found = (contents(tag_of(tmp_path / name)) for name in ("known", "out"))
    assert all(found[key] == value for key, value in known.items() if "ds_config" not in key)


def test_shards_on_several_nodes(tmp_path):
    run, other = corpus.copy_of("z3-bf16-w3-frozen", tmp_path), tmp_path / "node1" / "global_step3"
    other.mkdir(parents=True)
    for path in list(run.rglob("*pp_rank_2_*")):
        path.rename(other / path.name)
    resize(run, tmp_path / "out", 2, also=[Location(str(other.parent))])
    assert table(tmp_path / "out") == table(corpus.source("z3-bf16-w3-frozen"))


@pytest.mark.parametrize(
    ("case", "words"), [("z3-bf16-w2-left-out", "down_proj.weight"), ("z3-bf16-w2-nvme", "has no swap files")]
)
def test_what_is_worth_a_note(case, words, tmp_path):
    result = resize(corpus.source(case), tmp_path / "out", 3)
    assert not result.warnings
    assert words in " ".join(result.notes)


@pytest.mark.parametrize(
    ("case", "world_size", "words"),
    [
        ("z2-bf16-w4", 2, f"of 8, {KEEP} 2."),
        ("z2-bf16-w4", 8, "of 8, set train_micro_batch_size_per_gpu to 1 and set gradient_accumulation_steps to 1."),
        ("z2-bf16-w4", 3, "of 8 cannot be kept on 3 ranks: the nearest is 6 or 9"),
        ("z2-bf16-w2-scheduler", 1, f"of 8, {KEEP} 4."),
        ("pipe-z1-bf16-w4-pp2-dp2", 1, f"of 8, {KEEP} 4."),
        ("tp-z2-bf16-w4-tp2-dp2", 1, f"of 4, {KEEP} 2."),
        ("lightning-z2", 1, "set accumulate_grad_batches to 2."),
        ("tp-z2-bf16-w4-tp2-dp2", 3, "start 6 processes, with tensor-parallel size 2"),
        ("z3-bf16-w4-hpz", 3, "`zero_hpz_partition_size` is 2"),
    ],
)
def test_advice(case, world_size, words, tmp_path):
    result = resize(corpus.source(case), tmp_path / "out", world_size, write=WriteOptions(dry_run=True))
    assert words in " ".join(result.notes)
    assert not list(tmp_path.iterdir())


def test_advice_on_a_second_resize_is_for_the_batch_that_was_trained_with(tmp_path):
    resize(corpus.source("z2-bf16-w4"), tmp_path / "first", 1)
    assert "batch size of 8, keep" in resize(tmp_path / "first", tmp_path / "second", 2).notes[0]


@pytest.mark.slow
def test_hundreds_of_ranks_need_few_open_files(tmp_path):
    source = corpus.source("z3-bf16-w3-frozen")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    ckpt_process("restore", source, "--to", tmp_path / "out", "--world-size", 150, "--no-fsync", prelude=limit).expect(
        0
    )
    ckpt_process(
        "restore", tmp_path / "out", "--to", tmp_path / "back", "--world-size", 2, "--no-fsync", prelude=limit
    ).expect(0)
    assert table(tmp_path / "back") == table(source)


@pytest.mark.parametrize(("case", "stage"), [("z2-bf16-w3-frozen", 3), ("z3-bf16-w4-frozen-tied", 2)])
def test_parameters_keep_the_names_that_a_wrapper_hides_from_the_state_dict(case, stage, tmp_path):
    def wrapped(names):
        return {f"_orig_mod.{name}": value for name, value in names.items()}

    def wrap(saved):
        saved["param_shapes"] = list(map(wrapped, saved["param_shapes"]))
        saved.update({key: wrapped(saved[key]) for key in ("frozen_param_shapes", "frozen_param_fragments")})
        saved["shared_params"] = {alias: f"_orig_mod.{name}" for alias, name in wrapped(saved["shared_params"]).items()}

    run = corpus.copy_of(case, tmp_path)
    for path in run.rglob("*_model_states.pt"):
        corpus.edit(path, wrap)
    edit_shards(run, lambda _, optimizer: optimizer.pop("param_slice_mappings", None))
    resize(run, tmp_path / "out", 1, stage)
    assert table(tmp_path / "out") == table(corpus.source(case))
    saved = loaded(tmp_path / "out", "*_model_states.pt")
    assert "_orig_mod.embed.weight" in saved["frozen_param_fragments"]
    assert saved["module"]["head.weight"].shape == ((0,) if stage == 3 else (19, 7))
