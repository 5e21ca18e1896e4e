"""Why a resume from the chosen checkpoint may go wrong, although that checkpoint is whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ckpt_cli.core import hints
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.errors import Problem, if_readable, some_of
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.health.spot_check import spot_check
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.runs.choose import Choice
from ckpt_cli.core.runs.examine import examine
from ckpt_cli.core.runs.scan import Candidate

_OF_EXPORTS = ("assumed-tie", "frozen-not-saved")
_LOGGED_SETTINGS = "hparams.yaml"


def for_a_resume(findings: Iterable[Problem]) -> list[Problem]:
    """A running model makes its own ties, and has its own frozen weights."""
    return [each for each in findings if each.kind not in _OF_EXPORTS]


def doubts_about(choice: Choice, candidates: Sequence[Candidate]) -> list[Problem]:
    """For the gate. `candidates` are all that it was chosen from."""
    checkpoint = choice.finding.checkpoint
    assert checkpoint is not None
    found = for_a_resume(choice.finding.warnings)
    # A few odd values are what clamping leaves, and the run goes on as it would have. A foreign shard shows in samples.
    if any(each.kind == "masters-differ-from-copy" for each in found) and not spot_check(checkpoint):
        found = [each for each in found if each.kind != "masters-differ-from-copy"]
    hint = f"To go on from this one, name it: {hints.arguments('--tag', choice.candidate.name)}"
    found += [
        Problem("unread-candidate", f"is newer, but {each.reason}", each.path, hint)
        for each in choice.skipped
        if each.finding.is_unread and each.is_in_the_way
    ]
    return [*found, *_several_runs(choice.candidate, checkpoint, candidates)]


def _several_runs(chosen: Candidate, checkpoint: Checkpoint, candidates: Sequence[Candidate]) -> Iterator[Problem]:
    """Lightning makes a new folder for each start, whether that resumes a run or begins another."""
    homes: dict[Location, list[Candidate]] = {}
    for each in candidates:
        if each.is_wrapped or each.tag is None:
            homes.setdefault(each.path.parent, []).append(each)
    own = chosen.path.parent
    if len(homes) < 2 or own not in homes:
        return
    settings = _settings(checkpoint)
    others = [home for home, saves in homes.items() if home != own and not _agrees(settings, own, saves)]
    if not others and not settings[0]:  # without hyperparameters, only getting further shows that a start resumed
        others = [home for home in homes if by_numbers(str(home)) > by_numbers(str(own))]
    if others:
        message = f"has the highest step, but may be of another experiment than the checkpoints in {some_of(others)}"
        yield Problem("several-runs", message, str(chosen.path), "Give the folder of the one that is meant.")


def _agrees(settings: tuple[object, ...], own: Location, saves: Sequence[Candidate]) -> bool:
    if other := next(filter(None, (examine(each, None).checkpoint for each in reversed(saves))), None):
        return _settings(other) == settings
    with if_readable():  # its only save died, but its logger had written the hyperparameters
        one, two = ((home.parent / _LOGGED_SETTINGS).read_whole() for home in (own, saves[0].path.parent))
        return one == two
    return False


def _settings(checkpoint: Checkpoint) -> tuple[object, ...]:
    """Its hyperparameters, and the shapes of its weights."""
    state = checkpoint.client_state
    recorded = [plain(state[key]) for key in ("hyper_parameters", "datamodule_hyper_parameters") if state.get(key)]
    return recorded, {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
