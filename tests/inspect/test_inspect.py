"""What `inspect` reports, and how any command picks a checkpoint from a path."""

import os
import pty
import shutil
import subprocess

import pytest
import torch

from support import corpus
from support.cli import CKPT, ckpt, ckpt_process

THREE_TAGS = "z2-bf16-w2-three-tags"


def report(path, *flags, code=0):
    return ckpt("inspect", path, "--json", *flags).expect(code).json


def test_json_fields_are_the_same_whether_or_not_it_opens(tmp_path):
    run = corpus.copy_of(THREE_TAGS, tmp_path)
    healthy = report(run, "--verify", "--stats")
    assert list(healthy) == [
        *("schema_version", "path", "layout", "framework", "tag", "latest", "key", "tags", "zero_stage", "world_size"),
        *("tensor_parallel", "pipeline_parallel", "expert_parallel", "precision", "global_steps", "global_samples"),
        *("skipped_steps", "ds_version", "parameters", "counts", "bytes", "tensors", "extra_state", "missing"),
        *("optimizer", "ds_config", "mesh", "client_state", "adapters", "metadata", "metric_name", "history", "verify"),
        *("notes", "warnings", "problems"),
    ]
    assert list(healthy["tags"][0]) == [
        *("name", "path", "step", "state", "judged_by", "latest", "problems"),
        *("bytes", "modified", "loss", "metric", "best"),
    ]
    assert list(healthy["tensors"][0]) == ["name", "shape", "dtype", "role", "tied_to", "stats", "quantization"]
    assert list(healthy["verify"]) == ["checked_bytes", "not_checkable", "masters_compared"]
    corpus.only(run / "global_step10", "*rank_1*").unlink()
    damaged = report(run, code=1)
    assert list(damaged) == list(healthy)
    assert {tag["name"]: (not tag["problems"], tag["latest"]) for tag in damaged["tags"]} == {
        "best": (True, False),
        "global_step9": (True, False),
        "global_step10": (False, True),
    }
    report(run, "--tag", "best")


def test_it_says_which_tags_were_judged_only_by_their_listing(tmp_path):
    run = corpus.copy_of(THREE_TAGS, tmp_path)
    shard = corpus.only(run / "global_step9", "*rank_1*")
    shard.write_bytes(bytes(shard.stat().st_size))

    def states(*flags):
        return {
            tag["name"]: (tag["judged_by"] == "headers", not tag["problems"]) for tag in report(run, *flags)["tags"]
        }

    assert states("-t", "best") == {"best": (True, True), "global_step9": (False, True), "global_step10": (False, True)}
    assert states() == {"best": (True, True), "global_step9": (True, False), "global_step10": (True, True)}
    shown = ckpt("inspect", run, "--tag", "best").expect(0).out
    assert shown.count("resumable*") == 2
    assert "2 checkpoints judged by file names and sizes alone" in shown
    assert "sizes alone" not in ckpt("inspect", run).expect(0).out


def test_counts_and_bytes():
    found = report(corpus.source("cuda-fp16-z3"))
    sizes = {name: each.numel() for name, each in corpus.expected("cuda-fp16-z3").items()}
    frozen = sizes["blocks.0.up.weight"] + sizes["blocks.0.up.bias"]
    buffers, tied = sizes["scale"] + sizes["calls"] + sizes["keep"], sizes["head.weight"]
    trainable = sum(sizes.values()) - frozen - buffers - tied
    elements = {role: count["elements"] for role, count in found["counts"].items() if count["tensors"]}
    assert elements == {"trainable": trainable, "frozen": frozen, "buffer": buffers, "tied": tied}
    assert found["parameters"] == trainable + frozen
    assert (found["bytes"]["masters"], found["bytes"]["moments"]) == (4 * trainable, 8 * trainable)
    assert sum(found["bytes"].values()) == sum(
        path.stat().st_size for path in corpus.source("cuda-fp16-z3").rglob("*.pt")
    )


def test_optimizer():
    optimizer = report(corpus.source("z3-bf16-w3-subgroups"))["optimizer"]
    groups = [(each["tensors"], each["elements"], each["settings"]["weight_decay"]) for each in optimizer["groups"]]
    assert groups == [(6, 574, 0.01), (10, 78, 0.0)]
    assert (optimizer["step"], optimizer["states"]) == (3, ["exp_avg", "exp_avg_sq"])
    optimizer = report(corpus.source("cuda-fp16-z2"))["optimizer"]
    assert (optimizer["loss_scale"], optimizer["scheduler"]) == (2**17, {"last_batch_iteration": 2})


def test_client_state_of_classes_that_we_lack():
    state = report(corpus.source("z3-bf16-w2-client-state"))["client_state"]
    wanted = corpus.facts("z3-bf16-w2-client-state")["client_state"]
    assert state.keys() == wanted.keys()
    assert (state["args"], state["best_loss"]) == (wanted["args"], 2.5)
    assert state["run"] == {"name": "demo", "phase": "warmup", "losses": [3.0, 2.5]}


def test_statistics_agree_with_torch(tmp_path):
    wide = torch.randn(900_001) * 3 + 1000
    wide[[5, 400_000, 800_000, 6]] = torch.tensor([float("nan"), float("inf"), -float("inf"), 0])
    tensors = {"wide": wide, "huge": torch.tensor([3e38, -3e38, 1e38]), "half": torch.randn(99).bfloat16()}
    tensors |= {"counts": torch.arange(-5, 9), "mask": torch.eye(3).bool()}
    torch.save(tensors | {"empty": torch.empty(0, 3)}, tmp_path / "in.pt")
    found = {each["name"]: each["stats"] for each in report(tmp_path / "in.pt", "--stats", code=1)["tensors"]}
    for name, tensor in tensors.items():
        values = tensor.double()[tensor.isfinite()]
        wanted = {key: getattr(values, key)().item() for key in ("min", "max", "mean", "std")}
        wanted |= {
            "zeros": int((values == 0).sum()),
            "nan": int(tensor.isnan().sum()),
            "inf": int(tensor.isinf().sum()),
        }
        assert found[name] == pytest.approx(wanted, rel=1e-9)
    assert found["empty"]["mean"] is None


