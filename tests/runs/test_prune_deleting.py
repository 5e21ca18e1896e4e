"""`prune --delete` takes only what is shown to be an earlier step of the same model and run."""

import json
import os
import shutil
from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file

from ckpt_cli.core.operations.prune import operation
from support import corpus, whole_runs
from support.cli import ckpt
from support.crashed_runs import trainer_checkpoint
from support.faults import killed_at
from support.pruning import ONE, actions, prune
from support.whole_runs import aged, trained

DELETE = (*ONE, "--delete")


def files(folder, saves, **common):
    """A run of plain files, from each one's name to its step, or to all that it holds beside the model."""
    (folder / "run").mkdir()
    for name, more in saves.items():
        content = trained(0) | common | (more if isinstance(more, dict) else {"global_step": more})
        torch.save({key: each for key, each in content.items() if each is not None}, folder / "run" / name)
    return aged(folder / "run")


def deleted(run):
    before = set(os.listdir(run))
    prune(run, *DELETE)
    return sorted(before - set(os.listdir(run)))


@pytest.mark.parametrize(
    "pattern",
    [
        *("epoch={0}-step={0}0.ckpt", "ckpt_{0}0.pt", "model-{0}0.pth", "resnet50_iter{0}0.pt", "save_e{0}.pt"),
        *("fold2-epoch={0}.ckpt", "step{0}0_2026010{0}.pt", "lr=0.001-epoch={0}.ckpt", "checkpoint_000{0}.pth.tar"),
    ],
)
def test_the_earlier_steps_of_an_ordinary_run_go(pattern, tmp_path):
    saves = {pattern.format(epoch): {"epoch": epoch, "global_step": 10 * epoch} for epoch in (1, 2, 3)}
    assert deleted(files(tmp_path, saves)) == list(saves)[:2]


@pytest.mark.parametrize(
    "other",
    [
        *("fold1-step=1.ckpt", "seed_7-step=1.ckpt", "teacher.ckpt", "teacher-step=1.ckpt", "step=1-swa.ckpt"),
        *("avg_1.ckpt", "step=1-v1.ckpt", "lr=0.1-step=1.ckpt", "1-step=1.ckpt", "final.ckpt"),
    ],
)
def test_a_name_of_another_series_stays(other, tmp_path):
    assert deleted(files(tmp_path, {other: 1, "step=2.ckpt": 2, "step=3.ckpt": 3})) == ["step=2.ckpt"]


@pytest.mark.parametrize("flags", [(), ("--delete",)])
@pytest.mark.parametrize(
    "other",
    [
        {"model": trained(0, width=8)["model"]},
        {"model": {"other.weight": torch.ones(2, 2)}},
        {"seed": 2},
        {"args": Namespace(fold=1)},
        {"hyper_parameters": {"optimizer": {"lr": 0.5}}},
    ],
    ids=str,
)
def test_another_model_or_run_under_the_same_names_stays_whole(other, flags, tmp_path):
    common = {"seed": 1, "args": Namespace(fold=0), "hyper_parameters": {"optimizer": {"lr": 0.1}}}
    run = files(tmp_path, {"step=1.ckpt": other | {"global_step": 1}, "step=2.ckpt": 2, "step=3.ckpt": 3}, **common)
    assert actions(prune(run, *ONE, *flags)) == ["keep", "delete" if flags else "slim", "keep"]


def test_no_fold_is_taken_for_the_run(tmp_path):
    run = files(tmp_path, {f"fold{fold}-step={step}.ckpt": step for fold in (0, 1) for step in (1, 2 + fold)})
    assert deleted(run) == []
    assert actions(prune(run, *ONE)) == ["slim", "slim", "keep", "keep"]


def test_the_only_step_with_the_frozen_weights_stays(tmp_path):
    run = whole_runs.twice("z3-bf16-w3-frozen", tmp_path)
    for path in run.glob("checkpoint-2/*/*model_states.pt"):
        corpus.edit(path, lambda saved: saved.update(frozen_param_fragments=None, frozen_param_shapes=None))
    assert deleted(aged(run)) == []


def test_a_teacher_with_a_higher_step_does_not_take_the_runs_place(tmp_path):
    teacher = {"model": trained(0, width=8)["model"], "global_step": 900}
    run = files(tmp_path, {"step=1.ckpt": 1, "step=2.ckpt": 2, "step=900.ckpt": teacher})
    assert deleted(run) == []
    assert actions(prune(run, *ONE)) == ["slim", "keep", "keep"]


def edit_state(step, change):
    state = json.loads((step / "trainer_state.json").read_text())
    change(state)
    (step / "trainer_state.json").write_text(json.dumps(state))


