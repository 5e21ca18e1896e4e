"""The recorded settings that tell one experiment from another: all but those that a resume is known to change."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from ckpt_cli.core.containers.nodes import Instance
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.secrets import Names, is_secret, words_of
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.optimizer_state import is_optimizer
from ckpt_cli.core.trainers.registry import TRAINERS

_ARGUMENTS = (
    *("args", "arguments", "opt", "opts", "options", "config", "cfg", "conf", "hparams", "hyperparameters", "settings"),
    *("model_args", "train_args", "training_args", "model_config", "train_config"),
)
_DEEPEST = 5
_ABSOLUTE_PATH = re.compile(r"(/|~/|\w+://).*")

# A name is matched as its words in lower case, joined by "_".
_OF_ONE_RUN = re.compile(r"(.*_)?(seed|fold(_id|_idx|_index)?|(run|exp|experiment|trial|wandb)_(id|name))")
_COUNTED = r"(steps?|epochs?|iters?|iterations?|updates|samples|tokens)"
_PATHS = r"(.*_)?[a-z]*(paths?|dirs?|directory|folder)|(.*_)?(files?|filename|root|url|uri)|out|output"
_RESUMING = (
    r"(.*_)?(resum(e|ed|ing)|restore|restart|continue|load|ckpt|checkpoints?|overwrite)(_.*)?"
    r"|init_from|ignore_data_skip|finetune"
)
_MACHINES = (
    r"(.*_)?(devices?|gpus?|cuda|cpu|nodes?|nnodes|nprocs?|workers|threads|host|hostname|port|addr|pid|timeout)(_ids?)?"
    r"|((local|global|node|process)_)?rank|(.*_)?world_size|(.*_)?parallel(_.*)?|num_processes|ngpus?|(.*_)?per_node"
    r"|(dist|(use_)?distributed|ddp|dataloader|slurm)(_.*)?|job_id|pin_memory|(torch_)?compile"
)
_PROGRESS = (
    rf"((start|first|initial|last|end|stop|cur|curr|current|global|max|total|num|n|completed)_)*(train(ing)?_)?{_COUNTED}"
    r"|(best|consumed|skipped|cur|curr|current|exit)_.*|iter_num|max_time|do_(train|valid|test|predict)"
    r"|num_floating_point_operations_so_far"
)
_LOGGING = (
    r"(.*_)?(logs?|logger|logging|print|verbose|debug|report|tqdm|progress|wandb|tensorboard|mlflow|comet|hub)(_.*)?"
    r"|(save|saving|eval|evaluation|keep|profile)(_.*)?|(val|valid|validation|test)_(every|freq|interval|check).*"
    r"|(.*_)?(timestamp|date|datetime|(start|end|launch|wall)_time|created|started|commit|version)(_at)?|time|now"
    r"|notes?|comment|argv|cmd|command"
)
_CHANGES_ON_RESUME = "|".join((_PATHS, _RESUMING, _MACHINES, _PROGRESS, _LOGGING))
_GROUP_THAT_CHANGES = r"paths|dirs|resume|ckpt|checkpoint(ing)?|dist|distributed|slurm|env|log(ger|ging)?|wandb"


def lasting_settings(save: Save, table: Checkpoint) -> dict[str, str]:
    """By their dotted names. As text, so that NaN equals NaN."""
    saved = table.client_state
    # What lies directly beside the weights may be a metric, so there only the names that mark a run count.
    found = {
        str(key): repr(each) for key, each in saved.items() if _marks_run(str(key)) and isinstance(each, str | int)
    }
    for holder in _arguments(save, table):
        found |= {
            ".".join(names): repr(list(map(_without_folders, values)))
            for names, values in _plain_values(holder)
            if names and (_marks_run(names[-1]) or not _may_change(names, values))
        }
    for trainer in TRAINERS:
        for key, holder in trainer.hyperparameters(table).items():
            found |= {".".join(names): repr(values) for names, values in _plain_values(holder, (key,))}
    return found


def _arguments(save: Save, table: Checkpoint) -> Iterator[Any]:
    for holder in map(table.client_state.get, _ARGUMENTS):
        if not is_optimizer(holder):  # `opt` may be either
            yield _members(holder)
    if isinstance(table.run.config, dict):
        yield {"optimizer": table.run.config.get("optimizer")}
    for trainer in save.trainers:
        for name in save.names.intersection(trainer.argument_files):
            with if_readable():
                members, derived = _members(read_torch((save.path / name).open())), trainer.derived_arguments
                yield {key: each for key, each in members.items() if not any(fnmatchcase(str(key), g) for g in derived)}


def _members(holder: Any) -> Mapping[Any, Any]:
    if isinstance(holder, Instance):
        holder = plain(holder) if _is_settings(holder) else holder.attributes
    return holder if isinstance(holder, dict) else {}


def _is_settings(node: Instance) -> bool:
    """A mapping, a namespace, or one value such as an enum's member. Another object may change as it is trained."""
    is_one_value = len(node.args) == 1 and node.state is None
    return bool(node.assigned) or is_one_value or node.class_name.startswith(("omegaconf", "argparse"))


def _plain_values(value: Any, names: Names = ()) -> Iterator[tuple[Names, list[Any]]]:
    if isinstance(value, Instance) and _is_settings(value):
        value = plain(value)
    if isinstance(value, dict):
        if len(names) < _DEEPEST:
            yield from (each for key, member in value.items() for each in _plain_values(member, (*names, str(key))))
        return
    members = list(value) if isinstance(value, list | tuple) else [value]
    if all(isinstance(each, str | int | float | None) for each in members):
        yield names, members


def _without_folders(value: Any) -> Any:
    """A dataset is the same on another mount."""
    return value.rstrip("/").rpartition("/")[2] if isinstance(value, str) and _ABSOLUTE_PATH.fullmatch(value) else value


def _marks_run(name: str) -> bool:
    return _OF_ONE_RUN.fullmatch(name) is not None


def _may_change(names: Names, values: list[Any]) -> bool:
    return _is_named_as_changing(names) or any(is_secret(names, each) for each in values)


@lru_cache(maxsize=4096)
def _is_named_as_changing(names: Names) -> bool:
    *groups, own = map(words_of, names)
    return bool(re.fullmatch(_CHANGES_ON_RESUME, own)) or any(re.fullmatch(_GROUP_THAT_CHANGES, g) for g in groups)
