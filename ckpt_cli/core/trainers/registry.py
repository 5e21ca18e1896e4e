"""Every trainer that is known, and the questions that go to all of them. `runs/` and `prune` name none."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ckpt_cli.core.errors import Problem, if_readable
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts.files import ENTRY_POINTS
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.accelerate import Accelerate
from ckpt_cli.core.trainers.composer import Composer
from ckpt_cli.core.trainers.deepspeed import DeepSpeedEngine
from ckpt_cli.core.trainers.diffusers import Diffusers
from ckpt_cli.core.trainers.lightning import Lightning
from ckpt_cli.core.trainers.megatron import Megatron
from ckpt_cli.core.trainers.olmo import OlmoCore
from ckpt_cli.core.trainers.plain import PlainLoop
from ckpt_cli.core.trainers.pointers import Pointer, read_pointer
from ckpt_cli.core.trainers.restorer import RestorerLoop
from ckpt_cli.core.trainers.skyrl import SkyRl
from ckpt_cli.core.trainers.timm import Timm
from ckpt_cli.core.trainers.torchtitan import Torchtitan
from ckpt_cli.core.trainers.torchtune import Torchtune
from ckpt_cli.core.trainers.trainer import FileRole, Generation, Trainer
from ckpt_cli.core.trainers.transformers import HuggingFaceTrainer
from ckpt_cli.core.trainers.verl import Verl

TAGGED = DeepSpeedEngine()
"""The one whose saves are tags, which any other trainer may wrap."""

TRAINERS: list[Trainer] = [
    HuggingFaceTrainer(),
    Diffusers(),
    Accelerate(),  # after Trainer, which is built on it
    RestorerLoop(),
    Lightning(),
    Torchtitan(),
    OlmoCore(),
    Composer(),
    Torchtune(),
    Timm(),
    SkyRl(),  # before the trainer that it is a kind of
    Verl(),
    Megatron(),
    TAGGED,
    PlainLoop(),
]


def _all_of(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))


MAIN_MODELS = tuple(sorted(_all_of(each.main_models for each in TRAINERS)))
OTHER_MODELS = _all_of(each.other_models for each in TRAINERS)
REFERENCE_ADAPTERS = _all_of(each.reference_adapters for each in TRAINERS)
WEIGHTS_FOLDERS = _all_of(each.weights_folders for each in reversed(TRAINERS))
TAG_NAMES = _all_of(each.tag_names for each in TRAINERS)
ADAPTER_FOLDERS = _all_of(each.adapter_folders for each in TRAINERS)
LORA_RECORDS = _all_of([each.lora_record] for each in TRAINERS if each.lora_record)
RUN_FILES = _all_of(each.run_files for each in TRAINERS)
SETTINGS_KEYS = _all_of(each.settings_keys for each in TRAINERS)
_STEP_LABELS = _all_of(each.step_labels for each in TRAINERS)
_RUN_POINTERS = _all_of([each.pointer_file] for each in reversed(TRAINERS) if each.pointer_file)
POINTER_FILES = (*TAGGED.tag_pointers, *_RUN_POINTERS)
OTHER_POINTER_FILES = _all_of(each.other_pointer_files for each in TRAINERS)


def named(framework: str | None) -> Trainer | None:
    return next((each for each in TRAINERS if each.name == framework), None)


def claiming(name: str, is_folder: bool, names: Collection[str], role: str | None = None) -> list[Trainer]:
    """Those that have a say about the save of this name, which holds `names`."""
    return [each for each in TRAINERS if each.claims(name, is_folder, names, role)]


def role_by(trainers: Iterable[Trainer], path: str) -> FileRole | None:
    """The one answer to which files belong to a save."""
    return next(filter(None, (each.role_of(path) for each in trainers)), None)


def role_of(name: str) -> FileRole | None:
    """For a file whose save is not known: the role that its name gives it in any folder."""
    return role_by(claiming("", True, [name]), name)


def is_save_file(name: str) -> bool:
    """Whether a trainer's folder holds it for one step only, unlike a config or a tokenizer."""
    role = role_of(name)
    return role is not None and role.is_of_one_step


def is_random_state(name: str) -> bool:
    return any(each.random_states and each.random_states.fullmatch(name) for each in TRAINERS)


