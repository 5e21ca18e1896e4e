"""Every command sees the same checkpoints under a path, and says so where its pick could surprise."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from ckpt_cli.core.io.location import Location
from support import corpus
from support.cli import ckpt
from support.crashed_runs import MODEL_FILE, SHARD, cut, finished_and_resumed, state, tags, trainer_checkpoint
from support.small_models import names, saved
from support.whole_runs import plain_files

TWO_MODELS = "situations/accelerate-two-models"


def report(*args, code=0):
    return ckpt(*args, "--json").expect(code).json


@pytest.mark.parametrize(
    "pattern", ["step_{}/model.pt", "checkpoint-{}/pytorch_model.bin", "checkpoints/epoch_{}/state.pth"]
)
def test_counted_folders(pattern, tmp_path):
    for step in (5, 10):
        path = tmp_path / "run" / pattern.format(step)
        path.parent.mkdir(parents=True)
        torch.save(state(step), path)
    run = tmp_path / "run"
    assert report("restore", run)["path"] == str(path.parent)
    assert len(report("inspect", run)["tags"]) == 2
    report("convert-zero", run, tmp_path / "out.safetensors")
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), state(10)["model"])
    report("diff-state", run, path)
    report("diff-state", run, path, "--tag-a", path.parent.name.replace("10", "5"), code=1)


def test_lightnings_files_are_listed_and_can_be_named(tmp_path):
    folder = tmp_path / "lightning_logs" / "version_0" / "checkpoints"
    folder.mkdir(parents=True)
    paths = [saved(folder / f"epoch=0-step={step}.ckpt", state(step)) for step in (5, 10)]
    assert report("restore", tmp_path)["path"] == str(paths[1])
    assert [each["path"] for each in report("inspect", tmp_path)["tags"]] == list(map(str, paths))
    error = report("convert-zero", tmp_path, tmp_path / "out.pt", code=2)["error"]
    assert (error["kind"], all(path.name in error["message"] for path in paths)) == ("ambiguous-path", True)
    assert report("inspect", tmp_path, "--tag", paths[0].name)["path"] == str(paths[0])


def test_a_latest_that_is_older_than_a_checkpoint_is_followed_with_a_warning(tmp_path):
    run = finished_and_resumed(tmp_path)
    found = report("inspect", run)
    assert (found["global_steps"], [each["kind"] for each in found["warnings"]]) == (5, ["newer-checkpoint"])
    assert [tag["step"] for tag in found["tags"]] == [5, 5, 10]
    report("convert-zero", run, tmp_path / "out", "--strict", code=1)
    assert report("convert-zero", run / "global_step5", tmp_path / "out", "--strict")["tag"] == "global_step5"


def test_several_models_in_one_save(tmp_path):
    run = corpus.copy_of(TWO_MODELS, tmp_path)
    assert ckpt("convert-zero", run, tmp_path / "out.safetensors", "--json").kinds("error") == ["several-models"]
    report("convert-zero", run, tmp_path / "out.safetensors", "--tag", "pytorch_model_1")
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(TWO_MODELS, "critic.safetensors"))
    report("restore", run, "--to", tmp_path / "copy")
    assert corpus.snapshot(tmp_path / "copy") == corpus.snapshot(run / "checkpoint-2")
    corpus.flip_master_bit(run / "checkpoint-2" / "pytorch_model" / SHARD)
    assert "crc-mismatch" in ckpt("inspect", run, "--verify", "--json").expect(1).kinds("problems")
    assert ckpt("restore", run, "--json").json.get("level") != "full"


def test_a_teachers_folder_is_not_taken_for_a_run_of_plain_files(tmp_path):
    run = plain_files(tmp_path, {"ckpt_1.pt": 1, "ckpt_2.pt": 2})
    trainer_checkpoint(run / "teacher", 7)
    for words in (("restore", run), ("prune", run, "--keep-last", 1), ("convert-zero", run, tmp_path / "out.pt")):
        assert report(*words, code=2)["error"]["kind"] == "ambiguous-path"
    assert report("restore", run / "ckpt_2.pt")["path"] == str(run / "ckpt_2.pt")


def test_naming_one_tag_opens_only_it_and_those_that_look_wrong(tmp_path, monkeypatch):
    run = tags(tmp_path)
    for step in range(11, 40):
        shutil.copytree(run / "global_step10", run / f"global_step{step}")
    cut(run / "global_step20" / SHARD)
    opened, real = set(), Location.open
    monkeypatch.setattr(Location, "open", lambda self: opened.add(self.parent.name) or real(self))
    found = report("inspect", run / "global_step10")
    assert [tag["name"] for tag in found["tags"] if tag["problems"]] == ["global_step20"]
    assert {name for name in opened if name.startswith("global_step")} == {"global_step10", "global_step20"}


def test_key_reaches_weights_in_a_tags_client_state(tmp_path):
    run, average = corpus.copy_of("z2-bf16-w2-resume", tmp_path), state(1)["model"]
    corpus.edit(corpus.only(run, MODEL_FILE), lambda file: file.update(ema={"params": average, "decay": 0.9}))
    report("convert-zero", run, tmp_path / "out.safetensors", "--key", "ema.params", "--strict")
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), average)
    assert "ema" in report("convert-zero", run, tmp_path / "x.pt", "--key", "average", code=2)["error"]["hint"]


def test_an_optimizers_file_is_described_and_not_converted(tmp_path):
    path = trainer_checkpoint(tmp_path / "checkpoint-1", 1) / "optimizer.pt"
    found = report("inspect", path, "--verify")
    assert any(name.endswith("exp_avg") for name in names(found["tensors"]))
    assert found["verify"]["checked_bytes"] > 0
    assert report("convert-zero", path, tmp_path / "out.pt", code=2)["error"]["kind"] == "optimizer-file"


@pytest.mark.parametrize("tag", ["global_step9/", "./global_step9", "run/global_step9/"])
def test_a_tag_as_a_shell_completes_it(tag, tmp_path, monkeypatch):
    monkeypatch.chdir(tags(tmp_path).parent)
    found = report("convert-zero", "run/", "out.pt", "--tag", tag, "--dtype", "BF16")
    assert (found["tag"], found["dtype"]) == ("global_step9", "bfloat16")
    assert report("restore", "run/", "--tag", tag)["global_steps"] == 9


@pytest.mark.parametrize("words", [["convert-zero", "run", ""], ["restore", "run", "--to", ""], ["inspect", ""]])
def test_an_unset_variable_is_not_the_current_folder(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tags(tmp_path).parent)
    assert report(*words, code=2)["error"]["kind"] == "usage"
    assert os.listdir() == ["run"]


def test_a_lora_run_resumes_without_its_base_weights():
    found = report("restore", corpus.CORPUS / "situations/lora-pipeline-z0/ckpt")
    assert (found["level"], found["load_checkpoint"]["load_module_strict"]) == ("full", False)


def test_a_lora_run_is_judged_against_its_base(tmp_path):
    run, base = corpus.source("hf-lora-z3"), corpus.source("hf-llama-z2") / "model.safetensors"
    assert report("restore", run, "--model", base)["level"] == "full"
    wider = {name: each.repeat(*[2] * each.dim()) for name, each in load_file(base).items()}
    report("restore", run, "--model", saved(tmp_path / "wider.safetensors", wider), code=2)
