"""Universal checkpoints: `ds_to_universal` has already given each parameter a folder of whole tensors."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import DamagedError, some_of
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location
from ckpt_cli.core.layouts.deepspeed.read.ranks import RankSet
from ckpt_cli.core.layouts.deepspeed.read.records import read_dict
from ckpt_cli.core.layouts.deepspeed.tag_files import UNIVERSAL_FOLDER, TagFiles
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.table.checkpoint import Role, Tensor

_MASTER_FILE = "fp32.pt"
_OPTIMIZER_FILE = "optimizer_state.pt"


def read_optimizer(tag: TagFiles) -> tuple[list[File], dict[Any, Any]]:
    location = tag.folder / UNIVERSAL_FOLDER / _OPTIMIZER_FILE
    if not location.is_file():
        return [], {}
    file, saved = read_dict(location, "the optimizer's settings")
    return [file], saved


def read_masters(tag: TagFiles, sets: Sequence[RankSet], thorough: bool) -> tuple[dict[str, Tensor], list[File]]:
    root = tag.folder / UNIVERSAL_FOLDER
    recorded: dict[str, tuple[int, Shape]] = {}
    for ranks in sets:
        for group, shapes in enumerate(ranks.model.param_shapes or ()):
            recorded.update({name: (group, shape) for name, shape in shapes.items()})
    listings = {name: (root / name).listing() for name, listed in root.listing().items() if listed.is_folder}
    # Newer converters also write an fp32.pt for buffers and ties, made from the 16-bit copy.
    names = list(dict.fromkeys([*recorded, *(name for name, held in listings.items() if "exp_avg.pt" in held)]))
    if missing := [name for name in names if _MASTER_FILE not in listings.get(name, ())]:
        raise DamagedError("missing-parameter", f"has no {_MASTER_FILE} for {some_of(missing)}", root, COPY_AGAIN)
    files: list[File] = []

    def tensor_in(location: Location, name: str) -> TorchTensor:
        files.append(file := location.open())
        saved = read_torch(file)
        tensor = saved.get("param") if isinstance(saved, dict) else saved
        if not isinstance(tensor, TorchTensor):
            raise DamagedError("wrong-content", "expected a parameter's values", file, COPY_AGAIN)
        if isinstance(saved, dict) or name not in recorded:
            return tensor
        shape = recorded[name][1]  # from stage 3, a bare flat tensor
        if tensor.numel != prod(shape):
            raise DamagedError(
                "size-mismatch", f"expected {prod(shape):,} elements, found {tensor.numel:,}", file, COPY_AGAIN
            )
        return TorchTensor.of(tensor.data, shape)

    def read(name: str, folder: Location) -> Tensor:
        master = tensor_in(folder / _MASTER_FILE, name)
        others = [
            each
            for each in listings[name]
            if thorough and each.endswith(".pt") and each not in (_MASTER_FILE, "step.pt")
        ]
        states = {each.removesuffix(".pt"): tensor_in(folder / each, name).data for each in others}
        group = recorded[name][0] if name in recorded and not sets[0].is_stage_3 else None
        return Tensor(master.shape, master.data, Role.TRAINABLE, states=states, group=group)

    masters, problems = read_each({name: root / name for name in names}, read)
    if problems:
        raise DamagedError.of(problems)
    return masters, files
