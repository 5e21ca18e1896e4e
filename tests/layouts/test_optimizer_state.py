"""Every command tells an optimizer from weights in the same way, and masters get their names by value."""

import pytest
import torch

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.trainers import converted

WEIGHTS = {"fc.weight": torch.full((2, 3), 1 / 3)}
MOMENTS = {"fc.weight": torch.full((2, 3), 1e-9)}
TORCHS = {"state": {0: {"exp_avg": torch.ones(2, 3)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}


@pytest.mark.parametrize(
    ("beside", "has_optimizer"),
    [
        ({"adam": TORCHS}, True),
        ({"trainer": {"steppers": [TORCHS]}}, True),
        ({"optimG": {"velocity": [torch.ones(2, 3)]}}, True),
        ({"optim_settings": {"lr": 0.1, "betas": [0.9, 0.99]}}, False),
        ({"config": {"optimizer": {"param_groups": [{"lr": 0.1}]}}}, False),
    ],
)
def test_an_optimizers_settings_are_not_its_state(beside, has_optimizer, tmp_path):
    torch.save({"model": WEIGHTS, "step": 3, **beside}, tmp_path / "step_3.pt")
    level = ckpt("restore", tmp_path, "--json").expect(0).json["level"]
    assert level == ("full" if has_optimizer else "weights")


@pytest.mark.parametrize("key", ["opt_125m", "optimized_model", "random_init"])
def test_a_name_does_not_hide_the_weights_beside_an_optimizer(key, tmp_path):
    torch.save({key: {"model": WEIGHTS, "optimizer": TORCHS}}, tmp_path / "saved.pt")
    corpus.assert_same_bits(converted(tmp_path / "saved.pt", tmp_path)[0], WEIGHTS)


def test_save_casts_weights_and_no_training_state(tmp_path):
    weights = ("model", "opt_model", "optimized")
    state = dict.fromkeys(weights, WEIGHTS) | dict.fromkeys(("opt", "opt_g", "optimizerD", "grad_scaler"), MOMENTS)
    ckpt_cli.save(state, tmp_path / "saved.pt", dtype="fp16")
    dtypes = {key: each["fc.weight"].dtype for key, each in torch.load(tmp_path / "saved.pt").items()}
    assert dtypes == {key: torch.float16 if key in weights else torch.float32 for key in state}


def megatron_save(folder, model, groups):
    (folder / "iter_0000001/mp_rank_00").mkdir(parents=True)
    saved = {"model": model, "optimizer": {"fp32_from_fp16_params": groups}, "iteration": 1}
    torch.save(saved, folder / "iter_0000001/mp_rank_00/model_optim_rng.pt")
    return folder / "iter_0000001"


def test_megatrons_masters_that_round_alike_are_named_by_their_order(tmp_path):
    masters = {"a.norm": torch.full((4,), 1.001), "a.weight": torch.rand(4, 4), "b.norm": torch.full((4,), 1.002)}
    model = {name: each.bfloat16() for name, each in masters.items()}
    source = megatron_save(tmp_path, model, [[masters["a.weight"]], [masters["a.norm"], masters["b.norm"]]])
    corpus.assert_same_bits(converted(source, tmp_path, "--strict")[0], masters)


@pytest.mark.parametrize("master", [1.001, 2.0], ids=["of either weight", "of neither weight"])
def test_megatrons_own_weights_stand_where_a_master_has_no_certain_name(master, tmp_path):
    model = {name: torch.ones(4, dtype=torch.bfloat16) for name in ("a.norm", "b.norm")}
    source = megatron_save(tmp_path, model, [[torch.full((4,), master)]])
    corpus.assert_same_bits(converted(source, tmp_path)[0], {name: each.float() for name, each in model.items()})
    assert ckpt_cli.open_checkpoint(source).run.has_unread_masters
