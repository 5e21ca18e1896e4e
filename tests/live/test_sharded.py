"""`load_into` on two ranks: sharded parameters stay sharded, and hold the checkpoint's values."""

import pytest
import torch

from support import sharded_models as models
from support.ranks import run_ranks
from support.small_models import saved


@pytest.fixture
def source():
    torch.manual_seed(0)
    return models.tied_model()


def test_dtensors_keep_their_placements_and_train(tmp_path, source):
    path = saved(tmp_path / "a.pt", source)
    wanted = models.trained_once(source)
    for rank, found in enumerate(run_ranks(models.load_into_dtensors, path, folder=tmp_path)):
        assert len(found) == 4
        for case, (is_kept, rows, *outputs) in found.items():
            assert (is_kept, rows) == (True, 2 - rank), case
            torch.testing.assert_close(outputs, [wanted, wanted], atol=1e-5, rtol=1e-5)


def test_inside_gathered_parameters_the_load_outlasts_the_block_and_a_step(tmp_path, source):
    wanted = {name: each.tolist() for name, each in source.state_dict().items()}
    for found in run_ranks(models.load_while_gathered, saved(tmp_path / "a.pt", source), folder=tmp_path):
        assert len(found) == 4
        for case, moments in found.items():
            assert moments == [wanted] * len(moments), case


def test_one_ranks_experts_are_not_given_to_all(tmp_path):
    assert run_ranks(models.load_into_experts, folder=tmp_path) == [("expert-parallel", True)] * 2
