"""Small transformers models, each as a base, a run and the folder that `save_pretrained` makes of the run."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from hub_names.small import small_model, write_case
from safetensors.torch import load_file, save_file

_FOLDER = tempfile.TemporaryDirectory(prefix="ckpt-hub-models-")


@functools.cache
def _stored(class_name):
    write_case(small_model(getattr(transformers, class_name)), Path(_FOLDER.name, class_name))
    return Path(_FOLDER.name, class_name)


def case(class_name, folder):
    """`folder`, which then holds base/, run/ and saved/."""
    return Path(shutil.copytree(_stored(class_name), folder, dirs_exist_ok=True))


def weights(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def change_weights(folder, change):
    """`change` takes the tensors of a run or of a saved model, and returns those to store in their place."""
    if (folder / "pytorch_model.bin").exists():
        torch.save(change(torch.load(folder / "pytorch_model.bin")), folder / "pytorch_model.bin")
    else:
        changed = {name: each.clone().contiguous() for name, each in change(weights(folder)).items()}
        save_file(changed, folder / "model.safetensors", {"format": "pt"})


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
