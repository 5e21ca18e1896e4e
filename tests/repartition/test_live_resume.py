"""DeepSpeed's loader checks almost nothing, so these compare what a live engine holds after loading."""

import re

import pytest
import torch

from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.runs.opening import open_checkpoint
from support import corpus, resized_runs
from support.ranks import run_ranks
from support.resizing import contents, resize, table, tag_of

TINY = {"sub_group_size": 30}
SHUFFLED = {"round_robin_gradients": True}
TARGETS = [
    *(("z2-bf16-w2-resume", *target, {}) for target in [(1, 2), (3, 2), (3, 1), (3, 3)]),
    *(("z3-bf16-w2-resume", *target, {}) for target in [(1, 3), (3, 3), (4, 3), (3, 2)]),
    ("z3-bf16-w3-subgroups", 2, 3, {}),
    ("z3-bf16-w3-subgroups", 2, 1, SHUFFLED),
    ("z2-bf16-w4-groups", 2, 3, TINY),
    ("z2-bf16-w3-round-robin", 2, 2, {}),
    ("z2-bf16-w3-aligned", 2, 2, SHUFFLED),
    ("z2-bf16-w3-elastic", 2, 2, {}),
    ("z1-bf16-w3-bf16opt", 2, 1, {}),
    ("z1-bf16-w2-frozen", 2, 3, {}),
    ("z1-bf16-w2-frozen", 1, 2, {}),
    ("z2-bf16-w3-tied", 2, 3, TINY),
    ("z3-bf16-w4-frozen-tied", 3, 3, TINY),
    ("z3-bf16-w4-frozen-tied", 2, 2, {}),
    ("z3-bf16-w2-keep-fp32", 1, 3, TINY),
    ("z2-bf16-w3-buffers", 1, 3, {}),
    ("z3-bf16-w2-extra-state", 1, 2, {}),
    ("z3-bf16-w3-zero-sized", 1, 2, {}),
    ("z2-bf16-w2-scheduler", 1, 3, {}),
    ("z2-bf16-w2-exclude-frozen", 1, 3, {}),
    ("z0-bf16-w2", 1, 0, {}),
    ("moe-z1-bf16-w2-ep2", 4, 2, {}),
    ("autoep-z3-bf16-w4-ep2", 2, 3, TINY),
    ("pipe-z1-bf16-w4-pp2-dp2", 1, 1, {}),
    ("tp-z3-bf16-w4-tp2-dp2", 1, 2, {}),
]
# Only rank 0 lists ties, and it takes any two empty parameters for one. Stage 3 does not save its clipping.
MAY_DIFFER = ("/ds_config", "/shared_params", "/clip_grad")


def differences(ours, native):
    """Where our files are not what DeepSpeed itself saves from the same state."""

    def matters(key):
        is_unlisted_at_stage_1 = key.endswith(("/frozen_param_shapes", "/frozen_param_fragments"))
        counts_keys = key.endswith((".pt", ".pt/optimizer_state_dict"))
        is_elastic_step = re.search(r"base_optimizer_state/\d+/step", key)  # that loader pads it like a moment
        return not (is_unlisted_at_stage_1 or counts_keys or is_elastic_step or any(part in key for part in MAY_DIFFER))

    return sorted(key for key in ours.keys() | native.keys() if ours.get(key) != native.get(key) and matters(key))


@pytest.mark.parametrize(("case", "world_size", "stage", "zero"), TARGETS, ids=str)
def test_a_live_engine_holds_the_same_masters_and_moments(case, world_size, stage, zero, tmp_path):
    facts, out = corpus.facts(case), tmp_path / "out"
    options = {"sub_group_size": zero.get("sub_group_size"), "round_robin": zero.get("round_robin_gradients")}
    resize(corpus.source(case), out, world_size, stage, accept=["taken-as-frozen"] * ("frozen" in case), **options)
    processes = world_size * (2 if case.startswith(("pipe", "tp")) else 1)
    results = run_ranks(resized_runs.resume, case, stage, zero, "out", world_size=processes, folder=tmp_path)
    weights, moments, steps = results[0]
    kept = {name: tensor for name, tensor in weights.items() if name not in facts.get("not_stored", ())}
    corpus.assert_same_bits(kept, corpus.expected(case))
    truth = corpus.expected(case, "expected_optim.safetensors")
    corpus.assert_same_bits(moments, truth)
    assert steps == {open_checkpoint(corpus.source(case)).run.optimizer_step + 1}
    assert differences(contents(tag_of(out)), contents(tag_of(tmp_path / "native"))) == []
    assert table(out) == table(corpus.source(case))


@pytest.mark.parametrize(
    "optimizer",
    [("SGD", {"lr": 0.1, "momentum": 0.9}), ("NAdam", {"lr": 0.01})],
    ids=lambda optimizer: optimizer[0],
)
def test_training_goes_on_as_if_it_had_never_stopped(optimizer, tmp_path):
    def train(stage, world_size, *args):
        arguments = ("z3-fp32-w2", stage, TINY, optimizer, *args)
        return run_ranks(resized_runs.train, *arguments, world_size=world_size, folder=tmp_path)[0]

    unbroken = train(2, 1, 4)
    train(2, 2, 2, None, "run")
    resize(tmp_path / "run", tmp_path / "out", 1, 3)
    torch.testing.assert_close(train(3, 1, 2, "out"), unbroken, rtol=1e-5, atol=1e-6)


def test_a_checkpoint_from_before_the_first_step(tmp_path):
    def train(stage, world_size, *args):
        arguments = ("z3-fp32-w2", stage, {}, None, *args)
        return run_ranks(resized_runs.train, *arguments, world_size=world_size, folder=tmp_path)[0]

    start = train(3, 2, 0, None, "run")
    resize(tmp_path / "run", tmp_path / "out", 1, 2)
    corpus.assert_same_bits(train(2, 1, 0, "out"), start)


def test_lightning_continues_at_another_world_size_and_stage(tmp_path):
    unbroken = run_ranks(resized_runs.run_lightning, 2, 5, "first", world_size=2, folder=tmp_path)[0]
    resize(tmp_path / "first" / "epoch=1.ckpt", tmp_path / "out.ckpt", 1, 3)
    resumed = run_ranks(resized_runs.run_lightning, 3, 5, "second", "out.ckpt", world_size=1, folder=tmp_path)[0]
    assert resumed == pytest.approx({step: unbroken[step] for step in (2, 3, 4)}, rel=1e-5)


def test_stage_1_with_fp32_accumulation_is_run_by_bf16_optimizer_which_does_not_shuffle(tmp_path):
    def train(stage, world_size, *args):
        arguments = ("z1-bf16-w3-bf16opt", stage, SHUFFLED if stage == 3 else {}, None, *args)
        return run_ranks(resized_runs.train, *arguments, world_size=world_size, folder=tmp_path)[0]

    trained = train(3, 1, 2, None, "run")
    resize(tmp_path / "run", tmp_path / "out", 2, 1)
    corpus.assert_same_bits(train(1, 2, 0, "out"), trained)


def test_a_real_factored_optimizer_is_refused(tmp_path):
    run_ranks(resized_runs.train, "z3-fp32-w2", 2, {}, ("Adafactor", {}), 1, None, "run", world_size=1, folder=tmp_path)
    with pytest.raises(UnsupportedError, match="factored optimizer"):
        resize(tmp_path / "run", tmp_path / "out", 2)
