"""Every command gives the same answer on NaN and Inf."""

import pytest
import torch

from support import corpus
from support.cli import ckpt
from support.crashed_runs import MODEL_FILE, trainer_checkpoint

INF, NAN = float("inf"), float("nan")


def verdicts(run, folder, *resize):
    """Whether each command calls it damage."""
    return [
        "non-finite" in ckpt("inspect", run, "--verify", "--json").kinds("problems"),
        "non-finite" in ckpt("inspect", run, "--stats", "--json").kinds("problems"),
        ckpt("convert-zero", run, folder / "out.pt").code != 0,
        ckpt("restore", run).code != 0,
        ckpt("restore", run, "--to", folder / "copy", *resize).code != 0,
    ]


@pytest.mark.parametrize(
    ("name", "values", "is_damage"),
    [
        ("attn.bias", [0, -INF], False),
        ("causal_mask", [0, -INF], False),
        ("best_loss", [INF], False),
        ("observer.max_val", [-INF], False),
        ("causal_mask", [0, NAN], True),
        ("layer.weight", [0, -INF], True),
        ("layer.bias", [1, INF], True),
        ("gamma", [1, INF], True),
    ],
)
def test_in_a_plain_file(name, values, is_damage, tmp_path):
    trainer_checkpoint(tmp_path / "run" / "checkpoint-1", 1, **{name: torch.tensor(values).float()})
    assert verdicts(tmp_path / "run", tmp_path) == [is_damage] * 5


@pytest.mark.parametrize("resize", [(), ("--world-size", 3)])
@pytest.mark.parametrize(("value", "is_damage"), [(INF, False), (-INF, False), (NAN, True)])
def test_in_a_tag_that_lists_its_buffers(value, is_damage, resize, tmp_path):
    def add_buffer(saved):
        saved["module"]["running_weight"] = torch.tensor([1, value])
        saved["buffer_names"].append("running_weight")

    run = corpus.copy_of("z2-bf16-w2-resume", tmp_path)
    corpus.edit(corpus.only(run, MODEL_FILE), add_buffer)
    assert verdicts(run, tmp_path, *resize) == [is_damage] * 5
