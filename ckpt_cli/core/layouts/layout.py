"""What every layout answers: is this one of mine, what does it hold, and what is it called."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from ckpt_cli.core.containers.torch_reader import is_torch_file, read_torch
from ckpt_cli.core.containers.zip_reader import ZipDirectory, is_one_archive, read_directory
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts.options import ReadOptions, ResizeOptions
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.optimizer_state import state_tensors

if TYPE_CHECKING:
    from ckpt_cli.core.stream.output import OutputFile


@dataclass(frozen=True)
class Source:
    """One model's weights, found but not opened."""

    layout: Layout
    location: Location
    name: str
    """A tag's name; otherwise that of the file, or of its `checkpoint-N`."""
    save_folder: Location
    is_latest: bool = False
    adapter: str | None = None
    """Its name as a PEFT adapter, in a save that has any but "default"."""

    @property
    def is_tag(self) -> bool:
        return self.layout.has_tags


@dataclass
class Resized:
    """The files of a checkpoint for another world size. Each is laid out only when it is asked for."""

    world_size: int
    stage: int | None = None
    """ZeRO's."""
    files: list[Callable[[], OutputFile]] = field(default_factory=list)
    kept: dict[str, Location] = field(default_factory=dict)
    """What is copied as it is, by its name in the output."""
    superseded: list[Location] = field(default_factory=list)
    """The source's files that `files` stand for, where the layout leaves it to the caller to find `kept`."""
    unread: list[Blob] = field(default_factory=list)
    """What of those files goes into no output, and must still have its CRC checked."""
    has_replicas: bool = False
    """Whether the source's mesh had an axis of copies, which the output's lacks."""
    watches_weights: bool = True
    """Whether writing `files` looks at every weight and moment for NaN."""
    micro_batch_size: int | None = None
    """The one that `notes` advise, if they do."""
    notes: list[str] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


class Layout(ABC):
    """A new layout needs `titles`, `owns` and `read`. The rest have defaults that are safe for any layout."""

    titles: ClassVar[Mapping[str, str]]
    """Each value that it gives `Checkpoint.layout`, and the words for it in a report."""
    has_tags: ClassVar[bool] = False
    """Whether its folders lie side by side, with a `latest` file that names one."""
    inner_folders: ClassVar[Sequence[str]] = ()
    """Folders inside its own that are part of the checkpoint."""
    instead_of_resizing: ClassVar[str] = "It loads at any world size as it is."

    slimmed_name: ClassVar[str] = "slimmed.pt"
    """The file that `prune` leaves in its folder."""
    optimizer_keys: ClassVar[Sequence[str]] = ()
    """Under these its torch files hold the optimizer's state, in a form that is not torch's own."""

    @abstractmethod
    def owns(self, name: str) -> bool:
        """Whether a file of this name shows that its folder is a checkpoint of this layout."""

    @abstractmethod
    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        """The table. Reads headers and pickles, and no weights."""

    def holds(self, names: Iterable[str]) -> bool:
        return any(map(self.owns, names))

    def owns_below(self, path: str) -> bool:
        """Whether the file at this path, below a folder that is known to be of this layout, is the checkpoint's."""
        return "/" not in path and self.owns(path)  # a folder further in may hold another save

    def left_out_of(self, checkpoint: Checkpoint, path: str) -> Mapping[str, Any] | None:
        """What the file at this path holds that is neither in the table nor the optimizer's.

        None leaves it to `prune` to look, which it can in torch and safetensors files.
        """
        return None

    def state_folder(self, folder: Location) -> Checkpoint:
        """A folder of its files that holds no weights, as a table without entries. Raises if it is damaged."""
        return Checkpoint(
            folder, "optimizer", {}, [(folder / name).open() for name in folder.listing() if self.owns(name)]
        )

    def holds_optimizer(self, folder: Location) -> bool:
        """For a folder of this layout that lies where an optimizer belongs: whether one was saved into it."""
        return True

    def beside_optimizer(self, folder: Location) -> list[str]:
        """For a folder of this layout that is named as an optimizer's: what else it holds."""
        return sorted(folder.listing())

    def recognises(self, folder: Location, files: Sequence[str], folders: Sequence[str]) -> bool:
        """Whether `folder`, which holds these, is a checkpoint of this layout."""
        return self.holds(files)

    def is_inner(self, name: str) -> bool:
        return name in self.inner_folders

    def counters(self, source: Source) -> Any:
        """A mapping that may hold the step and the epoch, from as few files as possible."""
        return self.read(source, ReadOptions()).client_state

    def archives(self, checkpoint: Checkpoint) -> Iterator[ZipDirectory]:
        """Every zip archive in its files, for their CRCs."""
        return map(read_directory, filter(is_one_archive, checkpoint.files))

    def optimizer_state(self, checkpoint: Checkpoint) -> Iterator[Data]:
        """All floating state of the optimizers in its files, whether or not the table has names for it."""
        for file in filter(is_torch_file, checkpoint.files):
            yield from (tensor.data for tensor in state_tensors(read_torch(file)))

    def weights_in(self, checkpoint: Checkpoint) -> Callable[[File], Any] | None:
        """For checking values during a copy: gives nodes with at least every weight and moment in one of its files.

        None has the checkpoint verified before it is copied.
        """
        return None

    def why_unchecked(self, source: Source) -> Problem | None:
        """Where files are missing: a reason why that may be no damage."""
        return None

    def counts_agree(self, checkpoint: Checkpoint) -> bool:
        """False if its files count different steps, which only `mixed_saves` can judge."""
        return True

    def mixed_saves(self, checkpoint: Checkpoint, differing: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
        """Damage, and warnings, from signs that whole files are of different saves.

        `differing` says where the masters do not round to the model's own copy.
        """
        return [], list(differing)

    def resize(self, source: Source, checkpoint: Checkpoint, read: ReadOptions, options: ResizeOptions) -> Resized:
        message = "holds neither ZeRO's partitions nor verl's FSDP rank files, and only those can be cut again"
        raise UnsupportedError("not-deepspeed", message, source.location, self.instead_of_resizing)
