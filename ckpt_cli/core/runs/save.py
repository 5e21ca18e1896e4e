"""One save of a run, as the listing of its folder shows it. What takes more than a listing is read once, when asked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from ckpt_cli.core.adapters.config import ADAPTER_CONFIG
from ckpt_cli.core.errors import Problem, if_readable
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.runs.position import Counters, Position, counters_in, read_position
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.pointers import Pointer
from ckpt_cli.core.trainers.trainer import FileRole, Generation, Trainer

Files = Mapping[str, Listed]


class Standing(Enum):
    RESUME_POINT = "a tag, or a folder or file under a name that a trainer resumes from"
    LOOSE = "a file of weights; beside resume points, it is an export"
    SECONDARY = "another model or tag, which shares its folder's trainer state with the main model"


@dataclass(frozen=True)
class Save:
    path: Location
    """What a resume is given, and what moves as one: a tag, a file, or a trainer's folder."""
    primary: str
    """The name that `path` must have for a resume to find it."""
    generation: Generation
    source: Source | None
    """Its weights. None if they cannot even be found, and then `trouble` says why."""
    trouble: Problem | None = None
    is_unread: bool = False
    """The trouble is not damage."""
    is_wrapped: bool = False
    """`path` is a trainer's folder, with files of its own beside the weights."""
    names: frozenset[str] = frozenset()
    """What that folder holds, and the paths further in that its trainer knows."""
    usual_names: frozenset[str] = frozenset()
    """What all such folders of the same run hold between them."""
    other_models: tuple[Source, ...] = ()
    """Those that were saved with it, such as a critic, or further adapters."""
    standing: Standing = Standing.RESUME_POINT
    shares_folder: bool = False
    """`path` holds other saves too."""
    also: tuple[Location, ...] = ()
    """Other nodes' folders, with more ranks of the same tag."""
    tag_pointer: Pointer | None = None
    """The file among the tags that it is one of."""
    run: Location | None = None
    """The run's folder, if the save was found there under a name that the run's pointer can hold."""
    run_pointer: Pointer | None = None

    @classmethod
    def of(cls, source: Source) -> Save:
        """A file or tag that is taken by itself."""
        return cls(source.location, source.location.name, Generation.PRIMARY, source)

    @property
    def name(self) -> str:
        """What `--tag` takes it by."""
        return self.source.name if self.source and (self.shares_folder or not self.is_wrapped) else self.path.name

    @property
    def tag(self) -> str | None:
        return self.source.name if self.source and self.source.is_tag else None

    @property
    def role(self) -> str | None:
        """The name of its model's folder, such as "actor", in a save of several models."""
        if self.source is None or not self.is_wrapped or self.source.adapter:
            return None
        inner = str(self.source.location).removeprefix(f"{self.path}/").partition("/")[0]
        return inner if inner in registry.MAIN_MODELS or inner in registry.OTHER_MODELS else None

    @property
    def is_default_model(self) -> bool:
        """Whether its trainer lets a name of the whole save stand for one of its models."""
        return self.role is not None and all(trainer.has_default_model for trainer in self.trainers)

    @property
    def sources(self) -> list[Source]:
        return [self.source, *self.other_models] if self.source else []

    @property
    def adapters(self) -> dict[str, Source]:
        """By name, the main one first. Empty unless one of them has a folder of its own."""
        return {source.adapter: source for source in self.sources if source.adapter}

    @property
    def own_path(self) -> Location:
        """What holds this save and no other."""
        return self.source.location if self.source and self.shares_folder else self.path

    @property
    def home(self) -> Location:
        """The folder that it lies in. A tag with slashes in its name lies deeper than that."""
        return self.source.save_folder if self.source and self.tag and not self.is_wrapped else self.path.parent

    @property
    def is_latest(self) -> bool:
        """Whether a pointer names it."""
        return self.source is not None and self.source.is_latest

    @property
    def pointer_folder(self) -> Location | None:
        """Where the pointer lies that may name it."""
        return self.source.save_folder if self.source and self.tag else self.run

    @property
    def is_chosen_by_pointer(self) -> bool:
        """Whether a pointer names it among other saves, and not only as the one tag in its own folder."""
        return self.is_latest and (not self.is_wrapped or self.shares_folder or self.run is not None)

    @cached_property
    def number(self) -> int | None:
        """The N of `checkpoint-N`."""
        return registry.save_number(self.primary) if self.is_wrapped else None

    @cached_property
    def trainers(self) -> list[Trainer]:
        """Those that have a say about it, the outermost first."""
        return registry.claiming(self.primary, self.is_wrapped, self.usual_names | self.names, self.role)

    @cached_property
    def outside_optimizer(self) -> Mapping[str, Location]:
        """Files of its optimizer that lie outside its folder, by the paths that they get in a copy."""
        trainers = registry.TRAINERS if self.is_wrapped else ()
        return {path: file for each in trainers for path, file in each.outside_optimizer(self.path).items()}

    def file_role(self, path: str) -> FileRole | None:
        """What the file at this path below its folder is for. The weights' own layout knows their other files."""
        folder, _, inner = path.partition("/")
        if inner == ADAPTER_CONFIG and folder in self.adapters:
            return FileRole.COPIED
        return registry.role_by(self.trainers, path)

    @cached_property
    def usual_roles(self) -> dict[str, FileRole]:
        """Those of `usual_names` that are a trainer's."""
        roles = {name: self.file_role(name) for name in sorted(self.usual_names | self.names)}
        return {name: role for name, role in roles.items() if role is not None}

    def holding(self, *roles: FileRole) -> list[str]:
        """The names in its folder that have one of these roles."""
        return [name for name, role in self.usual_roles.items() if role in roles and name in self.names]

    def lacking(self, *roles: FileRole) -> list[str]:
        """The names of these roles that the run's other saves hold. A save that died leaves no other trace of them."""
        return [name for name, role in self.usual_roles.items() if role in roles and name not in self.names]

    def files(self) -> Files:
        """All that lies below it now, by path. A save that is one file has the path ""."""
        with if_readable():
            return self.own_path.files()
        return {}

    @property
    def named_position(self) -> Position:
        return Position.in_names(self.primary, self.tag or "")

    @cached_property
    def counters(self) -> dict[str, Counters]:
        """What its trainers recorded beside the weights, by file."""
        return counters_in(self.path, [each for each in self.trainers if each.counters_file in self.names])

    @cached_property
    def position(self) -> Position:
        own_counters = {} if self.standing is Standing.SECONDARY else self.counters
        return read_position(self.named_position, own_counters.values(), self.source)

    @property
    def step(self) -> int | None:
        return self.position.step

    @property
    def epoch(self) -> int | None:
        return self.position.epoch
