"""Each guard of publishing that ordinary use seldom meets. `scripts/check-guards` shows that none is missed."""

import errno
import fcntl
import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from werkzeug.wrappers import Request, Response

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.publish.bundle import Bundle, OneWorker
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.publish.write import WriteOptions, publish
from ckpt_cli.core.stream.output import OutputFile
from support import corpus, stores
from support.cli import ckpt
from support.crashed_runs import trainer_checkpoint
from support.faults import at_operation

RUN = corpus.source("z2-bf16-w3")


def error_of(*args):
    return ckpt(*args, "--json").expect(2).json["error"]


@pytest.mark.parametrize(
    ("name", "asked", "words"),
    [
        ("out", "onnx", "is not known"),
        ("out", "lightning", "is one file"),
        ("out.pt", "peft", "is a folder"),
        ("out.pt", "safetensors", "its name says torch"),
        ("out.safetensors", "torch", "its name says safetensors"),
    ],
)
def test_a_format_that_the_output_cannot_have(name, asked, words, tmp_path):
    error = error_of("convert-zero", RUN, tmp_path / name, "--format", asked)
    assert (error["kind"], words in error["message"]) == ("usage", True)
    assert not os.listdir(tmp_path)


def test_extra_state_is_not_dropped_unasked(tmp_path):
    source, out = corpus.source("z2-bf16-w2-extra-state"), tmp_path / "out.safetensors"
    assert error_of("convert-zero", source, out)["kind"] == "extra-state-dropped"
    assert not os.listdir(tmp_path)


def test_a_file_without_tensors_does_not_replace_a_model(tmp_path):
    save_file({"w": torch.ones(2)}, out := tmp_path / "out.safetensors")
    torch.save({"w": torch.ones(2), "_extra_state": {"a": 1}}, tmp_path / "in.pt")
    flags = ["--exclude", "w", "--accept", "extra-state-dropped", "--force"]
    assert error_of("convert-zero", tmp_path / "in.pt", out, *flags)["kind"] == "no-tensors"
    assert load_file(out).keys() == {"w"}


@pytest.mark.parametrize(
    "command", [("convert-zero", RUN), ("restore", RUN, "--to"), ("inspect", RUN, "--report")], ids=lambda c: c[0]
)
def test_a_web_server_is_refused_as_an_output_before_it_is_asked_anything(command):
    asked = []
    with stores.serving(Request.application(lambda request: asked.append(request.path) or Response(status=404))) as url:
        error = error_of(*command, f"{url}/out{'.md' if command[0] == 'inspect' else ''}")
    assert ("can only be read" in error["message"], asked) == (True, [])


def test_a_header_that_safetensors_would_refuse_is_not_uploaded():
    store = stores.small_store("close")
    file = replace(OutputFile.of("model.safetensors", (2).to_bytes(8, "little") + b"{]"), is_safetensors=True)
    with pytest.raises(CkptError) as caught:
        publish(Bundle([file]), location_of(f"{store.root}/a/model.safetensors"), [], WriteOptions())
    assert (caught.value.kind, store.contents("a")) == ("corrupt", {})


def test_the_user_is_not_told_to_write_over_another_jobs_output_at_once():
    store = stores.small_store("close")
    store.on_change = lambda _: len(store.contents("a")) > 1 and store.put("a/model.safetensors", b"theirs")
    error = error_of("convert-zero", RUN, f"{store.root}/a", "--max-shard-size", "1400", "--force")
    assert (error["kind"], error["hint"].split()[0]) == ("target-busy", "Wait")


def test_a_lock_that_fails_leaves_the_other_runs_work_alone(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    with Transaction(tmp_path / "out.pt") as first, monkeypatch.context() as patch:
        (first.work / "half").write_text("written")
        patch.setattr(fcntl, "flock", fail)
        assert ckpt("convert-zero", RUN, tmp_path / "out.pt", "--json").expect(2).kinds("error") == ["permission"]
        assert (first.work / "half").exists()


def test_a_save_over_a_file_that_gave_only_names_is_noticed(tmp_path, monkeypatch):
    run = corpus.copy_of("z3-bf16-w2-python-writer", tmp_path)
    model_file = corpus.only(run, "zero_pp_rank_0_*model_states.pt")
    at_operation(monkeypatch, 0, lambda: model_file.write_bytes(b"the next save"), ["fsync"])
    assert error_of("convert-zero", run, tmp_path / "out.pt", "--include", "*.weight")["kind"] == "source-changed"
    assert os.listdir(tmp_path) == ["run"]


class OnAnotherDisk(OneWorker):
    """The second of two. The first has made the work folder where this one cannot see it."""

    rank, size = 1, 2

    def together(self, step):
        return [[None], step()]


class BesideAFailedOne(OneWorker):
    def check(self):
        raise CkptError("worker-lost", "rank 1 has died")


@pytest.mark.parametrize(("workers", "kind"), [(OnAnotherDisk(), "not-shared"), (BesideAFailedOne(), "worker-lost")])
def test_a_worker_stops_when_its_work_cannot_become_an_output(workers, kind, tmp_path):
    bundle = Bundle([OutputFile.of("out.pt", b"weights")])
    with pytest.raises(CkptError) as caught:
        publish(bundle, Location(str(tmp_path / "out.pt")), [], WriteOptions(workers=workers))
    assert (caught.value.kind, os.listdir(tmp_path)) == (kind, [])


def test_a_file_in_a_store_is_not_replaced_without_force():
    store = stores.small_store("close")
    store.put("a/model.safetensors", b"theirs")
    assert error_of("convert-zero", RUN, f"{store.root}/a/model.safetensors")["kind"] == "exists"
    assert list(store.contents("a").values()) == [b"theirs"]


def test_a_rename_that_fails_among_several_puts_the_old_files_back_and_is_reported(tmp_path, monkeypatch):
    def fail():
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    out = tmp_path / "out"
    ckpt("restore", trainer_checkpoint(tmp_path / "checkpoint-1", 1), "--to", out).expect(0)
    (out / "notes.txt").write_text("mine")
    before, later = corpus.snapshot(out), trainer_checkpoint(tmp_path / "checkpoint-2", 2)
    at_operation(monkeypatch, 2, fail, ["replace"])
    assert error_of("restore", later, "--to", out, "--force")["kind"] == "io"
    assert corpus.snapshot(out) == before


def test_the_config_that_was_read_is_not_mended_in_place(tmp_path):
    run = corpus.copy_of("hf-gpt2-tied-z2", tmp_path)
    ckpt("convert-zero", run, out := tmp_path / "out").expect(0)
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"vocab_size": config["vocab_size"] - 1}))
    before = corpus.snapshot(out)
    error = error_of("convert-zero", out, out, "--format", "torch", "--force")
    assert (error["kind"], "the only config.json" in error["message"], corpus.snapshot(out)) == ("exists", True, before)


def test_settings_too_deep_to_look_through_for_secrets_are_not_published(tmp_path):
    ckpt("convert-zero", corpus.source("hf-gpt2-tied-z2"), model := tmp_path / "model").expect(0)
    (model / "generation_config.json").write_text('{"a":' * 600 + "1" + "}" * 600)
    assert error_of("convert-zero", model, tmp_path / "out")["kind"] == "limit"
    assert not (tmp_path / "out").exists()