def primary_of(name: str) -> tuple[str, Generation]:
    """The name under which a resume looks for this file or folder, and which generation of it this is."""
    stem, _, suffix = name.rpartition(".")
    if stem and suffix in ("tmp", "old"):
        primary, generation = primary_of(stem)
        return primary, max(generation, Generation[suffix.upper()])
    return next(filter(None, (each.generation_of(name) for each in TRAINERS)), (name, Generation.PRIMARY))


def is_save_name(name: str) -> bool:
    """Whether a folder of this name is one save, whatever it holds. A folder of any other name may be a run."""
    primary = primary_of(name)[0]
    return any(each.owns_name(primary, is_folder=True) for each in TRAINERS)


def is_resume_point(name: str, is_folder: bool) -> bool:
    """Whether a file or folder of this name, in a run's folder, is one of the run's saves."""
    primary = primary_of(name)[0]
    return any(each.resumes_from(primary, is_folder) for each in TRAINERS)


def save_number(name: str) -> int | None:
    """The N of a folder such as `checkpoint-N`, beside which a trainer may leave its config and its final model."""
    return number_after(name, *_STEP_LABELS)


def inner_names(folder: Location, listing: Mapping[str, Listed]) -> frozenset[str]:
    """The paths further in that trainers know in a save's folder."""
    found: set[str] = set()
    for trainer in TRAINERS:
        with if_readable():  # a folder that we may not list
            found.update(trainer.inner_names(folder, listing))
    return frozenset(found)


def inner_save(names: Collection[str]) -> str | None:
    return next(filter(None, (each.inner_save(names) for each in TRAINERS)), None)


def optimizer_folder(weights: Location) -> Location | None:
    return next(filter(None, (each.optimizer_folder(weights) for each in TRAINERS)), None)


def averaged_key(table: Checkpoint) -> str | None:
    return next(filter(None, (each.averaged_key(table) for each in TRAINERS)), None)


def model_number(name: str) -> int | None:
    numbers = (each.model_number(name) for each in TRAINERS)
    return next((number for number in numbers if number is not None), None)


def can_be_pointed_at(name: str) -> bool:
    """Whether the pointer of some trainer's run can name a folder of this name."""
    return any(each.pointer_text(name) is not None for each in TRAINERS)


def run_pointer_in(run: Location, listing: Mapping[str, Listed]) -> Pointer | None:
    """The file that names the newest of a run's folders. Several trainers may use a file of the same name."""
    file = next((name for name in _RUN_POINTERS if name in listing and not listing[name].is_folder), None)
    leading = {each.pointer_file: found for each in TRAINERS if (found := each.leading_pointer(run, listing))}
    if leading:
        file, pointer = next(iter(leading.items()))
    elif file is None:
        return None
    else:
        pointer = read_pointer(run / file)
    if pointer.problem is not None:
        return pointer
    wanted, readers = _unpadded(pointer.target), [each for each in TRAINERS if each.pointer_file == file]
    for name, listed in listing.items():
        texts = (each.pointer_text(name) for each in readers)
        if listed.is_folder and wanted in map(_unpadded, filter(None, texts)):
            return replace(pointer, target=name)
    message = f"names the step '{wanted[:200]}', but there is no folder of it"
    problem = Problem("bad-latest", message if wanted else "is empty; expected a step", str(pointer.file))
    return replace(pointer, problem=problem)


def _unpadded(text: str) -> str:
    number = number_after(text, "")
    return text if number is None else str(number)


def recognise(table: Checkpoint) -> Checkpoint:
    for trainer in TRAINERS:
        table = trainer.recognise(table)
    return table


def config_folders(table: Checkpoint) -> list[Location]:
    """Where a trainer may have left the model's config: in folders of its own, around the weights, and in the run."""
    folder = table.save_folder
    if folder is None:
        return []
    folders: list[Location] = []
    if table.run.is_torch:
        folders += dict.fromkeys(own for each in TRAINERS for own in each.config_folders(table))
        folders.append(table.location)
    elif table.location.name in ENTRY_POINTS and table.location.parent != folder:
        folders.append(table.location.parent)
    folders.append(folder)
    if save_number(folder.name) is not None:
        folders.append(folder.parent)
    return folders


def progress_warnings(table: Checkpoint) -> list[Problem]:
    return [warning for each in TRAINERS for warning in each.progress_warnings(table)]
