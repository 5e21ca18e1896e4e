"""Infers, from names and shapes, the renames that make one set of keys meet another.

Rules are drawn from pairs of keys that look alike, ranked on a sample, and then tested on every key.
A rule that fails a key which already matched, or gives two keys one name, is never offered.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import TypeVar

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.matching.edits import Edit, edits_between, unwrappings
from ckpt_cli.core.names import INDEX, WRAPPERS
from ckpt_cli.core.records import json_fields
from ckpt_cli.core.table.checkpoint import Entry, Role, Tensor

T = TypeVar("T")
Shapes = Mapping[str, Shape | None]
"""None where any shape fits: extra state, and tensors whose shape was lost."""

_MOST_ROUNDS = 32
_MOST_SAMPLED = 600
_MOST_PROBES = 48
_MOST_LOOKALIKES = 40
_MOST_PARTNERS = 5
_MOST_DOUBTFUL = 8


@json_fields("flag", "rule", "cause", "keys", "unambiguous")
@dataclass(frozen=True)
class Rename:
    edit: Edit
    pairs: Mapping[str, str]
    """The keys that it helps to match: each one's name as given, and its name on the other side."""
    doubt: str | None = None
    """Why it may be wrong. None for a rename that is unambiguous."""

    @property
    def unambiguous(self) -> bool:
        return self.doubt is None

    @property
    def keys(self) -> int:
        return len(self.pairs)

    @property
    def is_guess(self) -> bool:
        return self.doubt is not None and _is_one_layer(self.edit, self.pairs)

    @property
    def rule(self) -> str:
        return self.edit.rule

    @property
    def flag(self) -> str:
        return hints.arguments("--rename", self.rule)

    @property
    def cause(self) -> str:
        return "wrapper" if self.edit.is_wrapper else "renamed"

    @property
    def description(self) -> str:
        return self.edit.description


def shapes_of(entries: Mapping[str, Entry]) -> dict[str, Shape | None]:
    return {
        name: entry.shape if isinstance(entry, Tensor) and entry.role is not Role.EXTRA_STATE else None
        for name, entry in entries.items()
    }


def sure_pairs(renames: Sequence[Rename]) -> dict[str, str]:
    return {old: new for rename in renames if rename.doubt is None for old, new in rename.pairs.items()}


def infer_renames(source: Shapes, target: Shapes) -> list[Rename]:
    """The unambiguous renames, which apply in order; then doubtful ones, each of which applies after those."""
    search = _RenameSearch(source, target)
    if search.is_done:
        return []
    search.unwrap()
    ranked: list[_Candidate] = []
    for _ in range(_MOST_ROUNDS):
        ranked = [] if search.is_done else search.candidates()
        if not any(search.apply(each.edit) for each in ranked if not each.is_weak and not each.rival(ranked)):
            break
        ranked = []
    return [*search.applied(), *search.doubtful(ranked)]


@dataclass(frozen=True)
class _Candidate:
    edit: Edit
    pairs: Mapping[str, str]

    @cached_property
    def sources(self) -> dict[str, str]:
        return {new: old for old, new in self.pairs.items()}

    @property
    def is_weak(self) -> bool:
        """Two unrelated layers may well have one shape, as a pooler and a new head do."""
        return self.edit.renumbers or _is_one_layer(self.edit, self.pairs)

    def rival(self, others: Sequence[_Candidate]) -> _Candidate | None:
        """Another reading of the same keys that fits nearly as many."""
        for other in others:
            if 2 * len(other.pairs) > len(self.pairs) and any(
                self.pairs.get(old, new) != new or self.sources.get(new, old) != old for old, new in other.pairs.items()
            ):
                return other
        return None


