"""The stored runs of Megatron's families, and the same models as other trainers and formats save them."""

import argparse
import json
import shutil
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckpt_cli
from ckpt_cli.core.layouts.megatron.records import arguments_in
from support import corpus
from support.cli import ckpt

FAMILIES = corpus.CORPUS / "families"
NAMES = sorted(each.name for each in FAMILIES.iterdir() if each.is_dir())
STEP = "iter_0000001"


def run_of(case):
    return FAMILIES / case / "ckpt"


def base_of(case, folder, **settings):
    config = shutil.copytree(FAMILIES / case / "base", Path(folder, "base")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return config.parent


def config_in(folder):
    return json.loads(Path(folder, "config.json").read_text())


def weights_of(case):
    """Under the names of a model on one rank."""
    table = ckpt_cli.open_checkpoint(run_of(case))
    return {name: torch.tensor(table.read(name)) for name in table.tensors}


def args_of(case):
    """All that Megatron-LM's parser made of the case's flags, but for objects."""
    saved = arguments_in(ckpt_cli.open_checkpoint(run_of(case)).client_state)
    return {key: each for key, each in saved.items() if isinstance(each, int | float | str | list | tuple | None)}


def save_dcp(state, folder):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=folder, no_dist=True)


def save_torch_dist(folder, tensors, args=None):
    save_dcp(dict(tensors), folder)
    torch.save({"iteration": 1} | ({} if args is None else {"args": argparse.Namespace(**args)}), f"{folder}/common.pt")
    Path(folder, "metadata.json").write_text(
        json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1})
    )
    return Path(folder)


def with_flags(case, folder, **flags):
    return save_torch_dist(Path(folder, "run", STEP), weights_of(case), args_of(case) | flags)


def exported(source, folder, *flags):
    ckpt("export", source, Path(folder, "out"), "--strict", "--no-fsync", *flags).expect(0)
    return Path(folder, "out")


def refused(source, folder, *flags):
    result = ckpt("export", source, Path(folder, "out"), "--json", *flags).expect(2)
    assert not Path(folder, "out").exists()
    return result.json["error"]["problems"][0]


def loaded(folder, **settings):
    from transformers import AutoModelForCausalLM  # slow to import

    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    # transformers knows the name of DeepSeek's prediction head only after the 61 layers of the release.
    head = (
        f"model.layers.{model.config.num_hidden_layers}." if config_in(folder).get("num_nextn_predict_layers") else ()
    )
    assert all(name.startswith(head) for name in loading.pop("unexpected_keys"))
    assert not any(loading.values())
    return model


def recorded(case):
    return load_file(FAMILIES / case / "logits.safetensors")


def assert_megatrons_logits(case, folder):
    wanted = recorded(case)
    found = loaded(folder)(wanted["tokens"]).logits[..., : wanted["logits"].shape[-1]]
    torch.testing.assert_close(found, wanted["logits"], atol=2e-5, rtol=1e-5)
