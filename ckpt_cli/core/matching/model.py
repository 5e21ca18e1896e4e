"""The model's side of a match: its table, and what transformers would forgive when loading into it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.data.pieces import Batch, Data
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import CkptError, if_readable
from ckpt_cli.core.models.config import CONFIG
from ckpt_cli.core.names import EMBEDDING, LM_HEAD
from ckpt_cli.core.table.checkpoint import Checkpoint

# `base_model_prefix` is not in config.json. It is the model's type, or one of these.
_USUAL_PREFIXES = ("model", "transformer", "roberta", "deberta", "bert")


class NoValues(Data):
    """The elements of a tensor on the meta device."""

    __slots__ = ()

    def __init__(self, dtype: DType, numel: int) -> None:
        self.dtype, self.numel = dtype, numel

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        raise CkptError("no-values", "a tensor is on the meta device, and has no values")


@dataclass(frozen=True)
class Conventions:
    is_transformers: bool = False
    base_prefixes: Sequence[str] = ()
    optional: Sequence[str] = ()
    """Patterns of the keys that the model says it can do without."""
    ignored: Sequence[str] = ()
    """Patterns of the keys that it says it has no use for."""
    ties_head: bool | None = False
    """For a folder of weights, which does not record ties: whether its config ties `lm_head`. None if unsaid."""


@dataclass(frozen=True)
class BuiltModel(Checkpoint):
    """The table of a module, which can say more than a file does."""

    conventions: Conventions = Conventions()


def conventions_of(model: Checkpoint) -> Conventions:
    if isinstance(model, BuiltModel):
        return model.conventions
    for folder in model.model.folders:
        with if_readable():
            config = read_settings(folder / CONFIG)
            if isinstance(config, dict) and isinstance(config.get("model_type"), str):
                prefixes = (config["model_type"].replace("-", "_"), *_USUAL_PREFIXES)
                return Conventions(True, prefixes, ties_head=config.get("tie_word_embeddings"))
    return Conventions()


def first_names(model: Checkpoint, conventions: Conventions) -> dict[str, str]:
    """For each tied name of the model, the first name of that tensor."""
    tensors = model.tensors
    ties = {name: tensor.tied_to for name, tensor in tensors.items() if tensor.tied_to}
    if conventions.ties_head and LM_HEAD in tensors and LM_HEAD not in ties.keys() | ties.values():
        for name in filter(EMBEDDING.search, tensors):
            if tensors[name].shape == tensors[LM_HEAD].shape:
                return ties | {LM_HEAD: ties.get(name, name)}
    return ties
