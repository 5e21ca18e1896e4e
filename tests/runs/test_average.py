"""`ckpt average`, against torch's own mean in float64."""

import json
from fractions import Fraction

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import ckpt_cli
from support import corpus, whole_runs
from support.cli import ckpt
from support.crashed_runs import SHARD, cut
from support.hints import AWKWARD, follows, pasted
from support.small_models import Net, saved


def average(*args, code=0):
    return ckpt("average", *args, "--json").expect(code)


def several(folder, *states):
    return [saved(folder / f"{index}.pt", state) for index, state in enumerate(states)]


def test_real_checkpoints_give_torchs_mean_and_a_model_that_loads(tmp_path):
    import transformers

    run, out = corpus.source("hf-llama-z3"), tmp_path / "out"
    inputs = average(run, "--last", 2, "--output", out).json["inputs"]
    assert [(each["step"], each["weight"]) for each in inputs] == [(5, 0.5), (10, 0.5)]
    older, newer = ckpt_cli.load_state_dict(run / "checkpoint-5"), corpus.expected("hf-llama-z3")
    mean = {name: torch.stack([older[name], newer[name]]).double().mean(0).float() for name in newer}
    corpus.assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), mean)
    recorded = json.loads(safe_open(out / "model.safetensors", "pt").metadata()["ckpt_average_of"])
    assert recorded == [each | {"path": each["path"].removeprefix(f"{run}/")} for each in inputs]


@pytest.mark.parametrize("weights", [[1, 1, 1], [1, 1, 2], [0.3, -0.1, 0.9]])
def test_weights_and_many_windows(weights, tmp_path):
    values = [torch.randn(700_001), torch.randn(700_001).bfloat16(), torch.randn(700_001).half()]
    sources = several(tmp_path, *({"w": each} for each in values))
    average(*sources, "--weights", ", ".join(map(str, weights)), "-o", tmp_path / "out.pt")
    total = sum(each.double() * weight for each, weight in zip(values, weights, strict=True))
    corpus.assert_same_bits(
        torch.load(tmp_path / "out.pt"), {"w": (total / float(sum(map(Fraction, weights)))).float()}
    )
    assert len(json.loads(ckpt_cli.inspect(tmp_path / "out.pt").metadata["ckpt_average_of"])) == 3


@pytest.mark.parametrize("weights", ["1,1,1", "0.1,0.7,3", "2,-1,0"])
def test_the_mean_of_equal_inputs_is_the_same_bits(weights, tmp_path):
    odd = torch.tensor([-0.0, 1e-45, 3.4e38, 1 / 3])
    state = {"w": torch.randn(999), "d": torch.randn(999).double(), "odd": odd, "mask": torch.tensor([0, -torch.inf])}
    average(*several(tmp_path, state, state, state), "--weights", weights, "-o", tmp_path / "out.pt", "--strict")
    corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), state)


@pytest.mark.parametrize(("dtype", "unit"), [("bf16", 2**-7), ("fp16", 2**-10)])
def test_it_rounds_once(dtype, unit, tmp_path):
    """Each mean lies just off the middle between two 16-bit values, by less than float32 can hold."""
    middles = torch.tensor([1 + unit / 2, 1 + 3 * unit / 2, -1 - unit / 2, 1 + unit / 2])
    nudged = middles + torch.tensor([1, -1, -1, 0]) * 2**-23
    average(
        *several(tmp_path, *({"w": each} for each in (middles, middles, nudged))),
        "--dtype",
        dtype,
        "-o",
        tmp_path / "o.pt",
    )
    assert torch.load(tmp_path / "o.pt")["w"].tolist() == [1 + unit, 1 + unit, -1 - unit, 1]


def test_ties_stay_and_what_has_no_mean_is_the_newests(tmp_path):
    def content(step):
        extra = {"count": torch.tensor(step), "_extra_state": torch.tensor([step / 1])}
        return {"model": Net(tied=True).state_dict() | extra, "global_step": step}

    average(*several(tmp_path, content(9), content(4)), "-o", tmp_path / "out.pt")
    found = torch.load(tmp_path / "out.pt")
    assert (found["count"].item(), found["_extra_state"].item()) == (9, 9)
    assert found["lm_head.weight"].data_ptr() == found["embed.weight"].data_ptr()


@pytest.mark.parametrize(
    ("other", "kind"),
    [
        ({"w.weight": torch.ones(3)}, "not-averageable"),
        ({"w.weight": torch.ones(2), "w.bias": torch.ones(2)}, "not-averageable"),
        ({"w.weight": torch.ones(2, dtype=torch.int8), "w.SCB": torch.ones(2)}, "not-averageable"),
        ({"w.weight": torch.empty(0)}, "hollow"),
        ({"w.weight": torch.tensor([1, torch.nan])}, "non-finite"),
    ],
)
def test_inputs_that_do_not_agree_or_hold_nan(other, kind, tmp_path):
    sources = several(tmp_path, other, {"w.weight": torch.ones(2)})
    error = average(*sources, "--weights", "0,1", "-o", tmp_path / "out.pt", code=2).json["error"]
    assert (error["kind"], error["path"]) == (kind, str(sources[0]))
    assert not (tmp_path / "out.pt").exists()


@follows
def test_adapters_are_merged_first(tmp_path):
    run, base = corpus.copy_of("hf-lora-z3", tmp_path / AWKWARD), corpus.source("hf-llama-z2")
    problems = average(run, "--last", 2, "-o", tmp_path / "out", code=2).json["error"]["problems"]
    merged = [tmp_path / f"{index}.safetensors" for index in range(2)]
    for problem, out in zip(problems, merged, strict=True):
        pasted(problem["hint"], "--base", base, OUT=out).expect(0)
    average(*merged, "-o", tmp_path / "out.safetensors")
    one, other = map(load_file, merged)
    mean = {name: ((one[name].double() + other[name]) / 2).float() for name in one}
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), mean)


def test_last_passes_over_a_save_in_progress_but_not_a_damaged_one(tmp_path):
    run = whole_runs.tags(tmp_path)
    cut(run / "global_step4" / SHARD)
    average(run, "--last", 2, "-o", tmp_path / "out.pt", code=2)
    (run / "latest").write_text("global_step3")
    assert [each.step for each in ckpt_cli.average(run, last=2, output=tmp_path / "out.pt").inputs] == [2, 3]


@pytest.mark.parametrize(
    "flags",
    [(), ("--last", 9), ("--last", 1), *(("--last", 2, "--weights", each) for each in ("1", "1,x", "1,-1", "nan,1"))],
)
def test_usage(flags, tmp_path):
    assert average(corpus.source("hf-llama-z3"), *flags, "-o", tmp_path / "o", code=2).kinds("error") == ["usage"]
