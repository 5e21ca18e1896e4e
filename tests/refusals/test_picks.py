"""A pick is right, or it is refused."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.hints import flag_in, follows
from support.lora_models import llama
from support.refusals import SITUATIONS, Job
from support.small_models import Net


def state(seed):
    torch.manual_seed(seed)
    return dict(Net(depth=1).state_dict())


def exported(source, *flags):
    Job(source).run("--force", "--strict", *flags).expect(0)
    return load_file("out.safetensors")


def trainer_run(final, final_step=None, best=None):
    """Checkpoints of steps 10 and 20, and beside them a final model with the weights of step `final`."""
    for folder, seed, step in (
        ("run/checkpoint-10", 10, 10),
        ("run/checkpoint-20", 20, 20),
        ("run", final, final_step),
    ):
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(state(seed), f"{folder}/model.safetensors")
        if step:
            recorded = {"global_step": step, "best_model_checkpoint": best and f"/elsewhere/checkpoint-{best}"}
            Path(folder, "trainer_state.json").write_text(json.dumps(recorded))


@follows
@pytest.mark.parametrize("run", [{"final": 25, "final_step": 25}, {"final": 10, "best": 10}], ids=["later", "best"])
def test_the_final_model_is_taken_where_the_run_ended_with_it(run):
    trainer_run(**run)
    corpus.assert_same_bits(exported("run"), state(run["final"]))
    found = ckpt("inspect", "run", "--json").expect(0).json
    assert found["path"] == "run/model.safetensors"
    corpus.assert_same_bits(exported("run", *flag_in(" ".join(found["notes"]), "--tag")), state(20))


@follows
def test_a_folder_whose_number_is_higher_than_its_step():
    for number, step in ((10, 10), (20, 5)):
        Path(f"run/step_{number}").mkdir(parents=True)
        torch.save({"model": state(number), "global_step": step}, f"run/step_{number}/model.pt")
    error = Job("run").run().expect(2).json["error"]
    assert error["kind"] == "newer-checkpoint"
    for choice, number in zip(error["hint"].split(" or "), (10, 20), strict=True):
        corpus.assert_same_bits(exported("run", *flag_in(choice, "--tag")), state(number))


def test_a_final_model_that_is_the_last_checkpoint_needs_no_choice():
    trainer_run(final=20)
    corpus.assert_same_bits(exported("run"), state(20))


@follows
@pytest.mark.parametrize("run", [{"final": 25}, {"final": 10, "final_step": 10}, {"final": 5, "best": 10}], ids=str)
def test_a_final_model_that_the_files_do_not_explain(run):
    trainer_run(**run)
    error = Job("run").run().expect(2).json["error"]
    assert (error["kind"], "run/model.safetensors" in error["hint"]) == ("newer-checkpoint", True)
    corpus.assert_same_bits(exported("run", *flag_in(error["hint"], "--tag")), state(20))
    corpus.assert_same_bits(exported("run/model.safetensors"), state(run["final"]))


@follows
@pytest.mark.parametrize("counted", ["step_{}", "epoch_{}"])
def test_a_final_model_beside_accelerates_folders(counted):
    for folder, seed in ((f"run/{counted.format(1)}", 1), (f"run/{counted.format(2)}", 2), ("run", 3)):
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(state(seed), f"{folder}/model.safetensors")
    corpus.assert_same_bits(exported("run"), state(3))
    save_file(state(1), "run/model.safetensors")  # the run was resumed after it had ended once
    error = Job("run").run("--force").expect(2).json["error"]
    assert error["kind"] == "newer-checkpoint"
    corpus.assert_same_bits(exported("run", *flag_in(error["hint"], "--tag")), state(2))


@pytest.mark.parametrize(("step", "code"), [(2, 2), (4, 0)])
def test_the_model_beside_a_lost_tag_must_be_of_its_step(step, code):
    Path("run").mkdir()
    Path("run/latest").write_text("global_step4")
    Path("run/trainer_state.json").write_text(json.dumps({"global_step": step}))
    save_file(state(step), "run/model.safetensors")
    Job("run").run().expect(code)
    assert Path("out.safetensors").exists() == (code == 0)


@pytest.mark.parametrize("name", ["upscaler", "optical_flow", "scheduler_net", "adopter", "rng_model", "optimizer"])
def test_a_model_is_one_whatever_its_name(name):
    torch.save({name: state(1), "discriminator": state(2), "epoch": 3}, "last.pt")
    error = Job("last.pt").run().expect(2).json["error"]
    assert (error["kind"], name in error["message"]) == ("ambiguous-key", True)
    corpus.assert_same_bits(exported("last.pt", "--key", name), state(1))


@pytest.mark.parametrize("name", ["optimizer", "opt_g", "adam", "second_model"])
def test_an_optimizer_is_none_whatever_its_name(name):
    model = Net(depth=1)
    optimizer = torch.optim.Adam(model.parameters())
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    torch.save({name: optimizer.state_dict(), "net": state(1), "rng": {"cpu": torch.get_rng_state()}}, "last.pt")
    corpus.assert_same_bits(exported("last.pt"), state(1))


def test_inspect_describes_several_models_without_a_choice():
    torch.save({"generator": state(1), "critic": state(2)}, "last.pt")
    names = {each["name"] for each in ckpt("inspect", "last.pt", "--json", "--strict").expect(0).json["tensors"]}
    assert names == {f"{model}.{name}" for model in ("generator", "critic") for name in state(1)}
    ckpt("inspect", SITUATIONS["several-models"]().source).expect(0)


def test_one_shard_is_not_the_model():
    llama().save_pretrained("run", max_shard_size=4000)
    shard = min(Path("run").glob("model-*.safetensors"))
    assert Job(shard).run().expect(2).kinds("error") == ["one-shard"]
    Path("run/model.safetensors.index.json").unlink()
    assert Job(shard).run().expect(2).kinds("error") == ["one-shard"]


@pytest.mark.parametrize(
    ("name", "steps", "seeds"),
    [("model_rank{}.pt", (1, 1), (1, 1)), ("rank{}.pt", (1, 2), (1, 2)), ("model_ep{}.pt", (None, None), (1, 2))],
    ids=["replicas", "other steps", "epochs"],
)
def test_neighbours_that_are_no_other_parts_pass_in_silence(name, steps, seeds):
    for index in range(2):
        torch.save({"model": state(seeds[index]), "step": steps[index]}, name.format(index))
    corpus.assert_same_bits(exported(name.format(0)), state(1))


@pytest.mark.parametrize(("rows", "kind"), [(4, "missing-rank"), (8, "world-size-unknown")], ids=["lost", "resized"])
def test_fewer_ranks_than_the_step_before(rows, kind):
    for step, rank, own_rows in ((1, 0, 4), (1, 1, 4), (2, 0, rows)):
        Path(f"run/step-{step}").mkdir(parents=True, exist_ok=True)
        offsets = {"DCP_SHARDING_INFO": json.dumps({"fc.weight": {"saved_offsets": [4 * rank, 0]}})}
        name = f"run/step-{step}/shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file({"fc.weight": torch.rand(own_rows, 2)}, name, offsets)
    assert Job("run").run().expect(2).kinds("error") == [kind]
    Job("run").run("--accept", "world-size-unknown").expect(2 if kind == "missing-rank" else 0)


@pytest.mark.parametrize("kind", ["newer-checkpoint", "several-models", "world-size-unknown", "wrong-rank"])
def test_what_one_command_doubts_all_doubt(kind):
    source = SITUATIONS[kind]().source
    for command in (("diff-state", source, source), ("average", source, source, "--output", "mean.safetensors")):
        assert kind in ckpt(*command, "--json").expect(2).kinds("error")
        ckpt(*command, "--accept", kind).expect(0)
    for call in (ckpt_cli.open_checkpoint, ckpt_cli.load_state_dict):
        with pytest.raises(ckpt_cli.RefusedError) as raised:
            call(source)
        assert raised.value.kind == kind
    Job(ckpt_cli.open_checkpoint(source, accept=kind)).call()


def test_a_later_step_under_a_lower_name():
    for name, step in (("step_10", 30), ("step_20", 20)):
        Path("run", name).mkdir(parents=True)
        torch.save({"model": {"weight": torch.full((2,), float(step))}, "step": step}, f"run/{name}/model.pt")
    assert Job("run").run().expect(2).kinds("error") == ["newer-checkpoint"]
    Job("run").run("--accept", "newer-checkpoint").expect(0)
    assert load_file("out.safetensors")["weight"].tolist() == [30, 30]
