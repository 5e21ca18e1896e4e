"""What an output format must say and do. Each format is one module, with one entry in `registry.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ckpt_cli.core.containers.metadata import read_metadata
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.publish.bundle import Bundle
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Tensor, Value
from ckpt_cli.core.transforms.packaging import Package, PackageRequest

DEFAULT_SHARD_NBYTES = 5 * 10**9


@dataclass(frozen=True)
class Content:
    """All that goes into an output, under its final names and in its final dtypes."""

    entries: Mapping[str, Tensor | Value]
    """Only a writer that `holds_objects` is given a `Value`."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """To note in each weights file. `--all-tags` knows its own outputs by it."""
    module_versions: Any = None
    client_state: Mapping[Any, Any] = field(default_factory=dict)
    config: ModelConfig | None = None
    side_files: Sequence[OutputFile] = ()
    max_shard_nbytes: int = DEFAULT_SHARD_NBYTES
    header: Mapping[str, Any] = field(default_factory=dict)
    """What `Writer.package` made of the config and the tokenizer."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: entry for name, entry in self.entries.items() if isinstance(entry, Tensor)}


class Writer:
    name: ClassVar[str]
    """As `--format` takes it."""
    title: ClassVar[str]
    """For messages, as in "a Lightning checkpoint"."""
    suffixes: ClassVar[Sequence[str]] = ()
    """An output whose name ends in one of these is one file of this format."""
    container: ClassVar[str | None] = None
    """Formats with the same container may stand under each other's suffixes."""
    writes_folders: ClassVar[bool] = False
    has_hub_names: ClassVar[bool] = False
    """A model's folder gets the names that `save_pretrained` writes, unless `--names` says otherwise."""
    embeds_config: ClassVar[bool] = False
    """Its one file holds the config and the tokenizer, so the weights must fit them as in a model's folder."""
    quantizations: ClassVar[Sequence[str]] = ()
    """What `--quantize` may ask of it."""
    holds_objects: ClassVar[bool] = False
    """It can store extra state that is no tensor, and a tied tensor only once."""
    holds_client_state: ClassVar[bool] = False
    is_adapter: ClassVar[bool] = False
    """It holds a PEFT adapter, and not a whole model."""
    is_readable: ClassVar[bool] = False
    """A layout reads it, so an earlier output can be opened and checked."""

    def package(self, request: PackageRequest) -> Package:
        """For a format that `embeds_config`. It also chooses each tensor's name and type."""
        raise NotImplementedError

    def other_way_to(self, quantization: str, out: Location) -> str | None:
        """A hint, for a quantization that another program makes from this format."""
        return None

    def file(self, name: str, content: Content) -> OutputFile:
        """Describes the bytes of one weights file. Nothing is read or written yet."""
        raise NotImplementedError

    def folder(self, content: Content) -> Bundle:
        """For a format that `writes_folders`."""
        raise NotImplementedError

    def metadata_in(self, file: File) -> Mapping[str, str]:
        """The `Content.metadata` with which a file was written."""
        return read_metadata(file)


@dataclass(frozen=True)
class Destination:
    location: Location
    writer: Writer
    is_folder: bool

    @property
    def has_config(self) -> bool:
        """Whether the output is a model that loads by its own config, and not merely tensors."""
        return self.is_folder or self.writer.embeds_config

    def bundle(self, content: Content) -> Bundle:
        if self.is_folder:
            return self.writer.folder(content)
        return Bundle([self.writer.file(self.location.name, content)])
