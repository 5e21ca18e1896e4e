"""The table that every command works on: name -> dtype, shape, and where the bytes lie."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from types import MappingProxyType
from typing import Any

from ckpt_cli.core.containers.metadata import SLIMMED
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.kinds import INCOMPLETE, PARTS
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.model import Model
from ckpt_cli.core.records import json_fields
from ckpt_cli.core.table.run import RunState
from ckpt_cli.core.table.schemes import Scheme

NO_STATES: Mapping[str, Data] = MappingProxyType({})


class Role(Enum):
    TRAINABLE = "trainable"
    FROZEN = "frozen"  # or left out of the optimizer, which looks the same
    BUFFER = "buffer"
    EXTRA_STATE = "extra_state"
    UNKNOWN = "unknown"  # plain files do not say


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


@dataclass(frozen=True, slots=True)
class Quantization:
    """What a tensor is to a quantized weight."""

    scheme: Scheme
    is_codes: bool
    """Otherwise it is one of the tensors that go with them."""
    scales: Mapping[str, Tensor] = field(default_factory=dict)
    """For codes: the scales, zero points and tables, each by the end of its name, such as `weight_scale_inv`."""


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: Shape
    data: Data
    role: Role = Role.UNKNOWN
    tied_to: str | None = None
    """The first name of this same tensor."""
    copy: Data | None = None
    """Where `data` is a master: the model's own copy of it, usually 16-bit."""
    states: Mapping[str, Data] = field(default_factory=lambda: NO_STATES)
    """The optimizer's per-element state, such as `exp_avg`, each shaped like the tensor."""
    group: int | None = None
    """Its index in `RunState.groups`."""
    held_as: DType | None = None
    """The dtype in which the model held it, where that is known and no `copy` shows it."""
    quantization: Quantization | None = None
    decoded_from: Tensor | None = None
    """Where `data` is the numbers that a quantized weight stands for: its codes, which know their scales."""

    @property
    def scheme(self) -> Scheme | None:
        """That of a quantized weight, as codes or decoded. None for a plain weight, and for scales."""
        found = (self.decoded_from or self).quantization
        return found.scheme if found is not None and found.is_codes else None

    @property
    def is_quantized(self) -> bool:
        """It holds the codes or the scales of a quantized weight."""
        return self.quantization is not None

    @property
    def is_fp8_scale(self) -> bool:
        return self.quantization is not None and self.quantization.scheme.is_fp8 and not self.quantization.is_codes

    @property
    def stored_dtype(self) -> DType:
        """In its file. A reader may have widened it."""
        return self.data.uncast.dtype

    @property
    def model_dtype(self) -> DType | None:
        """None unless something beside `data` says in which dtype the model held it."""
        return self.copy.dtype if self.copy else self.held_as

    @property
    def holds_numbers(self) -> bool:
        """Whether it may be cast, and whether a NaN in it is one."""
        return self.dtype.is_floating and self.role is not Role.EXTRA_STATE and not self.is_quantized

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def numel(self) -> int:
        return self.data.numel


@dataclass(frozen=True, slots=True)
class Value:
    """An entry that is not a tensor, such as a dict of extra state. It holds inert nodes."""

    node: Any


@dataclass(frozen=True, slots=True)
class Absent:
    """A key of the saved module whose values we cannot give."""

    reason: str
    is_hollow: bool = False
    tied_to: str | None = None
    """Its first name, which a save that leaves out frozen parameters does not list."""
    is_untrained: bool = False
    """No optimizer changed it, so the model that training began with has its values."""


Entry = Tensor | Value | Absent


