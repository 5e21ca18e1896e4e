"""One run, or two? What tells a restarted or abandoned run from the other saves in its folder."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckpt_cli.core.errors import if_readable, some_of
from ckpt_cli.core.runs.health import Depth, Health
from ckpt_cli.core.runs.judge import judge
from ckpt_cli.core.runs.lasting_settings import lasting_settings
from ckpt_cli.core.runs.levels import Level
from ckpt_cli.core.runs.metrics import metrics_of
from ckpt_cli.core.runs.order import COPYING_S
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.state_files import has_optimizer
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor
from ckpt_cli.core.table.likeness import are_unrelated
from ckpt_cli.core.trainers.registry import TRAINERS
from ckpt_cli.core.trainers.trainer import FileRole

_SLICE = re.compile(r"@tp\d+$")


@dataclass(frozen=True)
class Span:
    """When the first and the last of a save's own files were written. An evaluation's results are none of them."""

    first: float
    last: float

    @classmethod
    def of(cls, save: Save) -> Span:
        top = save.own_path

        def is_own(path: str) -> bool:
            whole, role = str(top / path), save.file_role(path)
            return (role is not None and role.is_of_one_step) or any(
                whole == str(each.location) or each.layout.owns_below(whole.removeprefix(f"{each.location}/"))
                for each in save.sources
            )

        times = [each.modified or 0 for path, each in save.files().items() if not path or is_own(path)]
        return cls(min(times, default=math.inf), max(times, default=0))

    def may_follow(self, other: Span) -> bool:
        return self.last > other.first + COPYING_S


@dataclass(frozen=True)
class RunRecord:
    """What a save records of the run that it is of."""

    health: Health

    @property
    def save(self) -> Save:
        return self.health.save

    @property
    def checkpoint(self) -> Checkpoint:
        assert self.health.checkpoint is not None
        return self.health.checkpoint

    @property
    def can_resume(self) -> bool:
        return self.health.level is Level.FULL

    @property
    def is_only_weights(self) -> bool:
        """It never had an optimizer's state, nor anything else that marks a trainer's save."""
        save = self.save
        is_marked = self.health.is_slimmed or save.tag or save.holding(FileRole.CLOSING)
        return not is_marked and not has_optimizer(save, self.checkpoint)

    def differences_from(self, later: RunRecord) -> Iterator[str]:
        """What shows that the two are not of one model and run."""
        name = later.save.name
        has_more_models = len(self.save.other_models) > len(later.save.other_models)
        has_more_models |= not self.save.adapters.keys() <= later.save.adapters.keys()
        if has_more_models or not _is_same_model(self.checkpoint, later.checkpoint):
            yield f"it holds other weights than {name}"
        if shared := self.losses.keys() & later.losses.keys():
            # A log is carried through every resume, so it outweighs a name or a seed that a restart has changed.
            differing = [f"loss at step {at:,}" for at in sorted(shared) if self.losses[at] != later.losses[at]]
        else:
            differing = [key for key, value in self.facts.items() if later.facts.get(key, value) != value]
        if differing:
            yield f"it is of another run than {name}, by its {some_of(differing, 2)}"

    def why_apart(self, later: RunRecord, was_written_later: bool = False) -> str | None:
        """Why this lower step is of another run than `later`. None if nothing shows that.

        A resume may change settings, and a copy may change times. So neither is enough without a second sign.
        `was_written_later` says that it was, if only by moments.
        """
        is_out_of_order = self.span.may_follow(later.span)
        difference = next(self.differences_from(later), None)
        has_record = bool(self.losses.keys() & later.losses.keys()) or self._seeds_differ(later)
        if difference and (is_out_of_order or was_written_later or has_record):
            return difference
        if (is_out_of_order or was_written_later) and not self._log_leads_to(later):
            return f"it was written after {later.save.name}, whose log does not go on from its own"
        with if_readable():  # a trainer may be saving there now
            if is_out_of_order and are_unrelated(self.checkpoint.tensors, later.checkpoint.tensors):
                return f"it was written after {later.save.name}, and their weights are unrelated"
        return None

    def _log_leads_to(self, later: RunRecord) -> bool:
        """A trainer's save may have all that the run had logged by then. As text, so that NaN equals NaN."""
        for trainer in later.save.trainers:
            with if_readable():
                begun, whole = (trainer.log_of(each.path, each.names) for each in (self.save, later.save))
                if begun is not None and whole is not None:
                    return all(repr(one) == repr(other) for one, other in zip(begun, whole, strict=False))
        return True

    def _seeds_differ(self, other: RunRecord) -> bool:
        seeds = {key: value for key, value in self.facts.items() if key.rpartition(".")[2] == "seed"}
        return any(other.facts.get(key, value) != value for key, value in seeds.items())

    @cached_property
    def span(self) -> Span:
        return Span.of(self.save)

    @cached_property
    def losses(self) -> dict[int, str]:
        """As text, so that NaN equals NaN."""
        return {step: repr(loss) for step, loss in metrics_of([self.save]).losses}

    @cached_property
    def facts(self) -> dict[str, str]:
        """What stays the same all through a run, also if it is resumed. As text, so that NaN equals NaN."""
        return lasting_settings(self.save, self.checkpoint)

    @cached_property
    def rankings(self) -> dict[str, set[str]]:
        return {key: names for trainer in TRAINERS for key, names in trainer.rankings(self.checkpoint).items()}


def runs_among(saves: Sequence[Save]) -> list[list[Save]]:
    """Those that are whole and can be read, in groups that nothing at all sets apart. All are oldest first."""
    runs: list[tuple[RunRecord, list[Save]]] = []
    for own in filter(None, map(record_of, reversed(saves))):
        if own.health.is_slimmed:
            continue
        alike = (
            members for newest, members in runs if not (any(own.differences_from(newest)) or own.why_apart(newest))
        )
        if (members := next(alike, None)) is None:
            runs.append((own, [own.save]))
        else:
            members.insert(0, own.save)
    return [members for _, members in runs]


def of_other_runs(anchor: Save, saves: Sequence[Save], suspects: Collection[Save]) -> dict[Save, str]:
    """Those of `suspects` that are of another run than `anchor`, each with the reason. `saves` are oldest first."""
    own = record_of(anchor)
    if own is None:
        return {}
    found, place = {}, saves.index(anchor)
    for index, save in enumerate(saves):
        other = record_of(save) if index != place and save in suspects else None
        if other is None:
            continue
        if index < place and (reason := other.why_apart(own)):
            found[save] = reason
        elif index > place and (reason := own.why_apart(other)):
            found[save] = f"{anchor.name} is not of its run, as {reason}"
    return found


def written_after(save: Save, others: Iterable[Save]) -> list[Save]:
    """By their listings alone."""
    span = Span.of(save)
    return [other for other in others if Span.of(other).may_follow(span)]


def record_of(save: Save) -> RunRecord | None:
    health = judge(save, Depth.SAMPLES)
    return None if health.checkpoint is None else RunRecord(health)


def _is_same_model(one: Checkpoint, other: Checkpoint) -> bool:
    """By names and shapes. A tensor-parallel rank's slice does not have the shape of the whole."""
    if {_SLICE.sub("", name) for name in one.entries} != {_SLICE.sub("", name) for name in other.entries}:
        return False
    if not one.tensors.keys().isdisjoint(other.absent):  # this may be the only save with the frozen weights
        return False
    pairs = ((tensor, other.entries.get(name)) for name, tensor in one.tensors.items())
    return all(tensor.shape == each.shape for tensor, each in pairs if isinstance(each, Tensor))
