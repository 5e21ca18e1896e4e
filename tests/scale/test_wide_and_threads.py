"""Many ranks, many threads, scattered folders, and systems that lack Linux's calls."""

import errno
import os
import shlex

import pytest
import torch
from safetensors.torch import load_file

from ckpt_cli.core.io import retry, system
from support import corpus, synthetic
from support.cli import ckpt, ckpt_process

FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "tensors", "frozen"), [(1024, 700, ()), (300, 12, (0, 5, 11))])
def test_wide_checkpoint_in_little_memory_and_few_files(ranks, tensors, frozen, tmp_path):
    weights = synthetic.stage_3(
        tmp_path / "run", ranks, [(20_000, 2048, 7)[i % 3] for i in range(tensors)], frozen, moments=False
    )
    prelude = FEW_FILES + synthetic.peak_memory_prelude(tmp_path / "peak")
    flags = ["--jobs", "64", "--no-fsync", "--strict"]
    ckpt_process("convert-zero", tmp_path / "run", tmp_path / "out.safetensors", *flags, prelude=prelude).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), weights)
    assert int((tmp_path / "peak").read_text()) <= 300


def test_small_pieces_are_read_in_batches_and_from_one_model_file(tmp_path, monkeypatch):
    synthetic.stage_3(tmp_path / "run", 16, [100] * 500)
    reads, real = [], system.read_at
    monkeypatch.setattr(system, "read_at", lambda fd, *rest: reads.append(os.fstat(fd).st_ino) or real(fd, *rest))
    for path in (tmp_path / "run" / "tag").glob("*model_states.pt"):
        if "rank_0_" not in path.name:
            path.unlink()
            path.write_text("never read")
    ckpt("convert-zero", tmp_path / "run", tmp_path / "out.safetensors", "--strict").expect(0)
    assert len(reads) < 16 * 15  # there are 7,500 pieces


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    run = tmp_path_factory.mktemp("large") / "run"
    return run, synthetic.stage_3(run, 3, [9_000_001, 5, 700_001, 2_000_003] * 4, frozen=(2,), moments=False)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--jobs", "1"], ["--jobs", "7"], ["--jobs", "64", "--dtype", "fp16"]])
def test_threads_give_the_same_weights_in_bounded_memory(flags, large, tmp_path):
    run, weights = large
    prelude = synthetic.peak_memory_prelude(tmp_path / "peak")
    flags = [*flags, "--format", "torch", "--max-shard-size", "40MB", "--no-fsync"]
    ckpt_process("convert-zero", run, tmp_path / "out", *flags, prelude=prelude).expect(0)
    found = {name: each for path in (tmp_path / "out").glob("*.bin") for name, each in torch.load(path).items()}
    corpus.assert_same_bits(found, {name: each.half() if "fp16" in flags else each for name, each in weights.items()})
    ckpt("inspect", tmp_path / "out", "--verify").expect(0)
    assert int((tmp_path / "peak").read_text()) <= 200


def test_without_linuxs_calls(large, tmp_path):
    calls = ("O_DIRECT", "RWF_NOWAIT", "posix_fadvise", "sched_getaffinity")
    prelude = f"import os\nfor name in {calls}: delattr(os, name)\n"
    prelude += "from ckpt_cli.core.io import system; system.libc = lambda: None"
    ckpt_process("convert-zero", large[0], tmp_path / "out.pt", prelude=prelude).expect(0)
    corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), large[1])


def test_jobs_follow_affinity_and_cgroups(tmp_path, monkeypatch):
    for path, content in {
        "cpu.max": "max 100000",
        "a/cpu.max": "250000 100000",
        "a/b/cpu.max": "800000 100000",
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(content)
    (tmp_path / "own").write_text("0::/a/b\n")
    assert sorted(system.cgroup_quotas(tmp_path, tmp_path / "own")) == [3, 8]
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu" / "cpu.cfs_quota_us").write_text("500000\n")
    (tmp_path / "cpu" / "cpu.cfs_period_us").write_text("100000\n")
    monkeypatch.setattr(system, "_CGROUP_ROOT", tmp_path)
    for allowed, cpus in ((64, 5), (4, 4)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, allowed=allowed: range(allowed))
        assert system.usable_cpus() == cpus


@pytest.mark.parametrize("call", ["preadv", "pwrite"])
def test_a_mount_that_fails_now_and_then(call, tmp_path, monkeypatch):
    real, calls = getattr(os, call), []

    def failing(every):
        def wrapped(*args):
            calls.append(args)
            if len(calls) % every == 1 % every:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return real(*args)

        return wrapped

    monkeypatch.setattr(retry, "FIRST_DELAY_S", 0)
    monkeypatch.setattr(os, call, failing(2))
    ckpt("convert-zero", corpus.source("z3-bf16-w3"), tmp_path / "out.safetensors", "--jobs", "1").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected("z3-bf16-w3"))
    monkeypatch.setattr(os, call, failing(1))
    assert ckpt("convert-zero", corpus.source("z3-bf16-w3"), tmp_path / "b.pt", "--json").expect(2).kinds("error") == [
        "io"
    ]
    assert os.listdir(tmp_path) == ["out.safetensors"]


@pytest.mark.parametrize("case", ["z3-bf16-w4-frozen-tied", "z2-bf16-w4"])
@pytest.mark.parametrize("inner", ["", "run"])
@pytest.mark.parametrize("start", [0, 1])
def test_nodes_that_saved_to_their_own_disks(case, inner, start, tmp_path):
    for path in corpus.source(case).rglob("*.pt"):
        owners = [int(path.name.split("pp_rank_")[1][0]) // 2] if "pp_rank" in path.name else [0, 1]
        for node in owners:
            (tmp_path / f"node{node}" / inner / "global_step3").mkdir(parents=True, exist_ok=True)
            (tmp_path / f"node{node}" / inner / "global_step3" / path.name).write_bytes(path.read_bytes())
    command = ["convert-zero", tmp_path / f"node{start}" / inner, tmp_path / "out.safetensors", "--json", "--strict"]
    hints = [each["hint"] for each in ckpt(*command).expect(2).json["error"]["problems"]]
    for flags in (shlex.split(hints[-1].partition("add: ")[2]), ["--also", tmp_path / f"node{1 - start}" / inner]):
        ckpt(*command, *flags, "--force").expect(0)
        corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(case))
