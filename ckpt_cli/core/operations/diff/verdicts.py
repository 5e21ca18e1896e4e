"""Says in a few sentences what the differences amount to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ckpt_cli.core.dtypes import BY_PRECISION
from ckpt_cli.core.errors import some_of
from ckpt_cli.core.folding import fold
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.operations.diff.numbers import ROUNDINGS, Difference, pooled
from ckpt_cli.core.operations.diff.report import Compared, StateDiff, Verdict, layer_of
from ckpt_cli.core.table.checkpoint import Role, Tensor

_PRECISIONS = {dtype: name for name, dtype in BY_PRECISION.items()}
_MOST_NAMES = 3
_LEAST_ROUNDED = 8


def verdicts_of(diff: StateDiff) -> list[Verdict]:
    weights = [each for each in diff.compared if each.state is None]
    values = list(_values(diff, weights))
    structure = [*_keys(diff), *_shapes(diff), *_unread(diff)]
    is_rounded = any(each.kind == "rounded" for each in values)
    dtypes = [] if is_rounded else list(_dtypes(diff))
    renames = [rename.description for rename in diff.renames if rename.doubt is None]
    side = diff.renamed_side.upper()
    once = f"once {' and '.join(renames)} in {side}'s keys" if len(renames) < 3 else f"once {side}'s keys are renamed"
    if values or structure or dtypes:
        found = [Verdict("renamed", f"Compared {once}.")] if renames else []
        found += [*structure, *values, *dtypes]
        found += [_rest(diff, weights)] if weights and not values else []
    elif renames:
        what = "keys and shapes" if diff.strictness.keys_only else "values"
        found = [Verdict("renamed", f"The same {once}: {counted(len(weights), 'tensor')} with equal {what}.")]
    elif diff.strictness.keys_only:
        found = [Verdict("same-keys", f"The same {counted(len(weights), 'key')}, shapes and dtypes.")]
    else:
        found = []
    others = [*_optimizer(diff), *_metadata(diff)]
    if not found:
        subject = "Identical" if diff.equal else "The weights are identical"
        found = [Verdict("identical" if diff.equal else "same-weights", f"{subject}: {_count(weights)}.")]
    return [*found, *others]


def _count(compared: Sequence[Compared]) -> str:
    numel = sum(each.difference.numel for each in compared if each.difference and not each.is_alias)
    return f"{counted(len(compared), 'tensor')}, {counted(numel, 'element')}"


def _named(names: Sequence[str]) -> str:
    return some_of((each.label for each in fold(names)), _MOST_NAMES)


def _rest(diff: StateDiff, weights: Sequence[Compared]) -> Verdict:
    if diff.strictness.keys_only:
        return Verdict("same-keys", "Values were not compared.")
    return Verdict("same-values", f"Values are equal in the {counted(len(weights), 'tensor')} compared.")


def _keys(diff: StateDiff) -> Iterator[Verdict]:
    if not (diff.compared or diff.shape_mismatch or diff.not_compared):
        yield Verdict("disjoint", "A and B have no key in common, so no values were compared.")
        return
    for side, keys in (("A", diff.only_in_a), ("B", diff.only_in_b)):
        if names := [key.name for key in keys if not key.renamed]:
            yield Verdict("keys", f"Only {side} has {_named(names)}.")


def _shapes(diff: StateDiff) -> Iterator[Verdict]:
    resized: dict[tuple[int, int, bool | None], list[str]] = {}
    transposed, others = [], []
    for pair in diff.shape_mismatch:
        if pair.a and pair.b and pair.a[1:] == pair.b[1:]:
            is_kept = None if pair.overlap is None else not pair.overlap.changed
            resized.setdefault((pair.a[0], pair.b[0], is_kept), []).append(pair.name)
        elif pair.a and len(pair.a) == 2 and pair.a[::-1] == pair.b:
            transposed.append(pair.name)
        else:
            others.append(pair.name)
    # Many sizes at once mean another model, not a resized one.
    if len(resized) > 2 or others:
        others += [name for names in resized.values() for name in names]
        resized = {}
    for (rows_a, rows_b, is_kept), names in resized.items():
        rows = counted(abs(rows_b - rows_a), "row was", "rows were")
        message = f"{rows} {'added to' if rows_b > rows_a else 'removed from'} {_named(names)}"
        if is_kept is not None:
            message += f", and the first {min(rows_a, rows_b):,} {'are unchanged' if is_kept else 'changed too'}"
        yield Verdict("rows", f"{message}.")
    if transposed:
        yield Verdict("transposed", f"The shape is transposed in {_named(transposed)}.")
    if others:
        yield Verdict("shapes", f"Shapes differ in {counted(len(others), 'tensor')}.")


def _unread(diff: StateDiff) -> Iterator[Verdict]:
    if names := [each.name for each in diff.not_compared]:
        yield Verdict("not-compared", f"Could not compare {_named(names)}, for lack of values.")


def _dtypes(diff: StateDiff) -> Iterator[Verdict]:
    pairs = Counter((each.a, each.b) for each in diff.dtype_mismatch)
    if pairs:
        listed = some_of((f"{a} in A and {b} in B" for a, b in pairs), 2)
        ignored = " (ignored)" if diff.strictness.ignore_dtype else ""
        yield Verdict("dtypes", f"Dtypes differ in {counted(pairs.total(), 'tensor')}{ignored}: {listed}.")


def _values(diff: StateDiff, weights: Sequence[Compared]) -> Iterator[Verdict]:
    if objects := [each.name for each in weights if each.difference is None]:
        yield Verdict("extra-state", f"Extra state differs: {_named(objects)}.")
    measured = {each.name: each.difference for each in weights if each.difference is not None}
    unequal = {name: each for name, each in measured.items() if each.unequal}
    changed = [name for name, each in unequal.items() if each.changed]
    if not unequal:
        return
    spoilt = {name: each for name, each in unequal.items() if each.non_finite_changed}
    for side, sign in (("A", 1), ("B", -1)):
        if names := [name for name, each in spoilt.items() if sign * (each.non_finite_a - each.non_finite_b) > 0]:
            yield Verdict("non-finite", f"{side} has NaN or Inf where the other does not, in {_named(names)}.")
    roundings = ROUNDINGS.intersection(*(each.roundings for each in unequal.values()))
    if roundings and _is_cast(diff, len(unequal), len(measured)):
        stored = {name for each in diff.dtype_mismatch for name in (each.a, each.b)}
        side, dtype = min(roundings, key=lambda each: (each[1].name not in stored, each[1].name))
        narrow, wide = ("B", "A") if side == "b" else ("A", "B")
        subject = "In the tensors compared, " if diff.shape_mismatch or diff.not_compared else ""
        within = "" if changed else ", which is within the tolerance"
        yield Verdict("rounded", f"{subject}{narrow} is exactly {wide} rounded to {_PRECISIONS[dtype]}{within}.")
    elif not changed:
        largest = max(each.max_abs for each in unequal.values())
        yield Verdict("close", f"Values are equal within the tolerance; the largest difference is {largest:.3g}.")
    else:
        unchanged = [name for name, each in measured.items() if each.numel and not each.changed]
        yield from _moved_or_rounded(diff, {name: unequal[name] for name in changed}, unchanged)


def _moved_or_rounded(
    diff: StateDiff, changed: Mapping[str, Difference], unchanged: Sequence[str]
) -> Iterator[Verdict]:
    """A frozen layer of an fp32 base differs from the run's, which rounded it on loading."""
    # Of a few elements, each may have been trained to the nearest 16-bit value by chance.
    votes = Counter(each for one in changed.values() if one.unequal >= _LEAST_ROUNDED for each in one.roundings)
    rounding = max(votes, key=lambda each: (votes[each], each[0], each[1].name), default=None)
    rounded = [name for name, each in changed.items() if rounding in each.roundings]
    moved = [name for name, each in changed.items() if rounding not in each.roundings]
    if moved:
        yield _moved(diff, moved, [*unchanged, *rounded])
    if rounding is not None:
        message = f"{rounding[0].upper()} only has these rounded to {_PRECISIONS[rounding[1]]}: {_named(rounded)}."
        yield Verdict("partly-rounded", message)


