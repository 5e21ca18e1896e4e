"""Signs that a folder holds several experiments, so that its highest step may be the wrong one's."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.runs.choose import Choice
from ckpt_cli.core.runs.examine import examine
from ckpt_cli.core.runs.in_progress import last_change
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.steps import position_of
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.names import SETTINGS_KEYS, TRAINER_STATE

_LOGGED_SETTINGS = "hparams.yaml"


def other_experiments(choice: Choice, candidates: Sequence[Candidate], run: Location | None) -> list[Location]:
    """The folders and saves that may be of another experiment than the chosen one."""
    checkpoint, own = choice.finding.checkpoint, choice.candidate.path.parent
    assert checkpoint is not None
    homes: dict[Location, list[Candidate]] = {}
    for each in candidates:
        homes.setdefault(each.path.parent, []).append(each)
    beside = homes.pop(own)
    return [
        *_other_homes(checkpoint, own, homes),
        *_written_later(choice, checkpoint, beside),
        *(_start_without_saves(own, run, list(homes)) if run else ()),
    ]


def _other_homes(checkpoint: Checkpoint, own: Location, homes: dict[Location, list[Candidate]]) -> list[Location]:
    """Lightning makes a new folder for each start, whether that resumes a run or begins another."""

    def agrees(home: Location) -> bool:
        other = next(filter(None, (examine(each, None).checkpoint for each in reversed(homes[home]))), None)
        # If its only save died, its logger had still written the hyperparameters.
        return _is_like(checkpoint, other) if other else _logs_agree(own.parent, home.parent) is True

    others = [home for home in homes if not agrees(home)]
    if homes and not others and not _settings(checkpoint):  # then only getting further shows that a start resumed
        return [home for home in homes if by_numbers(str(home)) > by_numbers(str(own))]
    return others


def _written_later(choice: Choice, checkpoint: Checkpoint, beside: Sequence[Candidate]) -> Iterator[Location]:
    """A lower step that was written last. Copying a run gives such times too, so its settings must differ as well."""
    chosen = choice.candidate
    if chosen.is_latest and not chosen.is_wrapped:
        return
    times = {each: _written(each) for each in beside}
    for each in sorted((each for each in beside if times[each] > times[chosen]), key=lambda each: -times[each]):
        step = position_of(each).step
        other = examine(each, None).checkpoint if step is not None and step < (choice.step or 0) else None
        if other is not None and not other.is_slimmed:
            if not (_is_like(checkpoint, other) and _history_agrees(each, chosen)):
                yield each.own_path
            return


def _start_without_saves(own: Location, run: Location, homes: Sequence[Location]) -> Iterator[Location]:
    """Lightning's last start, if it had other hyperparameters and died before its first save."""
    version = own.parent
    logs = version.parent
    if version.name.startswith("version_") and run in (logs, logs.parent, logs.parent.parent):
        last = logs / max((name for name in logs.listing() if name.startswith("version_")), key=by_numbers)
        if all(home.parent != last for home in homes) and _logs_agree(version, last) is False:
            yield last


def _written(candidate: Candidate) -> float:
    with if_readable():
        if candidate.source and (listed := candidate.source.location.describe()):
            return (last_change(candidate.source.location.listing()) if listed.is_folder else listed.modified) or 0
    return 0


def _logs_agree(one: Location, other: Location) -> bool | None:
    with if_readable():
        return (one / _LOGGED_SETTINGS).read_whole() == (other / _LOGGED_SETTINGS).read_whole()
    return None


def _history_agrees(earlier: Candidate, later: Candidate) -> bool:
    """Each of Trainer's saves has all that the run had logged by then."""
    with if_readable():
        match [read_settings(each.path / TRAINER_STATE) for each in (earlier, later) if TRAINER_STATE in each.names]:
            case [{"log_history": list(begun)}, {"log_history": list(whole)}]:
                return _same(begun, whole[: len(begun)])
    return True


def _is_like(one: Checkpoint, other: Checkpoint) -> bool:
    shapes = [{name: tensor.shape for name, tensor in each.tensors.items()} for each in (one, other)]
    return shapes[0] == shapes[1] and _same(_settings(one), _settings(other))


def _settings(checkpoint: Checkpoint) -> list[Any]:
    config = checkpoint.run.config
    recorded = [checkpoint.client_state.get(key) for key in (*SETTINGS_KEYS, "datamodule_hyper_parameters")]
    return [each for each in (*recorded, config.get("optimizer") if isinstance(config, dict) else None) if each]


def _same(one: Any, other: Any) -> bool:
    """As text, where NaN equals NaN."""
    return json.dumps(plain(one), sort_keys=True) == json.dumps(plain(other), sort_keys=True)
