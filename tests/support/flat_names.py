"""For the stored saves of torchtitan, torchtune, Meta and Mistral, which their own forward passes judge."""

import json
import re

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.cli import ckpt
from support.hints import words
from support.trainers import CASES

EXACT = 1e-5


def config_of(case):
    return json.loads((CASES / case / "base/config.json").read_text())


def base_of(case, folder, **settings):
    base = folder / "base"
    base.mkdir(parents=True, exist_ok=True)
    (base / "config.json").write_text(json.dumps(config_of(case) | settings))
    return base


def logit_error(case, model):
    """Of a live model, or of a folder, all of whose keys must load."""
    if not isinstance(model, torch.nn.Module):
        model, loading = AutoModelForCausalLM.from_pretrained(
            model, output_loading_info=True, experts_implementation="eager"
        )
        assert not any(loading.values())
    wanted = load_file(CASES / case / "logits.safetensors")
    return (model(wanted["tokens"]).logits - wanted["logits"]).abs().max().item()


def exported(source, base, *flags):
    """The folder, beside `base`."""
    out = base.parent / "out"
    ckpt("export", source, out, "--base", base, "--strict", "--force", "--no-fsync", *flags).expect(0)
    return out


def set_flags_in(hint):
    return [word for flag in re.findall(r"--set (?:'[^']*'|[\w=.+-]*\w)", hint) for word in words(flag)]
