"""Real Trainer runs go on as `restore` tells them to: its call is run, with the settings that it advises."""

import json
import re
import shutil
import textwrap

import pytest

from support import corpus
from support.cli import ckpt
from support.hints import AWKWARD
from support.ranks import run_ranks
from support.resized_runs import run_trainers

MICRO, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
# Trainer saves LoRA without the frozen weights, but the second name of the model's tied head stays behind.
RUNS = {
    "full": {"stage": 2, MICRO: 1, ACCUMULATION: 4},
    "lora-1": {"stage": 1, "lora": True, MICRO: 4},
    "lora-2": {"stage": 2, "lora": True, MICRO: 4},
    "lora-3": {"stage": 3, "lora": True, MICRO: 4},
}
NEW_STAGES = {"full": 3, "lora-1": 2, "lora-2": 3, "lora-3": 2}
ROUNDING = 1.5e-4  # Trainer 4 logs four decimals


def call_in(result):
    return textwrap.dedent(result.expect(0).out.partition("Load it with\n")[2])


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    """By run: as it went on one rank, and as it went on from step 2 on two ranks."""
    folder = tmp_path_factory.mktemp("trainer") / AWKWARD
    folder.mkdir()
    runs = [{**run, "output": name} for name, run in RUNS.items()]
    (unbroken,) = run_ranks(run_trainers, runs, world_size=1, folder=folder)
    resumed = {}
    for name, stage in NEW_STAGES.items():
        copy = folder / f"{name}-resized"
        result = ckpt("restore", folder / name / "checkpoint-2", "--to", copy, "--world-size", 2, "--stage", stage)
        advice = re.findall(rf"({MICRO}|{ACCUMULATION})\s+(?:at|to)\s+(\d+)", result.err)
        resumed[name] = RUNS[name] | {"stage": stage, "call": call_in(result)} | {k: int(v) for k, v in advice}

    stale = shutil.copytree(folder / "lora-2-resized", folder / "stale" / "checkpoint-2")
    (stale / "latest").write_text("global_step1")
    assert "with --apply first" in call_in(ckpt("restore", stale.parent))
    resumed["stale"] = resumed["lora-2"] | {"call": call_in(ckpt("restore", stale.parent, "--apply"))}
    assert "--apply" not in resumed["stale"]["call"]

    for name, lost in {"full": "scheduler.pt", "lora-2": "global_step2/*optim_states.pt"}.items():
        (file,) = (folder / name / "checkpoint-2").glob(lost)
        file.unlink()
        call = call_in(ckpt("restore", folder / name, "--tag", "checkpoint-2"))
        # These start at step 0 again, so they are given the rows that step 3 had.
        resumed[f"{name}-weights"] = resumed[name] | {"call": call, "first_row": 8}
    runs = [{**run, "output": f"{name}-resumed"} for name, run in resumed.items()]
    found = run_ranks(run_trainers, runs, folder=folder)[0]
    assert not any((folder / f"{name}-resumed" / "checkpoint-2").exists() for name in [*RUNS, "stale"])
    return dict(zip(RUNS, unbroken, strict=True)), dict(zip(resumed, found, strict=True))


@pytest.mark.parametrize(("name", "source"), [*zip(RUNS, RUNS, strict=True), ("stale", "lora-2")])
def test_it_goes_on_as_if_it_had_never_stopped(losses, name, source):
    unbroken, resumed = losses
    assert resumed[name] == {step: pytest.approx(each, abs=ROUNDING) for step, each in unbroken[source].items()}


@pytest.mark.parametrize("name", ["full", "lora-2"])
def test_below_full_it_starts_anew_from_the_trained_weights(losses, name):
    unbroken, resumed = losses
    assert resumed[f"{name}-weights"][1] == pytest.approx((unbroken[name][3][0], unbroken[name][1][1]), abs=ROUNDING)


def test_the_copy_holds_the_advised_batch_size_where_trainer_4_reads_it(folder):
    result = ckpt("restore", corpus.source("hf-v4-llama-z3"), "--to", folder / "four", "--world-size", 4).expect(0)
    assert re.search(rf"set\s+{MICRO}\s+to\s+1\b", result.err)
    assert json.loads((folder / "four" / "trainer_state.json").read_text())["train_batch_size"] == 1