class _RenameSearch:
    def __init__(self, source: Shapes, target: Shapes) -> None:
        self._source, self._target = source, target
        self._given = {name: name for name in source}  # by the name that a key has now
        self._steps: list[tuple[Edit, list[str]]] = []

    @property
    def is_done(self) -> bool:
        return self._given.keys() <= self._target.keys() or self._target.keys() <= self._given.keys()

    def unwrap(self) -> None:
        """Remove the wrappers that the target has nowhere. Several may have to go before any key matches."""
        own, theirs = ("." + "\n.".join(names) for names in (self._given, self._target))
        for wrapper in WRAPPERS:
            if f".{wrapper}." in own and f".{wrapper}." not in theirs:
                at_start, inside, anywhere = unwrappings(wrapper)
                starts, count = own.count(f"\n.{wrapper}.") + own.startswith(f".{wrapper}."), own.count(f".{wrapper}.")
                is_doubled = f".{wrapper}.{wrapper}." in own
                edit = anywhere if is_doubled or 0 < starts < count else at_start if starts else inside
                if self.apply(edit):
                    own = "." + "\n.".join(self._given)

    def apply(self, edit: Edit) -> bool:
        moves = self._tested(edit)
        if moves:
            self._steps.append((edit, [self._given[name] for name in moves]))
            self._given = {moves.get(name, name): given for name, given in self._given.items()}
        return bool(moves)

    def _tested(self, edit: Edit) -> dict[str, str]:
        """Its effect on every key; nothing if it would lose a match or merge two keys."""
        moves = edit.moves(list(self._given))
        names = set(moves.values())
        is_safe = len(names) == len(moves) and "" not in names and self._target.keys().isdisjoint(moves)
        return moves if is_safe and all(name in moves for name in names & self._given.keys()) else {}

    def applied(self) -> list[Rename]:
        matched = {given: name for name, given in self._given.items() if name in self._target}
        renames = [
            Rename(edit, {given: matched[given] for given in moved if given in matched}) for edit, moved in self._steps
        ]
        if any(rename.pairs for rename in renames):
            return renames if all(rename.pairs for rename in renames) else self._without_idle(renames)
        self._given, self._steps = {name: name for name in self._source}, []
        return []

    def _without_idle(self, renames: Sequence[Rename]) -> list[Rename]:
        self._given, self._steps = {name: name for name in self._source}, []
        for rename in renames:
            if rename.pairs:
                self.apply(rename.edit)
        return self.applied()

    def doubtful(self, ranked: Sequence[_Candidate]) -> list[Rename]:
        offered: list[tuple[Rename, bool]] = []
        taken: set[str] = set()
        filled: set[str] = set()
        for each in ranked:
            rival = each.rival(ranked)
            # Of two sources for the same keys, such as a model and its average, both are worth offering.
            is_repeat = not taken.isdisjoint(each.pairs) or (each.is_weak and not filled.isdisjoint(each.sources))
            is_reordering = not filled.isdisjoint(each.sources) and bool(each.edit.old and each.edit.new)
            if is_repeat or is_reordering or len(offered) == _MOST_DOUBTFUL:
                continue
            pairs = {self._given[old]: new for old, new in self._tested(each.edit).items() if new in self._target}
            if pairs:
                doubt = (
                    "only the shapes suggest it" if rival is None else f"keys also match if {rival.edit.description}"
                )
                offered.append((Rename(each.edit, pairs, doubt), rival is None))
                taken.update(each.pairs)
                filled.update(each.sources)
        # Shapes alone are proof enough when they leave one way to account for every key of both sides.
        if offered and all(is_alone for _, is_alone in offered):
            is_whole = all(self.apply(rename.edit) for rename, _ in offered)
            if is_whole and self._given.keys() == self._target.keys():
                return [replace(rename, doubt=None) for rename, _ in offered]
        # Between unrelated models, a few shapes agree by chance.
        matched = len(self._given.keys() & self._target.keys()) + sum(len(rename.pairs) for rename, _ in offered)
        is_related = 2 * matched >= min(len(self._source), len(self._target))
        return [rename for rename, _ in offered if is_related or len(rename.pairs) > 2]

    def candidates(self) -> list[_Candidate]:
        """Distinct in their effect on the sample, the most useful first."""
        sample = _sample([name for name in self._given if name not in self._target])
        free = {name: shape for name, shape in self._target.items() if name not in self._given}
        shapes = {name: self._source[self._given[name]] for name in sample}
        matched = _spread([name for name in self._given if name in self._target], _MOST_SAMPLED)
        probes = _spread(list({INDEX.sub("0", name): name for name in reversed(sample)}.values())[::-1], _MOST_PROBES)
        probes = sample if len(sample) <= _MOST_PROBES else probes
        edits = {
            edit.rule: edit
            for name, partner in _lookalikes({name: shapes[name] for name in probes}, free)
            if is_adapter_key(name) == is_adapter_key(partner)  # `q.lora_A.weight` is never `q.weight`
            for edit in edits_between(name, partner)
        }
        distinct: dict[Hashable, _Candidate] = {}
        for edit in edits.values():
            pairs = {old: new for old, new in edit.moves(sample).items() if new in free}
            fitting = sum(_fits(shapes[old], free[new]) for old, new in pairs.items())
            # Where a segment only comes or goes, the names speak for themselves.
            is_named = not (edit.old and edit.new) and len(pairs) > 2
            effect = tuple(pairs.items())
            if (2 * fitting > len(pairs) or is_named) and effect not in distinct and not edit.moves(matched):
                distinct[effect] = _Candidate(edit, pairs)
        bounds = (min(free), max(free))  # what these two begin with, all do

        def rank(each: _Candidate) -> tuple[bool, int, float]:
            # A prefix that every key needs must come first: later, it would undo the keys that match by then.
            is_for_all = each.edit.pattern == "^" and all(name.startswith(each.edit.replacement) for name in bounds)
            return not is_for_all, -len(each.pairs), -_likeness(each.edit.old, each.edit.new)

        return sorted(distinct.values(), key=rank)


