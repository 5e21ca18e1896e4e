"""Re-partitions a checkpoint, and shows all that its files hold in a form that can be compared."""

from dataclasses import replace

import torch

from ckpt_cli.core.containers.nodes import Global, Instance, TorchTensor
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.options import FOR_RESUME, ReadOptions, ResizeOptions
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.runs import resize as resizing
from ckpt_cli.core.runs.opening import open_checkpoint
from ckpt_cli.core.runs.pick import locate
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.stream.reader import Reader
from ckpt_cli.core.table.gate import Gate


def resize(source, to, world_size=None, stage=None, write=None, also=(), accept=(), **options):
    candidate = replace(locate(Location(str(source))).pick, also=tuple(also))
    wanted = ResizeOptions(world_size, stage, **options)
    opened = open_source(candidate.source, replace(FOR_RESUME, also=candidate.also))
    return resizing.resize(
        candidate, opened, Location(str(to)), wanted, write or WriteOptions(fsync=False), Gate.of(accept)
    )[0]


def bytes_of(data):
    with Reader() as reader:
        return bytes(reader.read((data, 0, data.numel))[0])


def table(path):
    """Every tensor's bytes, moments and ties, as our reader finds them."""
    checkpoint = open_checkpoint(path, ReadOptions(merge_tensor_parallel=False, thorough=True))
    assert not checkpoint.problems
    assert checkpoint.tensors
    return {
        name: (
            each.shape,
            each.dtype,
            each.tied_to,
            bytes_of(each.data),
            {k: bytes_of(v) for k, v in each.states.items()},
        )
        for name, each in checkpoint.tensors.items()
    }


def leaves(value, path=""):
    """Each value inside a torch file by its path, with its type."""
    if isinstance(value, TorchTensor):
        yield path, (value.dtype.name, value.shape, bytes_of(value.data))
    elif isinstance(value, Instance):
        yield from leaves([value.maker, value.args, value.state, value.appended, value.assigned], path)
    elif isinstance(value, dict | list | tuple):
        yield path, ("tuple" if isinstance(value, tuple) else type(value).__name__, len(value))
        if path.rpartition("/")[0].endswith(("param_shapes", "param_slice_mappings")):
            yield f"{path} in order", list(value)
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(member, f"{path}/{key}")
    else:
        yield path, str(value) if isinstance(value, Global) else repr(value)


def contents(tag_folder):
    files = {path.name: read_torch(Location(str(path)).open()) for path in tag_folder.glob("*.pt")}
    assert files
    return dict(leaves(files))


def tag_of(save_folder):
    return save_folder / (save_folder / "latest").read_text().strip()


def edit_shards(run, change):
    """Let `change(rank, optimizer)` alter each shard's optimizer, as torch loads it."""
    for path in run.rglob("*_optim_states.pt"):
        saved = torch.load(path, weights_only=False)
        change(int(path.name.partition("pp_rank_")[2].partition("_")[0]), saved["optimizer_state_dict"])
        torch.save(saved, path)