def test_trainers_log_tells_a_restart_from_another_run(tmp_path):
    run = whole_runs.trainer(tmp_path)
    for step in run.iterdir():
        torch.save(Namespace(run_name=step.name), step / "training_args.bin")
    for step in (10, 20):
        edit_state(run / f"checkpoint-{step}", lambda state: state["log_history"][0].update(loss=7.0))
    assert deleted(aged(run)) == ["checkpoint-30"]


def test_a_file_that_lightnings_ranking_lacks_is_of_another_run(tmp_path):
    def ranking(step, *steps):
        state = {"monitor": "loss", "best_k_models": {f"/logs/step={each}.ckpt": 1.0 for each in steps}}
        return {"global_step": step, "callbacks": {"ModelCheckpoint": state}}

    saves = {"step=1.ckpt": ranking(1, 1), "step=2.ckpt": ranking(2, 2), "step=3.ckpt": ranking(3, 2, 3)}
    assert deleted(files(tmp_path, saves)) == ["step=2.ckpt"]


def test_an_average_under_a_steps_name_stays(tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20, 30))
    ckpt("average", run, "--last", 2, "--output", run / "checkpoint-15").expect(0)
    (run / "checkpoint-5").mkdir()
    save_file({"w.weight": torch.ones(4, 4)}, run / "checkpoint-5" / "model.safetensors")
    (run / "checkpoint-10" / "optimizer.pt").unlink()
    assert deleted(aged(run)) == ["checkpoint-10", "checkpoint-20"]


def test_a_step_with_a_model_that_later_ones_lack_stays(tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20, 30))
    save_file({"t.weight": torch.ones(2)}, run / "checkpoint-10" / "model_1.safetensors")
    assert deleted(aged(run)) == ["checkpoint-20"]


@pytest.mark.parametrize("name", ["epoch={}-score={:.2f}.ckpt", "epoch{:02}-val_loss{:.3f}.ckpt", "epoch_{}_{:.1f}.pt"])
def test_a_best_that_only_its_name_marks_stays_whichever_way_it_ranks(name, tmp_path):
    saves = {name.format(epoch, score): epoch for epoch, score in enumerate((0.5, 0.1, 0.9, 0.4, 0.3), 1)}
    assert deleted(files(tmp_path, saves, optimizer=None)) == [list(saves)[0], list(saves)[3]]  # noqa: RUF015


def test_a_best_that_a_note_names_stays(tmp_path):
    run = whole_runs.trainer(tmp_path, (1, 10, 20))
    (run / "best_checkpoint.txt").write_text("/runs/a/checkpoint-10\n")
    assert deleted(run) == ["checkpoint-1"]


@pytest.mark.parametrize("given", ["run", "run/checkpoints"])
@pytest.mark.parametrize("link", ["best", "checkpoints/a/b/release", "checkpoints/checkpoint-30/vocab.txt"])
@pytest.mark.parametrize("target", ["checkpoint-10", "checkpoint-10/model.safetensors"])
def test_what_a_link_leads_to_stays(given, link, target, tmp_path):
    home = shutil.move(whole_runs.trainer(tmp_path / "made", (10, 20, 30)), tmp_path / "run" / "checkpoints")
    (tmp_path / "run" / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "run" / link).symlink_to(home / target)
    prune(aged(tmp_path / given), *DELETE)
    assert [(home / f"checkpoint-{step}").exists() for step in (10, 20)] == [True, False]


def test_an_order_that_rests_on_file_times_deletes_nothing(tmp_path):
    run = files(tmp_path, {f"ckpt_{name}.ckpt": {} for name in "abc"})
    for hours, name in enumerate("cba", 1):
        os.utime(run / f"ckpt_{name}.ckpt", (1_700_000_000 - 3600 * hours,) * 2)
    assert deleted(run) == []


def test_an_evaluation_of_an_abandoned_step_does_not_make_it_the_live_run(tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20, 900))
    (aged(run / "checkpoint-900", hours=50) / "eval_results.json").write_text("{}")
    os.utime(run / "checkpoint-900" / "eval_results.json", (os.path.getmtime(run) + 3600,) * 2)
    assert deleted(run) == ["checkpoint-10"]


def test_a_step_that_counts_within_its_epoch_does_not_order_the_run(tmp_path):
    saves = {f"save_e{epoch}.pt": {"epoch": epoch, "step": step} for epoch, step in ((1, 900), (2, 400), (3, 100))}
    run = files(tmp_path, saves)
    assert ckpt("restore", run, "--json").expect(0).json["path"] == str(run / "save_e3.pt")
    assert deleted(run) == ["save_e1.pt", "save_e2.pt"]


