"""Secrets in saved arguments are masked wherever they are shown, and go into no export."""

import argparse
import json
import logging
from pathlib import Path

import lightning
import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.hub_models import change_config
from support.leaks import holding, llama, tokenizer, write

READABLE = {
    "eos_token": "</s>",
    "pad_token": "PADDING_TOKEN_1",
    "bot_token": "<|bot|>",
    "task_token": "transcribe",
    "max_tokens": 4096,
    "tokenizer": "org/words-32k",
    "label_key": "labels",
    "monitor_key": "val/loss",
    "api_key_env": "OPENAI_API_KEY",
    "token_file": "tokens.txt",
    "hub_token": None,
    "use_auth_token": True,
    "author": "someone",
    "commit": "0123456789abcdef0123456789abcdef01234567",
    "source": "https://127.0.0.1/a.json?download=true",
    "bucket": "abfs://container@account/run",
    "route": "/v1/chat/completions",
}


def secrets(mark):
    """Each has `mark` in the part that must not be shown."""
    return {
        **dict.fromkeys(["hf_token", "token", "wandbApiKey", "db_password", "AWS_SECRET_ACCESS_KEY"], mark),
        "tracker_token": f"dummy-{mark}",
        "tracker": {"credentials": {"user": "u", "pin": mark}, "auth": ["u", mark]},
        "database": f"postgresql://user:{mark}@127.0.0.1/runs",
        "files": [f"https://127.0.0.1/a.json?X-Amz-Signature={mark}"],
        "by_url": {f"https://127.0.0.1/a?sig={mark}": 1},
        "argv": ["train.py", "--hub-token", mark, f"--api_key={mark}"],
        "command": f"HF_TOKEN={mark} python train.py --password {mark}",
        "connection": f"AccountName=a;AccountKey={mark}==;",
        "headers": {"Authorization": f"Bearer {mark}"},
        "env": [{"name": "WANDB_API_KEY", "value": mark}],
        "as_text": json.dumps({"client_secret": mark}),
        "remark": f"log in with hf_{mark * 4}",
    }


OLD, NEW = "oldzq7x9k2m", "newzq7x9k2m"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_masked(*line, code, reports=True):
    flags = ["--report", "r.md", "--report", "r.html", "--force", "--all"] if reports else []
    runs = [ckpt(*line, *flags).expect(code), ckpt(*line, "--json").expect(code)]
    texts = [done.out + done.err for done in runs] + [path.read_text() for path in Path().glob("r.*")]
    assert not any("zq7x9k2m" in "".join(text.split()) for text in texts), texts[0]
    return runs[1].json


def save_lightning(name, settings):
    torch.save({"state_dict": {"w": torch.ones(2)}, "hyper_parameters": settings, "global_step": 1}, name)


@pytest.mark.parametrize("wrap", [dict, argparse.Namespace])
def test_inspect_masks_secrets_and_nothing_else(wrap):
    save_lightning("last.ckpt", wrap(**secrets(OLD), **READABLE))
    shown = assert_masked("inspect", "last.ckpt", code=0)["client_state"]["hyper_parameters"]
    assert shown.keys() == secrets(OLD).keys() | READABLE.keys()
    assert {key: shown[key] for key in READABLE} == READABLE
    assert shown["database"] == "postgresql://***@127.0.0.1/runs"
    assert OLD not in repr(ckpt_cli.inspect("last.ckpt")) + repr(ckpt_cli.open_checkpoint("last.ckpt"))


def test_a_deepspeed_config_and_client_state_are_masked(tmp_path):
    runs = [corpus.copy_of("z2-fp32-w2", tmp_path / mark) for mark in (OLD[:3], NEW[:3])]
    for run, mark in zip(runs, (OLD, NEW), strict=True):
        for file in run.rglob("*model_states.pt"):
            state = torch.load(file, weights_only=False)
            state["ds_config"]["comet"] = {"api_key": mark}
            torch.save(state | {"args": argparse.Namespace(**secrets(mark))}, file)
    assert assert_masked("inspect", runs[0], code=0)["ds_config"]["comet"] == {"api_key": "***"}
    changed = assert_masked("diff-state", *runs, "--metadata", code=1)["metadata"]["changed"]
    assert "ds_config.comet.api_key" in [each["name"] for each in changed]
    write(Path(), {"new.json": secrets(NEW) | {"by_url": secrets(OLD)["by_url"]}})
    assert_masked("restore", runs[0], "--args", "new.json", code=0, reports=False)