def _is_cast(diff: StateDiff, unequal: int, compared: int) -> bool:
    """A counter that went from 257 to 256 was not rounded to bf16, although it could have been."""
    return bool(diff.dtype_mismatch) or 4 * unequal > compared


def _moved(diff: StateDiff, changed: Sequence[str], unchanged: Sequence[str]) -> Verdict:
    def is_parameter(name: str) -> bool:
        entry = diff.a.entries.get(name)
        return not isinstance(entry, Tensor) or (entry.dtype.is_floating and entry.role is not Role.BUFFER)

    still = [name for name in unchanged if is_parameter(name)]
    if not still:
        total = pooled(layer.difference for layer in diff.layers)
        scope = f"all {len(changed):,}" if not unchanged and len(changed) > 1 else f"{len(changed):,}"
        noun = "tensor" if len(changed) == 1 else "tensors"
        return Verdict("changed", f"Values changed in {scope} {noun}, by a relative L2 of {total.rel_l2:.3g} overall.")
    count = f"{len(changed):,} of {counted(len(changed) + len(unchanged), 'tensor')}"
    moved = Counter(map(layer_of, changed))
    if all(moved[layer.name] in (0, layer.tensors) for layer in diff.layers):
        changed = [layer.name for layer in diff.layers if moved[layer.name]]
        still = [layer.name for layer in diff.layers if not moved[layer.name]]
    return Verdict("partly-changed", f"Only {count} moved: {_named(changed)}. These did not: {_named(still)}.")


def _optimizer(diff: StateDiff) -> Iterator[Verdict]:
    states = [each for each in diff.compared if each.state is not None]
    if states and not diff.strictness.keys_only:
        changed = Counter(each.state for each in states if each.is_changed)
        parameters = counted(len({each.name.rpartition(":")[0] for each in states}), "parameter")
        if changed:
            listed = ", ".join(f"{state} in {count:,}" for state, count in changed.items())
            yield Verdict("optimizer", f"The optimizer's state differs: {listed} of {parameters}.")
        else:
            yield Verdict("same-optimizer", f"The optimizer's state is equal for {parameters}.")


def _metadata(diff: StateDiff) -> Iterator[Verdict]:
    if diff.metadata is not None and diff.metadata.equal:
        yield Verdict("same-metadata", "The metadata is the same.")
    elif diff.metadata is not None:
        yield Verdict("metadata", f"The metadata differs: {diff.metadata.summary}.")