@pytest.mark.parametrize("name", ["value_head.safetensors", "adapter_model.safetensors", "README.md", "ema/model.pt"])
def test_what_it_leaves_in_a_folder_is_no_checkpoint_until_a_trainer_saves_there(name, tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20))
    mine = run / "checkpoint-10" / name
    mine.parent.mkdir(exist_ok=True)
    save_file({"v.weight": torch.ones(4)}, mine)
    assert actions(prune(aged(run), *DELETE)) == ["delete", "keep"]
    assert actions(prune(aged(run), *DELETE)) == ["keep"]
    ckpt("convert-zero", run, tmp_path / "out" / "{step}.safetensors", "--all-tags").expect(0)
    assert (os.listdir(tmp_path / "out"), mine.exists()) == (["20.safetensors"], True)
    shutil.copytree(trainer_checkpoint(tmp_path / "anew", 10), run / "checkpoint-10", dirs_exist_ok=True)
    assert len(prune(aged(run), *ONE[:2])["checkpoints"]) == 2


@pytest.mark.parametrize("make", [whole_runs.trainer, whole_runs.tags])
def test_a_kill_among_the_removals_is_finished_by_the_next_prune(make, tmp_path):
    start, run = make(tmp_path / "start", (1, 2)), tmp_path / "run"
    older = min(start.iterdir())
    (older / "notes.txt").write_text("mine")
    aged(start)
    for number in range(1000):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(start, run)
        if not killed_at(number, "prune", run, *DELETE):
            break
        prune(run, *DELETE)
        assert sorted(os.listdir(run / older.name)) == ["deleted_by_ckpt.json", "notes.txt"], number
    assert 3 < number < 999


@pytest.mark.parametrize(
    ("meddle", "code", "kind"),
    [
        (lambda run: (run / "checkpoint-1" / "results.json").write_text("{}"), 1, "source-changed"),
        (lambda run: (run / "checkpoint-1" / "optimizer.pt").write_text("anew"), 1, "source-changed"),
        (lambda run: shutil.rmtree(run / "checkpoint-2"), 2, "still-growing"),
    ],
)
def test_a_change_after_the_plan_stops_the_deletion(meddle, code, kind, tmp_path, monkeypatch):
    run, carry_out = whole_runs.trainer(tmp_path, (1, 2)), operation.carry_out
    monkeypatch.setattr(operation, "carry_out", lambda *args: (meddle(run), carry_out(*args)))
    assert ckpt("prune", run, *DELETE, "--json").expect(code).kinds("warnings" if code == 1 else "error") == [kind]
    assert (run / "checkpoint-1" / "model.safetensors").exists()


def test_one_that_cannot_be_read_is_not_shown_to_be_of_the_run(tmp_path):
    run = whole_runs.trainer(tmp_path, (1, 2))
    os.truncate(run / "checkpoint-1" / "model.safetensors", 90)
    before = corpus.snapshot(aged(run))
    assert actions(prune(run, *DELETE, code=1)) == ["leave", "keep"]
    assert corpus.snapshot(run) == before


@pytest.mark.parametrize("holder", ["args", "config", "training_args.bin"])
@pytest.mark.parametrize(
    ("changed", "goes"),
    [
        *(({key: 7}, False) for key in ("lr", "warmup_steps", "per_device_train_batch_size", "lora_dropout", "loss")),
        *(({key: 7}, True) for key in ("max_steps", "start_epoch", "local_rank", "world_size", "logging_steps")),
        *(({key: "b"}, True) for key in ("output_dir", "resume_from_checkpoint", "device", "timestamp", "hub_token")),
        ({"dataset": "/mnt/c4"}, False),
        ({"dataset": "/scratch/wiki"}, True),
        ({"optim": {"betas": (0.8, 0.9)}}, False),
    ],
    ids=str,
)
def test_only_settings_that_a_resume_changes_may_differ(changed, goes, holder, tmp_path):
    usual = dict.fromkeys(changed, 1) | {"dataset": "/mnt/wiki", "optim": {"betas": (0.9, 0.9)}}
    settings = {1: usual | changed, 2: usual}
    if holder == "training_args.bin":
        for step, each in settings.items():
            torch.save(Namespace(**each), trainer_checkpoint(tmp_path / "run" / f"checkpoint-{step}", step) / holder)
        run = aged(tmp_path / "run")
    else:
        held = {step: Namespace(**each) if holder == "args" else each for step, each in settings.items()}
        run = files(tmp_path, {f"step={step}.ckpt": {"global_step": step, holder: held[step]} for step in held})
    assert len(deleted(run)) == goes
