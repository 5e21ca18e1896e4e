"""The commands and flags that the five commands suggest, pasted into a shell and followed to their end."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import corpus, crashed_runs
from support.cli import ckpt
from support.hints import flag_in, follows, pasted, words
from support.small_models import Net, names, saved


def hint_of(*args, code=2, field="error"):
    report = ckpt(*args, "--json").expect(code).json[field]
    return (report if field == "error" else report[0])["hint"]


def on_two_nodes(run):
    other = run.parent / "node $1" / next(run.glob("global_step*")).name
    other.mkdir(parents=True)
    shutil.move(corpus.only(run, "*pp_rank_1_*optim_states.pt"), other)
    return "--also", other.parent


@follows
@pytest.mark.parametrize("case", ["z3-bf16-w2-left-out", "z2-bf16-w2-exclude-frozen"])
def test_base_gives_the_trained_model(case, folder):
    run, trained = corpus.copy_of(case, folder), corpus.expected(case)
    also = on_two_nodes(run)
    whole = corpus.expected("z2-bf16-w3-frozen")
    base = {name: torch.full_like(each, 7) for name, each in (whole | trained).items()}
    save_file(base, folder / "base.safetensors")
    hint = hint_of("convert-zero", run, folder / "model", *also)
    pasted(hint, "--strict", OUT=folder / "out.safetensors", MODEL=folder / "base.safetensors").expect(0)
    untrained = {name: base[name] for name in corpus.facts(case)["not_stored"]}
    corpus.assert_same_bits(load_file(folder / "out.safetensors"), trained | untrained)


@follows
@pytest.mark.parametrize(("case", "file"), [("hf-llama-z3", "model"), ("hf-lora-z3", "adapter_model")])
def test_a_hollow_file_is_rebuilt(case, file, folder):
    run, truth = corpus.copy_of(case, folder), corpus.expected(case)
    truth = {name.replace(".default.", "."): each for name, each in truth.items()}
    save_file(dict.fromkeys(truth, torch.empty(0)), run / f"{file}.safetensors")
    pasted(hint_of("inspect", run / f"{file}.safetensors", code=1, field="problems")).expect(0)
    corpus.assert_same_bits(load_file(run / "rebuilt" / f"{file}.safetensors"), truth)


@follows
def test_from_a_refused_base_to_the_trained_model(folder):
    base, trained = Net().state_dict(), Net().state_dict()
    held = {name.replace("mlp", "ff $1"): each for name, each in trained.items() if name != "embed.weight"}
    source, flags = saved(folder / "a.pt", {"ema": held, "epoch": 1}), ["--base", saved(folder / "base.pt", base)]
    hint = hint_of("convert-zero", source, folder / "out.safetensors", "--key", "ema", *flags)
    for rename in pasted(hint, "--json").expect(1).json["suggested_renames"]:
        flags += words(rename["flag"])
    ckpt("convert-zero", source, folder / "out.safetensors", "--key", "ema", *flags).expect(0)
    corpus.assert_same_bits(load_file(folder / "out.safetensors"), trained | {"embed.weight": base["embed.weight"]})


@follows
def test_a_key_is_chosen_and_its_names_are_listed(folder):
    states = {"the $a": Net(depth=1).state_dict(), "the $b": Net(depth=2).state_dict()}
    path = saved(folder / "both.pt", states)
    key = flag_in(hint_of("convert-zero", path, folder / "out.pt"), "--key")
    hint = hint_of("convert-zero", path, folder / "out.pt", *key, "--include", "nothing")
    assert names(pasted(hint, "--json").expect(0).json["tensors"]) == list(states[key[1]])


@follows
def test_the_names_are_listed_when_nothing_is_left_to_compare(folder):
    path = saved(folder / "a.pt", Net())
    hint = hint_of("diff-state", path, path, "--exclude", "*")
    assert names(pasted(hint, "--json").expect(0).json["tensors"]) == list(Net().state_dict())


@follows
def test_verify_compares_every_master(folder):
    run = corpus.copy_of("z2-bf16-w3", folder)
    corpus.edit(corpus.only(run, "mp_rank_00*"), lambda file: file["module"]["embed.weight"].add_(1))
    hint = hint_of("convert-zero", run, folder / "out.pt", *on_two_nodes(run))
    assert pasted(hint, "--json").expect(1).kinds("problems") == ["masters-differ-from-copy"]


@follows
def test_an_intact_tag_is_offered(folder):
    run = crashed_runs.torn_tag(folder)
    older = (run / "global_step9").rename(run / "step $9")
    hint = hint_of("convert-zero", run, folder / "out.pt")
    assert ckpt("inspect", run, *flag_in(hint, "--tag"), "--verify", "--json").expect(0).json["global_steps"] == 9
    assert pasted(hint, "--json").expect(0).json["path"] == str(older)


@follows
def test_the_other_model_and_the_newer_checkpoint_can_be_named(folder):
    case = "situations/accelerate-two-models"
    run = corpus.copy_of(case, folder / "two")
    flag = flag_in(hint_of("convert-zero", run, folder / "a.pt"), "--tag")
    ckpt("convert-zero", run, folder / "a.safetensors", *flag, "--strict").expect(0)
    corpus.assert_same_bits(load_file(folder / "a.safetensors"), corpus.expected(case, "student.safetensors"))

    run = crashed_runs.finished_and_resumed(folder)
    flag = flag_in(hint_of("convert-zero", run, folder / "b.pt"), "--tag")
    ckpt("convert-zero", run, folder / "b.safetensors", *flag, "--strict").expect(0)
    corpus.assert_same_bits(load_file(folder / "b.safetensors"), corpus.expected("hf-llama-z3"))


@follows
@pytest.mark.parametrize("level", ["full", "weights"])
def test_a_tag_that_restore_passed_over_can_be_taken(level, folder):
    run = crashed_runs.tags(folder) if level == "full" else crashed_runs.torn_tag(folder)
    newer = (run / "global_step10").rename(run / "step $10")
    (run / "latest").write_text("global_step9" if level == "full" else newer.name)
    (skipped,) = ckpt("restore", run, "--json").expect(0).json["skipped"]
    found = ckpt("restore", run, *flag_in(skipped["reason"], "--tag"), "--json").expect(0).json
    assert (found["path"], found["level"]) == (str(newer), level)


@follows
def test_inspect_tells_more_of_a_run_that_cannot_resume(folder):
    run = corpus.copy_of("z3-bf16-w3", folder)
    corpus.flip_master_bit(corpus.only(run, "*pp_rank_1_*optim_states.pt"))
    assert pasted(hint_of("restore", run), "--json").expect(1).kinds("problems") == ["crc-mismatch"]


@follows
def test_weights_are_saved_from_a_tag_that_deepspeed_cannot_load(folder):
    run = corpus.copy_of("z3-bf16-w3", folder)
    corpus.only(run, "zero_pp_rank_1_*model_states.pt").unlink()
    pasted(hint_of("restore", run), OUT=folder / "out.safetensors").expect(0)
    corpus.assert_same_bits(load_file(folder / "out.safetensors"), corpus.expected("z3-bf16-w3"))


@follows
def test_weights_are_saved_from_a_tag_that_cannot_be_resized(folder):
    run = corpus.copy_of("old-0.16.9-z3-mics", folder)
    hint = hint_of("restore", run, "--to", folder / "resized", "--world-size", 3)
    pasted(hint, OUT=folder / "out.safetensors").expect(0)
    corpus.assert_same_bits(load_file(folder / "out.safetensors"), corpus.expected("old-0.16.9-z3-mics"))


@pytest.mark.parametrize(
    ("place", "is_offered"), [("ckpt/global_step3", False), ("experiment-a", False), ("global_step3", True)]
)
def test_a_hollow_file_is_not_rebuilt_from_the_run_next_door(place, is_offered, tmp_path):
    shutil.copytree(next(corpus.source("z3-bf16-w3").glob("global_step*")), tmp_path / place)
    (tmp_path / "other").mkdir()
    torch.save({"a.weight": torch.empty(0), "b.weight": torch.empty(0)}, tmp_path / "other" / "pytorch_model.bin")
    (problem,) = ckpt("inspect", tmp_path / "other", "--json").expect(1).json["problems"]
    assert (problem["kind"], "ckpt convert-zero" in problem["hint"]) == ("hollow", is_offered)
    assert ("is of the same run" in problem["hint"]) == is_offered
