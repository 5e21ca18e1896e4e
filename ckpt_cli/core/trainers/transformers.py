"""Hugging Face's Trainer: `checkpoint-N` folders, of which it resumes from the highest, whatever state that is in."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import Problem, if_readable
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Resized, Source
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.metrics import Metrics, is_number, recorded_path
from ckpt_cli.core.trainers.trainer import FileRole, Generation, Trainer

TRAINER_STATE = "trainer_state.json"
_ARGUMENTS = "training_args.bin"


class HuggingFaceTrainer(Trainer):
    name = "trainer"
    title = "Hugging Face Trainer"
    step_labels = ("checkpoint-",)
    reference_adapters = ("ref", "reference")  # TRL's trainers, which are built on it
    closing_files = (TRAINER_STATE,)
    counters_file = TRAINER_STATE
    files: ClassVar = {re.escape(_ARGUMENTS): FileRole.COPIED}
    random_states = re.compile(r"rng_state(?:_(\d{1,9}))?\.pth")
    argument_files = (_ARGUMENTS,)
    derived_arguments = ("_*", "distributed_state", "deepspeed_plugin", "hf_deepspeed_config")
    fills_folder = True

    def generation_of(self, name: str) -> tuple[str, Generation] | None:
        primary = name.removeprefix("tmp-")  # transformers 4.36 to 4.38
        return (primary, Generation.TMP) if primary != name and self.owns_name(primary, is_folder=True) else None

    def is_marked(self, names: Collection[str]) -> bool:
        return TRAINER_STATE in names or _ARGUMENTS in names

    def required_files(self, name: str, usual_names: Collection[str]) -> Sequence[str]:
        return self.closing_files if self.owns_name(name, is_folder=True) and self.is_marked(usual_names) else ()

    def expects_scheduler(self, table: Checkpoint, usual_names: Collection[str]) -> bool:
        return self.is_marked(usual_names)

    def file_warnings(self, folder: Location, names: Collection[str]) -> list[Problem]:
        if TRAINER_STATE not in names or any(name.startswith("rng_state") for name in names):
            return []
        message = "has no rng_state file, so dropout and shuffling will differ from an uninterrupted run"
        return [Problem("no-random-state", message, str(folder))]

    def resume_call(self, path: str, lacks_frozen: bool, before: Sequence[str]) -> list[str]:
        return [*before, f"trainer.train(resume_from_checkpoint={path!r})"]

    def restart_call(self, source: str, asking: str) -> list[str]:
        """It makes its engine inside `train`, and passes none of `load_checkpoint`'s arguments on."""
        why = "# Trainer resumes DeepSpeed only in full, so this starts anew from the weights."
        return [why, f"ckpt_cli.load_into(trainer.model, {source}{asking})", "trainer.train()"]

    def metrics(self, saves: Mapping[Location, Source | None]) -> Metrics | None:
        """The state with the highest number has the whole log."""
        for folder in sorted(saves, key=lambda path: by_numbers(path.name), reverse=True):
            with if_readable():  # its save may have died
                return _metrics_in(folder)
        return None

    def log_of(self, folder: Location, names: Collection[str]) -> Sequence[Any] | None:
        return _log_in(_state_in(folder)) if TRAINER_STATE in names else None

    def random_state_name(self, process: int, process_count: int) -> str:
        return "rng_state.pth" if process_count == 1 else f"rng_state_{process}.pth"

    def resize(self, plan: Resized) -> None:
        """On resuming, transformers 4 takes the batch size from the state, whatever the arguments say."""
        if TRAINER_STATE not in plan.kept:
            return
        state = read_settings(plan.kept[TRAINER_STATE])
        if plan.micro_batch_size and state.get("train_batch_size") not in (None, plan.micro_batch_size):
            content = json.dumps(state | {"train_batch_size": plan.micro_batch_size}, indent=2) + "\n"
            plan.files.append(partial(OutputFile.of, TRAINER_STATE, content.encode()))
            del plan.kept[TRAINER_STATE]


def _state_in(folder: Location) -> dict[str, Any]:
    state = read_settings(folder / TRAINER_STATE)
    return state if isinstance(state, dict) else {}


def _log_in(state: Mapping[str, Any]) -> list[Any] | None:
    log = state.get("log_history")
    return log if isinstance(log, list) else None


def _metrics_in(folder: Location) -> Metrics:
    state = _state_in(folder)
    curves: dict[str, dict[int, float]] = {}
    for row in _log_in(state) or ():
        step = integer(row.get("step")) if isinstance(row, dict) else None
        if step is None:
            continue
        for key, value in row.items():
            if is_number(value):
                curves.setdefault(key, {})[step] = float(value)
    # The state does not say which metric it ranks by, only its best value.
    ranked = (key for key in curves if key.startswith("eval_") and state.get("best_metric") in curves[key].values())
    name = next(ranked, "eval_loss" if "eval_loss" in curves else None)
    best = recorded_path(folder, state.get("best_model_checkpoint"))
    losses, last_step = sorted(curves.get("loss", {}).items()), integer(state.get("global_step")) or -1
    return Metrics(losses, name, curves.get(name or "", {}), best=best, last_step=last_step)
