"""Our lazy tables as torch tensors, for comparing with what torch gives."""

import torch

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.stream.engine import Stream, read_checked
from ckpt_cli.core.stream.write_local import write_files


def materialise(data, shape):
    dtype = getattr(torch, data.dtype.name)
    if not data.numel:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(read_checked(data)), dtype=torch.uint8).view(dtype).view(shape)


def opened(path):
    return Location(str(path)).open()


def write(file, folder):
    with Stream() as stream:
        write_files(stream, [file], folder, fsync=False)
    return folder / file.name