@pytest.mark.parametrize("flags", [(), ("--rename", "hf_token=renamed")], ids=str)
def test_a_diff_says_that_secrets_differ(flags):
    old, new = ({key: each for key, each in secrets(mark).items() if key != "by_url"} for mark in (OLD, NEW))
    write(Path(), {"a.json": old, "same.yaml": old, "b.json": new})
    changed = assert_masked("diff-state", "a.json", "b.json", *flags, code=1)["changed"]
    assert len({each["name"].partition(".")[0] for each in changed}) == len(old)
    assert all(each["a"] != each["b"] for each in changed)
    assert_masked("diff-state", "a.json", "same.yaml", *flags, code=0)


@pytest.mark.parametrize("text", ["token: {0}\ntoken: {0}x", '{{"token": "{0}" "a": 1}}', "token: [{0}\na: 1"])
def test_a_broken_file_is_not_quoted(text):
    write(Path(), {"a.yaml": text.format(OLD), "b.json": {"a": 1}})
    assert_masked("diff-state", "a.yaml", "b.json", code=2)


def test_restore_compares_trainers_arguments():
    llama().save_pretrained("run/checkpoint-1")
    write(Path("run/checkpoint-1"), {"trainer_state.json": {"global_step": 1}})
    for token, file in ((OLD, "run/checkpoint-1/training_args.bin"), (NEW, "new.bin")):
        torch.save(transformers.TrainingArguments("run", use_cpu=True, report_to=[], hub_token=token), file)
    found = assert_masked("restore", "run", "--args", "new.bin", "--at-least", "weights", code=0, reports=False)
    assert [each["name"] for each in found["args"]["changed"]] == ["hub_token"]


def test_a_restorer_logs_that_a_secret_changed_and_records_none(caplog):
    def start(mark):
        model = torch.nn.Linear(2, 2)
        return ckpt_cli.Restorer("run", model, torch.optim.SGD(model.parameters()), args={"hf_token": mark, "lr": 1})

    start(OLD).save()
    with caplog.at_level(logging.INFO):
        start(OLD)
        assert "hf_token" not in caplog.text
        start(NEW)
    assert "hf_token" in caplog.text
    assert "zq7x9k2m" not in caplog.text
    assert json.loads(Path("run/log/args.json").read_text()) == {"hf_token": "***", "lr": 1}


def test_a_folders_settings_lose_their_secrets_and_still_load():
    llama().save_pretrained("run")
    tokenizer(extra_special_tokens={"bot_token": "<bot>"}).save_pretrained("run")
    labels = {"id2label": {"0": "password", "1": "secret"}, "label2id": {"password": 0, "secret": 1}}
    change_config(Path("run"), job=secrets(OLD), plain=READABLE, **labels)
    for name in ("tokenizer_config.json", "generation_config.json"):
        write(Path("run"), {name: json.loads(Path("run", name).read_text()) | {"use_auth_token": OLD}})
    write(
        Path("run"),
        {"job.yaml": f"lr: 1\nwandb_api_key: {OLD}\n", "job.json": secrets(OLD), "job.log": secrets(OLD)["remark"]},
    )
    done = ckpt("convert-zero", "run", "out", "--side-file", "job.*", "--strict").expect(0)
    assert holding(OLD, Path("out")) == []
    assert OLD not in done.out + done.err
    assert "secret" in done.err
    config = transformers.AutoModelForCausalLM.from_pretrained("out").config
    assert (config.plain, config.label2id) == (READABLE, labels["label2id"])
    loaded = transformers.AutoTokenizer.from_pretrained("out")
    assert (loaded("password token").input_ids, loaded.bot_token) == ([2, 3], "<bot>")