def test_tree_folds_only_layers_that_are_alike(tmp_path):
    tensors = {f"model.layers.{layer}.mlp.weight": torch.ones(3 if layer == 5 else 2) for layer in range(32)}
    torch.save(tensors, tmp_path / "in.pt")
    shown = ckpt("inspect", tmp_path / "in.pt", "--tensors").expect(0).out
    assert "{0..4,6..31}.mlp.weight" in shown
    assert "5.mlp.weight" in shown
    assert "model.layers.17.mlp.weight" in ckpt("inspect", tmp_path / "in.pt", "--tensors", "--all").expect(0).out


@pytest.mark.parametrize(
    ("path", "tag"),
    [
        (".", "global_step10"),
        ("latest", "global_step10"),
        ("best", "best"),
        ("best/", "best"),
        ("best/mp_rank_00_model_states.pt", "best"),
        ("global_step9/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", "global_step9"),
    ],
)
def test_any_path_into_a_run(path, tag, monkeypatch):
    monkeypatch.chdir(corpus.source(THREE_TAGS))
    found = report(path)
    assert (found["tag"], len(found["tags"])) == (tag, 3)


def test_latest_in_another_encoding_is_named_as_such(tmp_path):
    run = corpus.copy_of(THREE_TAGS, tmp_path)
    (run / "latest").write_bytes("global_step9\r\n".encode("utf-16"))
    (problem,) = report(run, code=1)["problems"]
    assert (problem["kind"], "UTF-8" in problem["message"]) == ("bad-latest", True)


@pytest.mark.parametrize("content", [b"\xef\xbb\xbf global_step9\r\n", b"global_step9/\n"])
def test_latest_as_editors_save_it(content, tmp_path):
    run = corpus.copy_of(THREE_TAGS, tmp_path)
    (run / "latest").write_bytes(content)
    assert report(run)["tag"] == "global_step9"


def test_without_latest_the_highest_complete_step_is_taken(tmp_path):
    run = corpus.copy_of(THREE_TAGS, tmp_path)
    (run / "latest").unlink()
    assert report(run)["tag"] == "best"
    corpus.only(run / "best", "*rank_1*").write_bytes(b"")
    found = report(run)
    assert found["tag"] == "global_step10"
    assert "Not complete: best" in found["notes"][0]


def test_trainer_folder(tmp_path):
    run = corpus.copy_of("hf-llama-z3", tmp_path)
    steps = [
        report(run, *flags)["global_steps"] for flags in ([], ["--tag", "checkpoint-5"], ["--tag", "global_step5"])
    ]
    assert steps == [10, 5, 5]
    shutil.rmtree(run / "checkpoint-10" / "global_step10")
    assert "--tag checkpoint-5" in ckpt("convert-zero", run, tmp_path / "out").expect(2).err


def test_text_from_a_checkpoint_stays_text(tmp_path):
    name = "[bold red]x[/]\x1b]0;title\x07\u202e:smile:\ud800"
    torch.save({"model": {name: torch.tensor([float("nan")])}, name: name}, tmp_path / "in.pt")
    for result in (
        ckpt("inspect", tmp_path / "in.pt", "--tensors", "--stats").expect(1),
        ckpt("convert-zero", tmp_path / "in.pt", tmp_path / "out.pt").expect(2),
    ):
        shown = result.out + result.err
        assert not {"\x1b", "\x07", "\u202e"} & set(shown)
        assert r"[bold red]x[/]\x1b]0;title\x07\u202e:smile:" in shown
    assert report(tmp_path / "in.pt")["tensors"][0]["name"] == name


def on_a_terminal(*args, **env):
    leader, follower = pty.openpty()
    environment = (
        {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm-256color"} | env
    )
    with subprocess.Popen([*CKPT, *map(str, args)], stdout=follower, stderr=follower, env=environment):
        os.close(follower)
        shown = b""
        try:
            while chunk := os.read(leader, 65536):
                shown += chunk
        except OSError:  # how Linux says that the other side has closed
            pass
    os.close(leader)
    return shown.decode()


def test_colour_and_progress_only_on_a_terminal(tmp_path):
    source = corpus.source(THREE_TAGS)
    assert "\x1b[" in on_a_terminal("inspect", source)
    assert "\x1b[" not in on_a_terminal("inspect", source, NO_COLOR="1")
    assert "Writing" in on_a_terminal("convert-zero", source, tmp_path / "a.pt")
    assert on_a_terminal("convert-zero", source, tmp_path / "b.pt", "--quiet") == ""
    piped = ckpt_process("convert-zero", source, tmp_path / "c.pt").expect(0)
    assert "\x1b" not in piped.out
    assert piped.err == ""


def test_closed_pipe_and_ascii_terminal():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*CKPT, "inspect", corpus.source(THREE_TAGS)], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
    shown = (
        ckpt_process("inspect", corpus.source(THREE_TAGS), "--tensors", env={"PYTHONIOENCODING": "ascii"}).expect(0).out
    )
    assert "###" in shown
    assert "\\u" not in shown


def test_usage_errors_are_json_too_and_tracebacks_need_debug():
    assert ckpt_process("inspect", "--json").expect(2).json["error"]["kind"] == "usage"
    assert "Traceback" in ckpt("inspect", "nowhere", "--debug").err
