"""`inspect RUN`: the run at a glance, its best, and `--history`."""

import html.parser
import itertools
import os
import time

import pytest
import torch

from support import corpus, whole_runs
from support.cli import ckpt
from support.crashed_runs import SHARD, cut
from support.small_models import Net, saved


def inspect(run, *flags, code=0):
    return ckpt("inspect", run, *flags, "--json").expect(code).json


def column(report, field):
    return [tag[field] for tag in report["tags"]]


def test_trainers_run_at_a_glance(tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20, 30, 40, 50), best=20)
    (run / "checkpoint-10" / "optimizer.pt").unlink()
    cut(run / "checkpoint-30" / "model.safetensors")
    (run / "checkpoint-50" / "trainer_state.json").unlink()
    (run / "checkpoint-50" / "optimizer.pt").touch()
    found = inspect(run, "--tag", "checkpoint-40")
    assert column(found, "state") == ["weights-only", "resumable", "damaged", "resumable", "being-written"]
    assert (column(found, "step"), column(found, "loss")) == (
        [10, 20, 30, 40, 50],
        [1 / 10, 1 / 20, 1 / 30, 1 / 40, None],
    )
    assert (found["metric_name"], column(found, "metric")) == ("eval_accuracy", [0.5, 0.9, 0.5, 0.5, None])
    assert column(found, "best") == [False, True, False, False, False]
    assert found["tags"][1]["bytes"] == sum(path.stat().st_size for path in (run / "checkpoint-20").iterdir())
    assert time.time() - found["tags"][1]["modified"] == pytest.approx(7200, abs=600)
    row = next(line for line in ckpt("inspect", run).out.splitlines() if "best" in line)
    assert row.split()[:4] + row.split()[-4:] == ["checkpoint-20", "20", "2", "h", "resumable", "0.05", "0.9", "best"]


def test_tags_at_a_glance(tmp_path):
    run = corpus.copy_of("z2-bf16-w2-three-tags", tmp_path)
    for path in (run / "global_step9").glob("*optim_states.pt"):
        path.unlink()
    (run / "global_step12").mkdir()
    assert column(inspect(run), "state") == ["weights-only", "resumable", "resumable", "being-written"]
    assert column(inspect(whole_runs.aged(run)), "state")[-1] == "damaged"


@pytest.mark.parametrize(
    ("make", "name"), [(whole_runs.trainer, "checkpoint-20"), (whole_runs.lightning, "step=20.ckpt")]
)
def test_tag_best(make, name, tmp_path):
    run = make(tmp_path, best=20)
    assert column(inspect(run), "best")[:3] == [False, True, False]
    assert ckpt("restore", run, "--tag", "best", "--json").expect(0).json["path"] == str(run / name)
    ckpt("convert-zero", run, tmp_path / "best.pt", "--tag", "BEST").expect(0)
    ckpt("diff-state", run / name, tmp_path / "best.pt").expect(0)
    (run / name).rename(tmp_path / name)
    assert "is gone" in inspect(run, "--tag", "best", code=2)["error"]["message"]


def test_without_a_monitor_there_is_no_best():
    for case in ("lightning-z2", "hf-llama-z3"):
        assert "no best" in inspect(corpus.CORPUS / case / "ckpt", "--tag", "best", code=2)["error"]["message"]


def drifting(folder, count):
    """Layer 0 never moves, layer 1 moves by less than float32 can square, and the head grows rows at step 3."""
    states = [dict(Net(depth=3).state_dict())]
    states[0]["layers.1.norm.bias"] = torch.zeros(4)
    for step in range(1, count):
        state = {
            name: each + (name[:8] not in ("layers.0", "layers.1")) * torch.randn_like(each)
            for name, each in states[-1].items()
        }
        state["layers.1.norm.bias"] = torch.full((4,), step * 1e-30)
        states.append(state | ({"lm_head.weight": torch.randn(30, 4)} if step == 3 else {}))
    return states


def as_run(folder, states):
    for step, state in enumerate(states):
        (folder / f"step_{step}").mkdir(parents=True)
        saved(folder / f"step_{step}" / "model.pt", state)
    return whole_runs.aged(folder)


def norm(tensors):
    return torch.cat([each.double().flatten() for each in tensors]).norm().item()


def test_norms_and_distances_are_torchs_over_more_checkpoints_than_are_open_at_once(tmp_path):
    states = drifting(tmp_path, 17)
    history = inspect(as_run(tmp_path, states), "--history")["history"]
    assert [each["step"] for each in history["checkpoints"]] == list(range(17))
    assert (history["never_moved"], history["first_non_finite"]) == (["layers.0"], None)
    assert len(history["layers"]) == 5
    for layer in history["layers"]:
        own = [[each for name, each in state.items() if name.startswith(layer["name"])] for state in states]
        moves = [
            norm(map(torch.sub, after, before)) if after[0].shape == before[0].shape else None
            for before, after in itertools.pairwise(own)
        ]
        assert layer["norms"] == pytest.approx(list(map(norm, own)), rel=1e-5)
        assert layer["distances"] == [move and pytest.approx(move, rel=1e-5) for move in (None, *moves)]


def test_the_first_nan_is_named_and_a_mask_is_none(tmp_path):
    states = [{"a.weight": torch.ones(3), "mask": torch.tensor([0, -torch.inf])} for _ in range(4)]
    for state in states[2:]:
        state["a.weight"][1] = torch.nan
    run = as_run(tmp_path, states)
    history = inspect(run, "--history")["history"]
    assert (history["first_non_finite"]["step"], history["first_non_finite"]["non_finite"]) == (2, ["a.weight"])
    assert history["never_moved"] == ["mask"]
    assert "first appears in step_2" in ckpt("inspect", run, "--history").expect(0).out


@pytest.mark.parametrize("damage", [cut, corpus.flip_master_bit])
def test_a_damaged_checkpoint_is_left_out_with_a_warning(damage, tmp_path):
    run = whole_runs.tags(tmp_path)
    damage(run / "global_step2" / SHARD)
    found = inspect(run, "--history")
    moments = found["history"]["checkpoints"]
    assert ([each["step"] for each in moments], len(found["warnings"])) == ([1, 3, 4], 1)
    assert moments[1]["distance"] == pytest.approx(2 * moments[0]["norm"], rel=1e-5)


def test_sparklines_fit_and_the_page_stands_alone(tmp_path):
    name = "<script>alert(1)</script>.weight"
    run = as_run(tmp_path / "run", [state | {name: torch.rand(2)} for state in drifting(tmp_path, 30)])
    shown = ckpt("inspect", run, "--history", "--report", tmp_path / "a.html", "--report", tmp_path / "a.md").expect(0)
    assert max(len(line) for line in shown.out.splitlines() if os.sep not in line) <= 80
    assert "█" in shown.out
    assert "█" in (tmp_path / "a.md").read_text()
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "a.html").read_text())
    assert not [tag for tag, attributes in tags if tag == "script" or attributes.keys() & {"src", "href"}]
    assert sum(tag == "svg" for tag, _ in tags) == 2 + 6
    assert sum(tag == "td" and "title" in attributes for tag, attributes in tags) == 6 * 29


def test_a_run_of_plain_files(tmp_path):
    run = whole_runs.plain_files(tmp_path, {"best.pt": 1, "ckpt_2.pt": 2, "ckpt_30.pt": 30})
    found = inspect(run, "--history")
    assert (column(found, "step"), found["history"]["layers"][0]["norms"]) == ([1, 2, 30], [2, 4, 60])
    assert inspect(run, "--tag", "best")["path"] == str(run / "best.pt")