class Module(lightning.LightningModule):
    def __init__(self, width, job, words, output_dir):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_a_lightning_export_has_no_secret_and_no_folder_above_the_run(tmp_path):
    run = tmp_path / "unannounced/run"
    words = {word: 1000 + n for n, word in enumerate(["password", "/tmp/x", *map(str, range(60))])}
    model = Module(2, secrets(OLD) | READABLE, words, str(run))
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    lightning.Trainer(max_steps=1, accelerator="cpu", default_root_dir=run, **quiet).fit(
        model, torch.utils.data.DataLoader(torch.ones(1, 2))
    )
    (saved,) = run.rglob("*.ckpt")
    assert holding(OLD, saved)
    assert holding("unannounced", saved)
    ckpt("convert-zero", saved, "out.ckpt").expect(0)
    assert holding(OLD, Path("out.ckpt")) + holding("unannounced", Path("out.ckpt")) == []
    loaded = Module.load_from_checkpoint("out.ckpt")
    assert torch.equal(loaded.layer.weight, model.layer.weight)
    assert loaded.hparams.words == words
    assert {key: loaded.hparams.job[key] for key in READABLE} == READABLE


@pytest.mark.parametrize("inputs", [["--last", "2"], ["/checkpoint-1/model.safetensors", "/checkpoint-2"]], ids=str)
@pytest.mark.parametrize("output", ["out", "out.pt", "out.safetensors"])
@pytest.mark.parametrize("is_absolute", [True, False])
def test_an_average_records_no_folder_above_the_run(inputs, output, is_absolute, tmp_path):
    run = (tmp_path if is_absolute else Path()) / "unannounced/run"
    for step in (1, 2):
        llama(step).save_pretrained(run / f"checkpoint-{step}")
        change_config(run / f"checkpoint-{step}", _name_or_path=str(run), output_dir=str(run))
    sources = [run, *inputs] if "--last" in inputs else [f"{run}{each}" for each in inputs]
    ckpt("average", *sources, "--output", output).expect(0)
    assert holding("unannounced", Path(output)) == []
    assert holding("checkpoint-1", Path(output))


def test_an_average_that_recorded_full_paths_loses_them_when_it_is_converted():
    llama().save_pretrained("mean")
    record = [{"path": "/home/unannounced/run/checkpoint-1/model.safetensors", "step": 1, "weight": 1.0}]
    save_file(load_file("mean/model.safetensors"), "old.safetensors", {"ckpt_average_of": json.dumps(record)})
    ckpt("convert-zero", "old.safetensors", "new.safetensors").expect(0)
    (kept,) = json.loads(safe_open("new.safetensors", "pt").metadata()["ckpt_average_of"])
    assert kept == record[0] | {"path": "checkpoint-1/model.safetensors"}


def test_an_adapter_keeps_only_the_path_that_its_loader_needs(tmp_path):
    base = tmp_path / "unannounced/base"
    llama().save_pretrained(base)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained("unannounced/run")
    tokenizer().save_pretrained("unannounced/run")  # without one, PEFT asks the hub for it
    tokens = torch.arange(4)[None]
    assert "base_model_name_or_path" in ckpt("convert-zero", "unannounced/run", "a", "--format", "peft").expect(0).err
    assert holding("unannounced", Path("a")) == ["adapter_config.json"]
    assert torch.equal(peft.AutoPeftModelForCausalLM.from_pretrained("a")(tokens).logits, model(tokens).logits)
    ckpt("convert-zero", "unannounced/run", "merged", "--merge-lora").expect(0)
    assert holding("unannounced", Path("merged")) == []


@pytest.mark.parametrize("protocol", [2, 4])
def test_secrets_in_bytes_and_logins_are_neither_shown_nor_exported(protocol, tmp_path):
    for name in "ab":
        secret = f"SEKRET{name}"
        args = {"line": f"password={secret}".encode(), "token": secret.encode(), "wandb_login": secret}
        args |= {"buffer": bytearray(f"api_key={secret}".encode()), "plain": b"kept", "binary": b"\0pw=\xff"}
        torch.save({"model": {"w.weight": torch.ones(2, 2)}, "args": args}, tmp_path / name, pickle_protocol=protocol)
    out = tmp_path / "out.ckpt"
    results = [
        ckpt("convert-zero", tmp_path / "a", out).expect(0),
        ckpt("inspect", tmp_path / "a", "--json").expect(0),
        ckpt("diff-state", tmp_path / "a", tmp_path / "b", "--metadata", "--json"),
    ]
    said = "".join(each.out + each.err for each in results)
    assert "SEKRET" not in said
    assert b"SEKRET".hex() not in said
    assert b"SEKRET" not in out.read_bytes()
    exported = torch.load(out, weights_only=False)["args"]
    assert (exported["plain"], exported["binary"]) == (b"kept", b"\0pw=\xff")
