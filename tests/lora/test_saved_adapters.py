"""Saves with named adapters, an adapter's folder as the output, and loading into a PeftModel. Logits judge each."""

import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckpt_cli
from support.cli import ckpt
from support.hints import flag_in, follows
from support.lora_models import TOKENS, adapted, llama, logits_of, randomized, save_adapter, saved

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
SECOND = {"r": 3, "lora_alpha": 1, "target_modules": ["q_proj", "k_proj"]}


def with_adapters(base, trained, *frozen):
    names = sorted([trained, *frozen], key=lambda name: name != "default")
    model = adapted(base, names[0])
    for name in names[1:]:
        model.add_adapter(name, peft.LoraConfig(**SECOND, init_lora_weights=False))
    model.set_adapter(trained)
    return model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Runs of Trainer, and the logits that each ended with."""
    root = tmp_path_factory.mktemp("runs")
    base, logits = saved(llama(), root / "base"), {}
    runs = {
        "one": ["default"],
        "two": ["dpo", "default"],
        "named": ["mine"],
        "ref": ["default", "ref"],
        "reference": ["policy", "reference"],
    }
    for run, names in runs.items():
        model = with_adapters(base, *names)
        arguments = transformers.TrainingArguments(
            root / run, max_steps=3, save_steps=1, learning_rate=0.05, report_to=[], use_cpu=True, disable_tqdm=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": TOKENS[0], "labels": TOKENS[0]}])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer.train()
            trainer.save_model(root / f"{run}-final")
        logits[run] = logits_of(model.eval())
    return root, logits


@pytest.fixture
def copied(trained, tmp_path):
    return lambda run: (shutil.copytree(trained[0] / run, tmp_path / run), trained[1][run])


def convert(source, out, *flags):
    return ckpt("convert-zero", source, out, "--json", "--force", *flags)


def assert_gives(model, wanted):
    torch.testing.assert_close(logits_of(model.eval()), wanted, rtol=0, atol=2e-5 * wanted.abs().max().item())


def assert_merges(source, out, wanted, *flags):
    result = convert(source, out, "--merge-lora", "--strict", *flags).expect(0)
    assert_gives(transformers.AutoModelForCausalLM.from_pretrained(out), wanted)
    return result


@follows
def test_several_adapters_are_refused_until_one_is_named(trained, copied, tmp_path):
    (run, wanted), out = copied("two"), tmp_path / "out"
    shutil.copytree(trained[0] / "two-final", run, dirs_exist_ok=True)
    for source in (run, run / "checkpoint-3", trained[0] / "two-final"):
        for flags in ([], ["--merge-lora"], ["--format", "peft"]):
            refused = convert(source, tmp_path / "none", *flags).expect(2)
            assert refused.kinds("error") == ["several-models"]
        assert_merges(source, out, wanted, *flag_in(refused.json["error"]["hint"], "--adapter"))
    assert not (tmp_path / "none").exists()
    assert_merges(run / "checkpoint-3/dpo", out, wanted)
    first = logits_of(peft.PeftModel.from_pretrained(llama(), run / "checkpoint-3"))
    assert_merges(run, out, first, "--adapter", "default")
    assert_merges(run / "checkpoint-3" / WEIGHTS, out, first)
    assert "default, dpo" in convert(run, out, "--merge-lora", "--adapter", "sft").expect(2).json["error"]["hint"]
    convert(run, tmp_path / "dpo.safetensors", "--adapter", "dpo").expect(0)
    assert load_file(tmp_path / "dpo.safetensors").keys() == load_file(run / "dpo" / WEIGHTS).keys()


def test_readers_name_an_adapter_by_its_path(copied):
    run, wanted = copied("two")
    with pytest.raises(ckpt_cli.RefusedError, match="several adapters"):
        ckpt_cli.load_state_dict(run)
    model = adapted(llama(), **SECOND)
    peft.set_peft_model_state_dict(model, ckpt_cli.load_state_dict(run / "checkpoint-3/dpo"))
    assert_gives(model, wanted)
    steps = run / "checkpoint-1", run / "checkpoint-3"
    assert set(ckpt("diff-state", *steps, "--json").expect(2).kinds("error")) == {"several-models"}
    ckpt("diff-state", *(step / "dpo" for step in steps)).expect(1)
    ckpt("inspect", run, "--verify", "--strict").expect(0)


def test_final_model_with_several_adapters(trained, copied, tmp_path):
    run, wanted = copied("two")
    shutil.copytree(trained[0] / "two-final", run, dirs_exist_ok=True)
    shutil.move(run / "checkpoint-3/trainer_state.json", run)
    shutil.rmtree(run / "checkpoint-3")
    assert convert(run, tmp_path / "out", "--merge-lora").expect(2).kinds("error") == ["several-models"]
    assert_merges(run, tmp_path / "out", wanted, "--adapter", "dpo")


def test_named_adapter_has_the_saves_tokenizer_but_only_its_own_config(copied, tmp_path):
    step = copied("two")[0] / "checkpoint-3"
    (step / "chat_template.jinja").write_text("{{ messages }}")
    convert(step / "dpo", tmp_path / "out", "--merge-lora").expect(0)
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ messages }}"
    (step / "dpo" / CONFIG).unlink()
    assert convert(step / "dpo", tmp_path / "out", "--merge-lora").expect(2).kinds("error") == ["no-adapter-config"]


@pytest.mark.parametrize("name", ["named", "ref", "reference"])
def test_the_one_trained_adapter_needs_no_flag(name, trained, copied, tmp_path):
    run, wanted = copied(name)
    for source in (run, trained[0] / f"{name}-final"):
        result = assert_merges(source, tmp_path / "out", wanted)
        assert result.says("frozen reference") == (name != "named")
    ckpt("inspect", run, "--verify", "--strict").expect(0)
    assert ckpt("restore", run, "--print-path").expect(0).out.strip() == str(run / "checkpoint-3")


def with_nan(folder):
    save_file({key: each * torch.nan for key, each in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)


DAMAGE = {
    "nan": with_nan,
    "no weights": lambda folder: (folder / WEIGHTS).unlink(),
    "no config": lambda folder: (folder / CONFIG).unlink(),
    "cut config": lambda folder: (folder / CONFIG).write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_in_a_named_adapter_is_the_saves(damage, copied, tmp_path):
    run, _ = copied("two")
    DAMAGE[damage](run / "checkpoint-3/dpo")
    assert ckpt("restore", run, "--print-path").expect(0).out.strip() == str(run / "checkpoint-2")
    assert ckpt("inspect", run, "--verify", "--json").json["tags"][-1]["problems"]
    convert(run, tmp_path / "out", "--merge-lora", "--adapter", "dpo").expect(2)


@pytest.mark.parametrize(("name", "lost"), [("two", f"dpo/{WEIGHTS} dpo/{CONFIG}"), ("ref", WEIGHTS)])
def test_no_other_adapter_stands_in_for_a_lost_one(name, lost, copied, tmp_path):
    run, _ = copied(name)
    for path in lost.split():
        (run / "checkpoint-3" / path).unlink()
    convert(run, tmp_path / "out", "--merge-lora").expect(2)
    ckpt("prune", run, "--keep-last", 1, "--delete", "--apply")
    assert all((run / "checkpoint-2" / path).is_file() for path in lost.split())


@pytest.mark.parametrize(("name", "adapter"), [("two", "dpo"), ("named", "mine")])
def test_copy_and_prune_take_every_adapter(name, adapter, copied, tmp_path):
    run, wanted = copied(name)
    ckpt("restore", run, "--to", tmp_path / "copy").expect(0)
    assert_gives(peft.PeftModel.from_pretrained(llama(), tmp_path / "copy" / adapter), wanted)
    before = logits_of(peft.PeftModel.from_pretrained(llama(), run / "checkpoint-1" / adapter))
    ckpt("prune", run, "--keep-last", 2, "--apply").expect(0)
    assert not (run / "checkpoint-1/optimizer.pt").exists()
    assert_gives(peft.PeftModel.from_pretrained(llama(), run / "checkpoint-1" / adapter), before)
    ckpt("prune", run, "--keep-last", 1, "--delete", "--apply").expect(0)
    assert [each.name for each in run.iterdir()] == ["checkpoint-3"]


def test_exports_in_a_run_are_no_adapters_of_it(trained, copied, tmp_path):
    run, wanted = copied("one")
    shutil.copytree(trained[0] / "one-final", run, dirs_exist_ok=True)
    shutil.copytree(trained[0] / "one-final", run / "checkpoint-3/backup")
    convert(run, run / "adapter").expect(0)
    assert_merges(run, tmp_path / "out", wanted)


def test_folder_of_a_lora_run_is_the_adapters(copied, tmp_path):
    run, wanted = copied("one")
    result = convert(run, tmp_path / "out", "--strict").expect(0)
    assert (result.json["format"], result.says("--merge-lora")) == ("peft", True)
    assert_gives(peft.PeftModel.from_pretrained(llama(), tmp_path / "out"), wanted)
    convert(run, tmp_path / "all.safetensors").expect(0)
    assert convert(run, tmp_path / "none", "--format", "torch").expect(2).kinds("error") == ["config-misfit"]
    (run / "checkpoint-3" / CONFIG).unlink()
    hint = convert(run, tmp_path / "none").expect(2).json["error"]["hint"]
    assert "--format peft" in hint
    assert "--merge-lora" in hint


def test_given_config_says_what_it_overrides(tmp_path):
    base = saved(llama(), tmp_path / "base")
    model = adapted(base, lora_alpha=64, use_rslora=True)
    right, wrong = save_adapter(model, tmp_path / "right"), save_adapter(model, tmp_path / "wrong")
    adapted(base).peft_config["default"].save_pretrained(wrong)
    flags = "--adapter-config", right / CONFIG
    merged = assert_merges(wrong, tmp_path / "out", logits_of(model), *flags)
    for result in (merged, convert(wrong, tmp_path / "adapter", "--format", "peft", *flags).expect(0)):
        assert result.says("lora_alpha 64 in place of 5, use_rslora True in place of False")
    assert not convert(right, tmp_path / "out", "--merge-lora", *flags).expect(0).says("overrides")


SETTINGS = {
    "plain": {},
    "copies": {"modules_to_save": ["lm_head", "norm"]},
    "added tokens": {"tokens": 28, "modules_to_save": ["embed_tokens", "lm_head"]},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "dora and patterns": {"use_dora": True, "use_rslora": True, "alpha_pattern": {"layers.1.mlp.down_proj": 9}},
}


@pytest.mark.parametrize("name", ["default", "mine"])
@pytest.mark.parametrize("case", SETTINGS)
def test_adapters_file_loads_into_a_peft_model(case, name, tmp_path):
    base = saved(llama(), tmp_path / "base")
    source, model = adapted(base, **SETTINGS[case]), adapted(base, name, **SETTINGS[case])
    ckpt_cli.load_into(model, save_adapter(source, tmp_path / "adapter"), allow_missing=True)
    assert_gives(model, logits_of(source))


def test_load_goes_into_the_named_or_the_active_adapter(trained):
    root, logits = trained
    model = with_adapters(llama(), "default", "dpo")
    untouched = logits_of(model.eval())
    ckpt_cli.load_into(model, root / "two/checkpoint-3/dpo", allow_missing=True)
    assert_gives(model, untouched)
    model.set_adapter("dpo")
    assert_gives(model, logits["two"])
    randomized(model)
    ckpt_cli.load_into(model, load_file(root / "two/checkpoint-3/dpo" / WEIGHTS), allow_missing=True)
    assert_gives(model, logits["two"])


@pytest.mark.parametrize("other", [{"lora_alpha": 64}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}])
def test_another_scale_is_refused(other, tmp_path):
    base = saved(llama(), tmp_path / "base")
    source, model = adapted(base, **other), adapted(base)
    folder, before = save_adapter(source, tmp_path / "adapter"), logits_of(model)
    torch.save(source.state_dict(), folder / "running.pt")
    for path, asking in ((folder, {"auto_rename": True}), (folder, {"strict": False}), (folder / "running.pt", {})):
        with pytest.raises(ckpt_cli.RefusedError) as refusal:
            ckpt_cli.load_into(model, path, allow_missing=True, **asking)
        assert refusal.value.kind == "config-misfit"
    assert_gives(model, before)
    model = peft.get_peft_model(base, peft.LoraConfig.from_pretrained(folder))
    ckpt_cli.load_into(model, folder, allow_missing=True)
    assert_gives(model, logits_of(source))
