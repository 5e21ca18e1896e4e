"""The corpus of real checkpoints, and ways to damage a copy of one.

Every test imports this module, so torch is imported only by the functions that use it.
"""

import json
import shutil
import struct
import zipfile
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORPUS = ROOT / "tests" / "corpus"


def cases(*patterns):
    names = sorted(facts.parent.name for facts in CORPUS.glob("*/case.json"))
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns or ["*"])]


def facts(case):
    return json.loads((CORPUS / case / "case.json").read_text())


def source(case):
    """The path that the case is to be read from. Never write there; see `copy_of`."""
    return CORPUS / case / facts(case)["path"]


def expected(case, name="expected.safetensors"):
    from safetensors.torch import load_file

    return load_file(CORPUS / case / name)


def copy_of(case, folder):
    """A copy of the case's `ckpt` folder, as `folder`/run."""
    return Path(shutil.copytree(CORPUS / case / "ckpt", folder / "run"))


def only(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path


def raw_bytes(tensor):
    import torch

    return tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same_bits(found, wanted):
    assert found.keys() == wanted.keys()
    assert wanted
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert not tensor.numel() or raw_bytes(found[name]) == raw_bytes(tensor), name


def snapshot(folder):
    """Every path below `folder`, with each file's bytes."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def entry_offset(path, entry):
    """Where the data of a zip entry, such as "data/3", starts."""
    with zipfile.ZipFile(path) as archive:
        (info,) = (each for each in archive.infolist() if each.filename.partition("/")[2] == entry)
    with open(path, "rb") as file:
        file.seek(info.header_offset + 26)
        return info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def rezip(path, entries):
    """Write the archive again with other bytes, or None, for some entries, under checksums that hold."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        kept = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (kept | entries).items():
            if content is not None:
                archive.writestr(f"{root}/{name}", content)


def flip_bit(path, offset, bit=6):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ (1 << bit)]))


def flip_master_bit(shard, at=3):
    """Corrupt the first flat master of a real shard."""
    from ckpt_cli.core.io.location import Location
    from ckpt_cli.core.layouts.deepspeed.read.records import Shard

    key = Shard.read(Location(str(shard))).masters[0].storage.key
    flip_bit(shard, entry_offset(shard, f"data/{key}") + at)


def edit(path, change):
    """Load one of our own files with torch, let `change` alter it, and save it again."""
    import torch

    saved = torch.load(path, weights_only=False, map_location="cpu")
    change(saved)
    torch.save(saved, path)