def _is_one_layer(edit: Edit, pairs: Mapping[str, str]) -> bool:
    return bool(edit.old and edit.new) and len({name.rpartition(".")[0] for name in pairs}) == 1


def _fits(one: Shape | None, other: Shape | None) -> bool:
    return one is None or other is None or one == other


def _likeness(old: str, new: str) -> float:
    """Only orders the readings that fit equally well, so that `query` is offered as `q_proj`."""
    if not (old and new):
        return 2.0
    return SequenceMatcher(None, old, new).ratio() + (old.rpartition(".")[2][:1] == new.rpartition(".")[2][:1]) / 2


def _spread(items: list[T], most: int) -> list[T]:
    return items[:: -(-len(items) // most) or 1]


def _sample(names: list[str]) -> list[str]:
    """Whole layers, so that two copies of one model are sampled alike and can be seen to be rivals."""
    if len(names) <= _MOST_SAMPLED:
        return names
    layers: dict[Hashable, list[str]] = {}
    loose: dict[Hashable, list[str]] = {}
    for name in names:
        numbers = tuple(INDEX.findall(name))
        (layers.setdefault(numbers, []) if numbers else loose.setdefault(name.partition(".")[2], [])).append(name)
    sample = []
    for groups in (list(loose.values()), list(layers.values())):
        most = max(2, len(groups) * _MOST_SAMPLED // 2 // max(1, sum(map(len, groups))))
        sample += [name for group in _spread(groups, most) for name in _spread(group, _MOST_SAMPLED)]
    return sample


def _traits(name: str, shape: Shape | None) -> tuple[Hashable, ...]:
    numbers, parts = tuple(INDEX.findall(name)), name.rsplit(".", 2)
    return (numbers, *parts[-2:]), (numbers, parts[-1], shape), (numbers, shape), (parts[-1], shape), parts[-1]


def _lookalikes(probes: Shapes, free: Shapes) -> Iterator[tuple[str, str]]:
    """Each probe with the few free keys that are most like it."""
    alike: dict[Hashable, list[str]] = {trait: [] for item in probes.items() for trait in _traits(*item)}
    for name, shape in free.items():
        for trait in _traits(name, shape):
            if (names := alike.get(trait)) is not None and len(names) < _MOST_LOOKALIKES:
                names.append(name)
    for name, shape in probes.items():
        parts, numbers = set(name.split(".")), INDEX.findall(name)
        scores = {
            other: (_fits(shape, free[other]) + len(parts & set(other.split("."))) + (INDEX.findall(other) == numbers))
            for trait in _traits(name, shape)
            for other in alike[trait]
        }
        for other in sorted(scores, key=lambda other: -scores[other])[:_MOST_PARTNERS]:
            yield name, other
