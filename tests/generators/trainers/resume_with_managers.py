"""A crash, a repair and a prune under one trainer's own manager: `python resume_with_managers.py NAME [STORE]`.

NAME is a module of `managers`. Three steps are saved, and the first rank is killed in the fourth save. After
`restore --apply` and `prune --apply`, the trainer resumes and saves twice more. It must go on from step 3 and end at
the weights of an unbroken run, and every step must still export. STORE gets the run as the kill left it.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from multiprocessing.connection import wait
from pathlib import Path

warnings.simplefilter("ignore")
import forked
import torch
from managers.job import Job
from safetensors.torch import load_file

LAST_STEP, FATAL_STEP = 5, 4


def launch(trainer, job):
    """The first rank's exit code."""
    job.run.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank_main, args=(trainer, job, rank, scratch)) for rank in range(trainer.RANKS)]
        for each in ranks:
            each.start()
        while ranks[0].is_alive():  # a writer that it started would keep its sentinel open
            wait([ranks[0].sentinel], 0.2)
        for each in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(each.pid, signal.SIGKILL)
            each.join()
    return ranks[0].exitcode


def rank_main(trainer, job, rank, scratch):
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    forked.as_rank(rank, trainer.RANKS, scratch, lambda: trainer.train(job))


def ckpt(*words):
    done = subprocess.run(["ckpt", *map(str, words), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, f"ckpt {words[0]}: {done.stdout}{done.stderr}"
    return json.loads(done.stdout)


def assert_same(found, file):
    wanted = load_file(file)
    assert found.keys() == wanted.keys(), found.keys() ^ wanted.keys()
    for name, value in wanted.items():
        torch.testing.assert_close(
            found[name].float(), value.float(), rtol=0, atol=0, msg=lambda text: f"{file}: {text}"
        )


def check(name, scratch, store):
    trainer = importlib.import_module(f"managers.{name}")
    unbroken, run = scratch / "unbroken" / "run", scratch / "broken" / "run"
    assert launch(trainer, Job(unbroken, LAST_STEP)) == 0
    assert launch(trainer, Job(run, LAST_STEP, FATAL_STEP)) == -signal.SIGKILL
    if store:
        shutil.rmtree(store / name, ignore_errors=True)
        shutil.copytree(run.parent, store / name, ignore=shutil.ignore_patterns("resumed-from", "work", "expected-4.*"))
    assert ckpt("restore", run, "--apply")["level"] == "full"
    pruned = ckpt("prune", run, "--keep-last", 1, "--apply", *getattr(trainer, "PRUNE_FLAGS", ()))
    assert [each["action"] for each in pruned["checkpoints"]] == ["slim", "slim", "keep"], pruned["warnings"]
    assert launch(trainer, Job(run, LAST_STEP)) == 0
    assert (run.parent / "resumed-from").read_text() == str(FATAL_STEP - 1)
    outputs = ckpt("convert-zero", run, scratch / "out" / "{step}.safetensors", "--all-tags")["outputs"]
    assert len(outputs) == LAST_STEP, outputs
    for step in range(1, LAST_STEP + 1):
        exported = load_file(scratch / "out" / f"{step}.safetensors")
        for each in (run, unbroken):
            assert_same(exported, each.parent / f"expected-{step}.safetensors")
    print(f"{name}: resumed from step 3, and all {LAST_STEP} steps export the unbroken run's weights")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check(sys.argv[1], Path(folder), Path(sys.argv[2]).resolve() if sys.argv[2:] else None)