@json_fields("path", "layout", "tag", "key")
@dataclass(frozen=True)
class Checkpoint:
    location: Location
    """The tag folder, file or folder that was read."""
    layout: str
    entries: Mapping[str, Entry]
    """Every key of the state dict, in its order."""
    files: Sequence[File] = ()
    run: RunState = field(default_factory=RunState)
    client_state: Mapping[Any, Any] = field(default_factory=dict, repr=False)
    """Whatever was saved beside the weights, as inert nodes, less DeepSpeed's own keys."""
    module_versions: Any = None
    """The state dict's `_metadata`, which `load_state_dict` hands to each module."""
    framework: str | None = None
    save_folder: Location | None = None
    """The folder around the tag or file, where a framework keeps its config and the like."""
    adapter: str | None = None
    """The name of the PEFT adapter whose file this is, in a save that has any but "default"."""
    tag: str | None = None
    key: str | None = None
    """Where in a nested file the weights were found."""
    notes: Sequence[str] = ()
    warnings: Sequence[Problem] = ()
    problems: Sequence[Problem] = ()
    """Damage that leaves the weights readable, but stops a resume."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """What ckpt noted in the files, if it wrote them. A plain file's is read only where a resume needs to know."""
    model: Model = field(default_factory=Model, repr=False, compare=False)

    def __post_init__(self) -> None:
        # What is known of the model follows from the entries, so it must not outlive them.
        if self.model.entries is not self.entries:
            object.__setattr__(self, "model", replace(self.model, entries=self.entries))

    @property
    def step(self) -> int | None:
        return self.run.step

    @property
    def parts(self) -> list[Problem]:
        """What its reader found to show that it is one rank's part of a model, or one shard. Empty if it is whole."""
        return [each for each in self.warnings if each.kind in PARTS]

    @property
    def rank_parts(self) -> list[Problem]:
        """Those of `parts` that the file itself records, so that there is no doubt of them."""
        return [each for each in self.parts if each.kind in INCOMPLETE]

    @property
    def is_slimmed(self) -> bool:
        return SLIMMED in self.metadata

    @property
    def path(self) -> str:
        return str(self.location)

    @property
    def arguments(self) -> list[object]:
        """What a command in a hint must be given to open this one again."""
        tags = (file.location.parent for file in self.files if self.tag and file.location.parent.name == self.tag)
        also = (word for folder in dict.fromkeys(tags) if folder != self.location for word in ("--also", folder))
        return [self.location, *(("--key", self.key) if self.key else also)]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: entry for name, entry in self.entries.items() if isinstance(entry, Tensor)}

    @cached_property
    def values(self) -> dict[str, Any]:
        return {name: entry.node for name, entry in self.entries.items() if isinstance(entry, Value)}

    @cached_property
    def absent(self) -> dict[str, Absent]:
        return {name: entry for name, entry in self.entries.items() if isinstance(entry, Absent)}

    @cached_property
    def is_remote(self) -> bool:
        return self.location.is_remote or any(file.location.is_remote for file in self.files)

    def read(self, name: str, index: Any = ..., *, verify: bool = False) -> Any:
        """One tensor, or the part that integers and slices pick, as a numpy array. No other tensor is read.

        bfloat16 and float8 come back as float32, exactly. A checksum is compared only if all that it covers was
        read; `verify` also reads the rest of what it covers, which in a ZeRO shard is a whole partition.
        """
        from ckpt_cli.core.stream.arrays import read_array  # numpy is slow to import

        entry = self.entries.get(name)
        if isinstance(entry, Absent):
            raise CkptError("missing-weights", f"no values for {name} ({entry.reason})", self.location, tensors=[name])
        if not isinstance(entry, Tensor):
            raise CkptError("no-such-key", f"has no tensor named {name}", self.location, "`.tensors` has the names.")
        return read_array(entry.data, entry.shape, index, verify, self.is_remote)


def amended(
    checkpoint: Checkpoint,
    entries: Mapping[str, Entry] | None = None,
    notes: Sequence[str] = (),
    warnings: Sequence[Problem] = (),
) -> Checkpoint:
    """The table with other entries, or with more to say."""
    return replace(
        checkpoint,
        entries=checkpoint.entries if entries is None else entries,
        notes=[*checkpoint.notes, *notes],
        warnings=[*checkpoint.warnings, *warnings],
    )


def with_config(checkpoint: Checkpoint, config: ModelConfig | None) -> Checkpoint:
    """The table, read by this config in place of its own."""
    model = checkpoint.model.under(config)
    return checkpoint if model is checkpoint.model else replace(checkpoint, model=model)


def count_parameters(entries: Mapping[str, Entry]) -> int:
    """Elements of parameters, a tied one once. Where roles are unknown, floating tensors count."""
    return sum(_parameters_in(entry) for entry in entries.values() if isinstance(entry, Tensor) and not entry.tied_to)


def _parameters_in(tensor: Tensor) -> int:
    found = tensor.quantization
    if found is not None and found.scheme.is_read:
        return 8 * tensor.data.nbytes // found.scheme.code_bits if found.is_codes else 0
    is_unmarked = tensor.role is Role.UNKNOWN and tensor.dtype.is_floating
    return tensor.numel if is_unmarked or tensor.role in (Role.TRAINABLE, Role.FROZEN) else 0
