"""LoRA in verl's rank files, whose adapter has no config of PEFT's."""

import json
import re

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.cli import ckpt
from support.trainers import CASES, copy_of, run_of, truth

TOKENS = torch.arange(16).view(2, 8)
RECORD = "global_step_2/actor/lora_train_meta.json"


def base_of(case):
    return AutoModelForCausalLM.from_pretrained(CASES / case / "base")


def assert_as_trained(model, case, **settings):
    config = peft.LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "down_proj"], **settings)
    trained = peft.get_peft_model(base_of(case), config)
    trained.load_state_dict(truth(case))
    wanted = trained(TOKENS).logits
    assert (base_of(case)(TOKENS).logits - wanted).abs().max() > 1e-4
    torch.testing.assert_close(model(TOKENS).logits, wanted, rtol=0, atol=2e-6)


@pytest.mark.parametrize(("case", "origin"), [("verl-lora", "checkpoint"), ("verl-lora-only", "--base")])
def test_merge(case, origin, tmp_path):
    flags = ["--base", CASES / case / "base"] if origin == "--base" else []
    report = ckpt("convert-zero", run_of(case), tmp_path, "--merge-lora", "--strict", "--json", *flags).expect(0).json
    assert report["merge"]["base_source"] == origin
    assert_as_trained(AutoModelForCausalLM.from_pretrained(tmp_path), case)


@pytest.mark.parametrize("record", [None, '{"r": 3, "lora_alpha": 0}'])
def test_alpha_that_was_not_saved_is_asked_for(record, tmp_path):
    case = "verl-lora"
    run = copy_of(case, tmp_path)
    (run / RECORD).unlink() if record is None else (run / RECORD).write_text(record)
    error = ckpt("convert-zero", run, tmp_path / "merged", "--merge-lora", "--json").expect(2).json["error"]
    assert error["kind"] == "no-adapter-config"
    answer = re.search("{.*}", error["hint"])[0].replace("RANK", "3").replace("ALPHA", "12")
    (tmp_path / "alpha.json").write_text(answer)
    flags = ["--adapter-config", tmp_path / "alpha.json", "--strict"]
    ckpt("convert-zero", run, tmp_path / "merged", "--merge-lora", *flags).expect(0)
    assert_as_trained(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), case)
    ckpt("convert-zero", run, tmp_path / "adapter", "--format", "peft", *flags).expect(0)
    assert_as_trained(peft.PeftModel.from_pretrained(base_of(case), tmp_path / "adapter"), case)


def test_every_setting_of_the_record_counts(tmp_path):
    run = copy_of("verl-lora", tmp_path)
    for extra, code in (({"r": 4}, 2), ({"use_novelty": True}, 2), ({"use_rslora": True}, 0)):
        (run / RECORD).write_text(json.dumps({"r": 3, "lora_alpha": 12, **extra}))
        ckpt("convert-zero", run, tmp_path / "out", "--merge-lora").expect(code)
    assert_as_trained(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), "verl-lora", use_rslora=True)


def test_inspect_and_load_mismatch_read_the_record(tmp_path):
    case = "verl-lora-only"
    (adapter,) = ckpt("inspect", run_of(case), "--json").expect(0).json["adapters"]
    assert (adapter["rank"], adapter["alpha"]) == (3, 12)
    ckpt("load-mismatch", run_of(case), CASES / case / "base", "--output", tmp_path / "adapter").expect(0)
    assert_as_trained(peft.PeftModel.from_pretrained(base_of(case), tmp_path / "adapter"), case)
