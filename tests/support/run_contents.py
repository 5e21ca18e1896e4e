"""All that a folder holds apart from optimizers' state, found with torch and safetensors and without ckpt."""

import io
import os
import pickle
import re
import types
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open

# By name, which is not how ckpt tells. The tests give these names to nothing else.
OPTIMIZER = re.compile(r"optim|optimizer(s|_state_dict|_states)?")
OPTIMIZER_FILE = re.compile(
    r"(.*/)?(optimizer(_\d)?(_rank\d)?(\.pt|\.bin|/.*)|optim_world_size_.*|distrib_optim\.pt|(exp_avg.*|step)\.pt|.*\.swp)"
)
_REAL = ("collections", "torch", "torch._utils", "torch.serialization", "builtins", "__builtin__", "_codecs")


class Record:
    """Stands for any class or function, so that no trainer and no process group is needed."""

    module = "torch."

    def __new__(cls, *args, **_):
        self = super().__new__(cls)
        self.parts = list(args)
        return self

    def __setstate__(self, state):
        self.parts.append(state)

    def __setitem__(self, key, value):
        self.parts.append({key: value})

    def append(self, value):
        self.parts.append(value)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module in _REAL:
            return super().find_class(module, name)
        return type(name, (Record,), {"module": module, "ProcessGroupState": Record})


_PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load())


def load(file):
    return torch.load(file, map_location="cpu", pickle_module=_PICKLE, weights_only=False)


@dataclass
class Contents:
    files: dict = field(default_factory=dict)
    """By path: the bytes of each file that holds no values, and the target of each link."""
    values: dict = field(default_factory=dict)
    """Each text and number, and each element of a tensor, with one place where it is."""

    def add(self, value, place, only_floats=False):
        if isinstance(value, torch.Tensor):
            if value.is_floating_point() or not only_floats:
                self.values |= dict.fromkeys(value.detach().double().unique().tolist(), place)
        elif isinstance(value, dict):
            for key, each in value.items():
                if not (isinstance(key, str) and OPTIMIZER.fullmatch(key)):
                    self.add(each, f"{place}.{key}", only_floats)
        elif isinstance(value, list | tuple | set):
            for each in value:
                self.add(each, place, only_floats)
        elif isinstance(value, Record):  # a distributed tensor's mesh only says where its slice goes
            self.add(value.parts, place, only_floats or value.module.startswith("torch."))
        elif isinstance(value, str | bytes | int | float) and not only_floats:
            self.values[value] = place

    def lost_in(self, after):
        """The places of what `after` lacks. A 16-bit copy is not lost while its master is there."""
        floats = torch.tensor([each for each in after.values if isinstance(each, float)], dtype=torch.float64).float()
        there = {*after.values, *floats.bfloat16().tolist(), *floats.half().tolist()}
        lost = {place for value, place in self.values.items() if value not in there and value == value}
        texts = {
            each.encode() for each in there if isinstance(each, str)
        }  # a layout's own JSON moves into the new file
        changed = {path: content for path, content in self.files.items() if after.files.get(path) != content}
        return sorted(
            lost | {path for path in changed if not (path.endswith("/metadata.json") and changed[path] in texts)}
        )


def contents(top):
    found = Contents()
    for path in [top] if top.is_symlink() or top.is_file() else sorted(top.rglob("*")):
        name = str(path.relative_to(top.parent))
        if path.is_symlink():
            found.files[name] = os.readlink(path), path.exists()
        elif path.is_file() and not OPTIMIZER_FILE.fullmatch(name):
            _add_file(found, path, name)
    return found


def _add_file(found, path, name):
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            found.add([{key: file.get_tensor(key) for key in file.keys()}, file.metadata()], name)  # noqa: SIM118
    elif path.name == ".metadata":
        for item, value in _items_of_dcp(path):
            found.add(value, f"{name}:{item}")
    elif path.suffix == ".distcp":
        pass
    elif zipfile.is_zipfile(path) or path.read_bytes().startswith(b"\x80\x02\x8a"):
        found.add(load(path), name)
    else:
        found.files[name] = path.read_bytes()


def _items_of_dcp(path: Path):
    (metadata,) = _Unpickler(io.BytesIO(path.read_bytes())).load().parts
    for index, stored in metadata["storage_data"].items():
        item, at = index.parts[-1]["fqn"], stored.parts[-1]
        if not any(map(OPTIMIZER.fullmatch, item.split(".")[:2])):
            content = (path.parent / at["relative_path"]).read_bytes()[at["offset"] : at["offset"] + at["length"]]
            yield item, load(io.BytesIO(content))
