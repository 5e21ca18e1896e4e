"""What every trainer answers: which saves are its own, what their files are for, and how it finds the one to resume."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from typing import Any, ClassVar

from ckpt_cli.core.containers.safetensors_file import parse_json
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts.layout import Resized, Source
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.actions import Action, pointing
from ckpt_cli.core.trainers.metrics import Metrics
from ckpt_cli.core.trainers.pointers import Pointer


class FileRole(Enum):
    """What a file in a save's folder is for. A file without a role is someone else's, and `prune` leaves it."""

    WEIGHTS = "the model"
    OPTIMIZER = "the optimizer's state, which slimming removes"
    SCHEDULER = "the scheduler's state"
    NEEDED = "a resume needs it, so a save is incomplete without it if the run's other saves have it"
    STATE = "a resume reads it if it is there, as it does a rank's random state"
    CLOSING = "written last, or nearly, so that it shows the save to be whole"
    POINTER = "names the tag in the same folder, so it is lost with that tag"
    COPIED = "the same in every save, as a config is"

    @property
    def is_of_one_step(self) -> bool:
        return self not in (FileRole.POINTER, FileRole.COPIED)


class Generation(IntEnum):
    """The names that a save goes by while it is replaced and backed up. At the same step, the first wins."""

    PRIMARY = 0
    TMP = 1
    OLD = 2
    BACKUP = 3


@dataclass(frozen=True)
class Correction:
    """What `restore --fix-progress` changes in a copy."""

    note: str
    apply: Callable[[Any], None] | None = None
    """Changes what one torch file holds. None if all is right already."""
    is_for: Callable[[str], bool] = lambda _: True
    """Whether the file of this name needs it."""


class Trainer:
    """A new trainer needs `name`, `title`, and a way to know its saves. Every other default is safe for any trainer.

    Trainers stack: Trainer's folder may hold DeepSpeed's tag, and files that are named as any loop names them. So
    several trainers may claim one save, and the first in the registry that has an answer gives it.
    Methods that take a table are asked about every table, and must recognise their own.
    """

    name: ClassVar[str]
    """The value that it gives `Checkpoint.framework`."""
    title: ClassVar[str]

    # Which saves lie under a path.

    step_labels: ClassVar[Sequence[str]] = ()
    """A folder that is named by one of these and a number is its save, whatever the folder holds."""
    main_models: ClassVar[Sequence[str]] = ()
    """Where each model of a save has a folder of its own: the names of the one that readers mean."""
    other_models: ClassVar[Sequence[str]] = ()
    reference_adapters: ClassVar[Sequence[str]] = ()
    """The names under which it saves a frozen copy of the PEFT adapter that it trains."""
    has_default_model: ClassVar[bool] = True
    """Whether nearly everyone who names a save of several models means the main one."""
    own_folders: ClassVar[Sequence[str]] = ()
    """Those that it makes in a save. With these and no weights, a save has died, and is not of some unknown kind."""
    weights_names: ClassVar[Sequence[str]] = ()
    """The file or folder of a save that holds its weights, unless a layout or transformers has a name for that."""
    weights_folders: ClassVar[Sequence[str]] = ()
    """Paths below a save, or below a model's folder, where the weights lie if the folder itself has none."""
    tag_names: ClassVar[Sequence[str]] = ()
    """The tags that it always saves under."""

    def owns_name(self, name: str, is_folder: bool) -> bool:
        """Whether the name alone shows that a file or folder is one of its saves."""
        return is_folder and number_after(name, *self.step_labels) is not None

    def resumes_from(self, name: str, is_folder: bool) -> bool:
        """Whether a file or folder of this name, in a run's folder, is one of the run's saves."""
        return self.owns_name(name, is_folder)

    def is_one_save(self, folder: Location, listing: Mapping[str, Listed]) -> bool:
        """Whether what a folder holds shows it to be a save, and not a run. A copy has lost its name."""
        return any(name in listing for name in self.closing_files)

    def holds_models(self, name: str, names: Collection[str]) -> bool:
        """Whether a folder of this name, which holds these, is a save with a folder for each model."""
        return False

    def inner_save(self, names: Collection[str]) -> str | None:
        """If these are the names in one of its saves: the folder among them into which another trainer saved."""
        return None

    def inner_names(self, folder: Location, listing: Mapping[str, Listed]) -> Iterable[str]:
        """The paths of its files and folders further in. They then count as names of the save.

        It is asked about every save's folder, and must recognise its own.
        """
        return ()

    def is_rotated_away(self, names: Collection[str]) -> bool:
        """Whether these are what it leaves in the folder of a save that it has removed."""
        return False

    def is_passage(self, name: str) -> bool:
        """Whether it makes a folder of this name on the way from a run's folder to the saves."""
        return False

    def generation_of(self, name: str) -> tuple[str, Generation] | None:
        """If it gives this name to a save that is unfinished or backed up: the save's own name, and which that is."""
        return None

    def is_interim(self, name: str) -> bool:
        """Whether it keeps a save of this name only for a crash between two of its series, and soon removes it."""
        return False

    def model_number(self, name: str) -> int | None:
        """Where it numbers the models of one save: the number of the one in this file or folder, from 0."""
        return None

    def is_marked(self, names: Collection[str]) -> bool:
        """Whether these names, which a run's saves hold, show that it is the one that runs the training loop."""
        return any(name in names for name in self.closing_files)

    def claims(self, name: str, is_folder: bool, names: Collection[str], role: str | None) -> bool:
        """Whether it has a say about the save of this name. `role` is the folder of the save's model, if any."""
        is_its_model = role in self.main_models or role in self.other_models
        return is_its_model or self.owns_name(name, is_folder) or self.is_marked(names)

    # What each file is for.

    closing_files: ClassVar[Sequence[str]] = ()
    """What it writes last."""
    files: ClassVar[Mapping[str, FileRole]] = {}
    """The roles of its other files, by regular expressions for their paths below the save."""
    random_states: ClassVar[re.Pattern[str] | None] = None
    """The names of its files of one process's random state. The group is the process."""
    run_files: ClassVar[Sequence[str]] = ()
    """What it keeps beside its saves, other than pointers."""

    def role_of(self, path: str) -> FileRole | None:
        if path in self.closing_files:
            return FileRole.CLOSING
        if path in self.weights_names:
            return FileRole.WEIGHTS
        return next((role for pattern, role in self.files.items() if re.fullmatch(pattern, path)), None)

    def rules_out_weights(self, name: str) -> bool:
        return self.role_of(name) not in (None, FileRole.WEIGHTS)

    def required_files(self, name: str, usual_names: Collection[str]) -> Sequence[str]:
        """What the save of this name must hold, even if no save of the run does."""
        return ()

    def missing_from(self, folder: Location, names: Collection[str], usual: set[str]) -> set[str]:
        """What a resume needs, by the save's own files. `usual` is what the run's other saves make it seem to lack."""
        return usual

    def outside_optimizer(self, folder: Location) -> dict[str, Location]:
        """The save's optimizer, if that lies outside its folder, by the path that it gets in a copy.

        It is asked about every save's folder, and must recognise its own.
        """
        return {}

    def optimizer_folder(self, weights: Location) -> Location | None:
        """The distributed checkpoint that holds the optimizer of these weights, if it saves the two apart."""
        return None

    def expects_scheduler(self, table: Checkpoint, usual_names: Collection[str]) -> bool:
        return False

    def file_warnings(self, folder: Location, names: Collection[str]) -> list[Problem]:
        """About a save that resumes in full."""
        return []

    def files_for_pruned(self, folder: Location, table: Checkpoint) -> dict[Location, bytes]:
        """Small files without which it would take what `prune` leaves for a dead save. `table` is of the same run."""
        return {}

    # How far a save had got.

    counters_file: ClassVar[str | None] = None
    """The JSON file of a save that holds `step` or `global_step`, and perhaps `epoch`. Else the weights' files do."""
    newest_alias: ClassVar[str | None] = None
    """A second name under which it keeps its newest save."""
    links_alias: ClassVar[bool] = False
    """Whether that is a link, from which it resumes by itself."""

    def read_counters(self, file: Location) -> Any:
        return parse_json(file.read_whole(), file, "content")

    def step_in(self, counters: Mapping[Any, Any]) -> int | None:
        """The step, where it records that under a key of its own."""
        return None

    def is_rotated(self, counters: Mapping[Any, Any]) -> bool:
        """Whether it saved this and rotates its saves by name, so that the name tells the age better than the step."""
        return False

    def is_conversion(self, name: str) -> bool:
        """Whether a save of this name was made from another of the same step."""
        return False

    # How it finds the save to resume from.

    pointer_file: ClassVar[str | None] = None
    """The file in a run's folder that names the newest save."""
    other_pointer_files: ClassVar[Sequence[str]] = ()
    """Further files there that `repoint` looks after."""
    trips_over_damaged_files: ClassVar[bool] = False
    """Whether a damaged save that is one file may be the one that it picks. A damaged folder always may."""
    loads_tag_by_name: ClassVar[bool] = False
    """Whether it names the tag itself, so that the pointer in a save's folder does not matter."""

    def pointer_text(self, name: str) -> str | None:
        """What `pointer_file` holds to name this folder. None if it cannot."""
        return name if self.pointer_file and self.owns_name(name, is_folder=True) else None

    def leading_pointer(self, run: Location, listing: Mapping[str, Listed]) -> Pointer | None:
        """One of `other_pointer_files` that it reads in place of `pointer_file`, with the text that it stands for."""
        return None

    def repoint(self, run: Location, text: str) -> list[Action]:
        """What makes all of its pointers agree with `text`."""
        assert self.pointer_file is not None
        return pointing(run / self.pointer_file, text)

    def prefers(self, other: str, other_names: Collection[str], chosen: str, table: Checkpoint) -> bool:
        """Whether it would resume from the folder `other` rather than from `chosen`, beside it, which holds `table`."""
        numbers = number_after(other, *self.step_labels), number_after(chosen, *self.step_labels)
        if self.pointer_file or numbers[0] is None or numbers[1] is None:
            return False
        return numbers[0] > numbers[1]

    def home_for_set_aside(self, save: Location) -> Location | None:
        """Where the folder for what is set aside must lie, if it would trip over one beside its saves."""
        return None

    def resume_call(self, path: str, lacks_frozen: bool, before: Sequence[str]) -> list[str]:
        """The lines of Python that resume it in full. `before` must come first if it reads a tag's pointer."""
        return []

    def restart_call(self, source: str, asking: str) -> list[str]:
        """If it cannot resume from a part of a tag: the lines that start it anew from the weights of `source`."""
        return []

    # What it records of the run.

    settings_keys: ClassVar[Sequence[str]] = ()
    """Under these, what is saved beside the weights holds the run's arguments."""
    argument_files: ClassVar[Sequence[str]] = ()
    """Torch files of a save that hold the run's arguments."""
    logged_arguments: ClassVar[Sequence[str]] = ()
    """Settings files, in or above a save, that hold the run's arguments."""
    derived_arguments: ClassVar[Sequence[str]] = ()
    """Globs for those in `argument_files` that it works out at run time, and no user gives."""

    def metrics(self, saves: Mapping[Location, Source | None]) -> Metrics | None:
        """`saves` are those that it claims and has closed."""
        return None

    def log_of(self, folder: Location, names: Collection[str]) -> Sequence[Any] | None:
        """All that the run had logged by this save."""
        return None

    def settings(self, table: Checkpoint) -> list[Any]:
        """Whatever tells one experiment from another."""
        return [table.client_state.get(key) for key in self.settings_keys]

    def hyperparameters(self, table: Checkpoint) -> Mapping[str, Any]:
        """Those of its settings that a resume cannot change, by their key."""
        return {}

    def rankings(self, table: Checkpoint) -> dict[str, set[str]]:
        """For each thing that it ranks by, the names of the saves that it had kept."""
        return {}

    def same_settings(self, home: Location, other_home: Location) -> bool | None:
        """Whether the starts that saved into these two folders logged the same settings. None if that is unknown."""
        return None

    def last_start(self, home: Location, run: Location) -> Location | None:
        """If it makes a folder for each start: that of the last one in `run`, beside the one that holds `home`."""
        return None

    # What it makes of a table.

    export_suffix: ClassVar[str] = ""
    """That of an output which it loads, if that is not a model's folder."""
    adapter_folders: ClassVar[Sequence[str]] = ()
    """Where, inside a model's folder, it leaves an adapter that it has not merged."""
    lora_record: ClassVar[str | None] = None
    """The file among the ranks' files in which it may note LoRA's `r` and `lora_alpha`, in place of PEFT's config."""

    def recognise(self, table: Checkpoint) -> Checkpoint:
        """The table with its `framework`, and with what else the trainer knows of it.

        By default, ranks' files with a closing file beside them are the trainer's. A plain file may be anyone's export.
        """
        folder = table.location if table.run.is_torch else table.save_folder
        if folder is None or table.framework is not None or table.run.engine is None:
            return table
        is_closed = any((folder / name).is_file() for name in self.closing_files)
        return replace(table, framework=self.name) if is_closed else table

    def averaged_key(self, table: Checkpoint) -> str | None:
        """The key of an average of the table's weights, if that is what its own loader takes for the model."""
        return None

    def config_folders(self, table: Checkpoint) -> list[Location]:
        """Folders of its own in which it leaves the model's config and tokenizer."""
        return []

    def progress_warnings(self, table: Checkpoint) -> list[Problem]:
        return []

    def progress_correction(self, table: Checkpoint, accumulation: int | None) -> Correction | None:
        """None if the table records no progress of this trainer's."""
        return None

    # A copy for another world size.

    fills_folder: ClassVar[bool] = False
    """Whether all that lies beside a tag of its saving is part of the save."""

    def random_state_name(self, process: int, process_count: int) -> str:
        raise NotImplementedError

    def resize(self, plan: Resized) -> None:
        """Corrects those of `plan.kept` that depend on the world size."""

    def resize_ranks(self, plan: Resized, old_size: int) -> None:
        """The same for a save of its own with rank files, whose names are below the save. Adds what to change."""
        message = f"was saved by {self.title}, which is not known to load rank files that were cut again"
        raise UnsupportedError("not-deepspeed", message, hint="Export its weights, and start a new run from those.")
