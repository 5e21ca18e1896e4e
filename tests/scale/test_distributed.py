"""`convert-zero --distributed` under real torchrun."""

import json
import os
import subprocess
import sys

import pytest

from support import corpus, synthetic
from support.cli import CKPT, ckpt, ckpt_process
from support.ranks import free_port

pytestmark = pytest.mark.live
FLAGS = ["--max-shard-size", "3MB", "--format", "torch", "--json"]


@pytest.fixture
def run(tmp_path):
    synthetic.stage_3(tmp_path / "run", 3, [700_001, 5, 600_001] * 3, frozen=(1,))
    return tmp_path / "run"


def workers(*args, preludes):
    """Started as torchrun starts them, but with nobody to clean up after a death."""
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(preludes))}
    started = [
        subprocess.Popen(
            [sys.executable, "-c", f"{prelude}\nfrom ckpt_cli.__main__ import main\nmain()", *map(str, args)],
            env=env | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank, prelude in enumerate(preludes)
    ]
    try:
        return [(worker.communicate(timeout=90)[0], worker.returncode) for worker in started]
    finally:
        for worker in started:
            worker.kill()


def test_same_bytes_as_one_process(run, tmp_path):
    ckpt("convert-zero", run, tmp_path / "alone", *FLAGS).expect(0)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "3"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [*torchrun, *CKPT[1:], "convert-zero", run, tmp_path / "shared", "--distributed", *FLAGS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["files"]) == 7
    assert corpus.snapshot(tmp_path / "shared") == corpus.snapshot(tmp_path / "alone")


def test_corruption_that_no_single_worker_can_see(run, tmp_path):
    corpus.flip_master_bit(corpus.only(run, "*rank_2*optim*"), at=1_000_003)
    (first, first_code), second = workers(
        "convert-zero", run, tmp_path / "out", "--distributed", *FLAGS, preludes=["", ""]
    )
    assert (json.loads(first)["error"]["kind"], first_code, second) == ("crc-mismatch", 2, (b"", 2))
    assert os.listdir(tmp_path) == ["run"]


def test_a_worker_that_dies_leaves_nothing_and_nobody_waiting(run, tmp_path):
    dies = "import os; os.pwrite = lambda *_: os._exit(9)"
    (first, first_code), second = workers(
        "convert-zero", run, tmp_path / "out", "--distributed", *FLAGS, preludes=["", dies]
    )
    assert (json.loads(first)["error"]["kind"], first_code, second[1]) == ("worker-lost", 2, 9)
    assert os.listdir(tmp_path) == ["run"]


def test_workers_on_disks_of_their_own_are_refused(run, tmp_path):
    disks = [tmp_path / "one", tmp_path / "other"]
    preludes = [f"import os; os.mkdir({str(disk)!r}); os.chdir({str(disk)!r})" for disk in disks]
    (first, first_code), second = workers("convert-zero", run, "out", "--distributed", *FLAGS, preludes=preludes)
    assert (json.loads(first)["error"]["kind"], first_code, second[1]) == ("not-shared", 2, 2)
    assert [os.listdir(disk) for disk in disks] == [[], []]


# A gloo thread that outlives Python aborts the process only now and then, so look for the threads themselves.
NO_THREADS_LEFT = """
import atexit, os, pathlib
def look():
    if any("gloo" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")):
        os._exit(77)
atexit.register(look)
"""
STOPPED = "import os, signal; os.pwrite = lambda *_: signal.raise_signal(signal.SIGTERM)"


@pytest.mark.parametrize(
    ("is_corrupt", "preludes", "codes"),
    [
        (False, ["", ""], [0, 0]),
        (True, ["", ""], [2, 2]),
        (False, ["", STOPPED], [2, 130]),
        (False, [STOPPED, STOPPED], [130, 130]),
    ],
    ids=["done", "failed", "one stopped", "all stopped"],
)
def test_workers_end_gloo_before_they_exit(is_corrupt, preludes, codes, run, tmp_path):
    if is_corrupt:
        corpus.flip_master_bit(corpus.only(run, "*rank_2*optim*"))
    preludes, one_thread = [NO_THREADS_LEFT + prelude for prelude in preludes], ("--jobs", 1, "--readers", 1)
    ended = workers("convert-zero", run, tmp_path / "out", "--distributed", *one_thread, *FLAGS, preludes=preludes)
    assert [code for _, code in ended] == codes
    assert sorted(os.listdir(tmp_path)) == (["run"] if any(codes) else ["out", "run"])


def test_torchruns_variables_mean_nothing_without_the_flag(run, tmp_path):
    env = {"RANK": "1", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert len(ckpt_process("convert-zero", run, tmp_path / "out", *FLAGS, env=env).expect(0).json["files"]) == 7
    assert "torchrun" in ckpt("convert-zero", run, tmp_path / "other", "--distributed").expect(2).err
    no_torch = "import sys; sys.modules['torch'] = None"
    result = ckpt_process("convert-zero", run, tmp_path / "other", "--distributed", env=env, prelude=no_torch)
    assert 'pip install ".[torch]"' in result.expect(2).err
