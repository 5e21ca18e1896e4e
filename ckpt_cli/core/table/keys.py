"""Choosing and renaming keys. The flags mean the same in every command."""

from __future__ import annotations

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.table.checkpoint import Absent, Entry, Tensor


@dataclass(frozen=True)
class KeyRules:
    """Globs choose among the names as saved; then prefixes are stripped, and renames apply in order."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    strip_prefix: Sequence[str] = ()
    rename: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude or self.strip_prefix or self.rename)

    def keeps(self, name: str) -> bool:
        included, excluded = self._globs
        return (included is None or bool(included.match(name))) and not (excluded and excluded.match(name))

    def new_name(self, name: str) -> str:
        for prefix in self.strip_prefix:
            # Without a separator at its end, a prefix is a whole part of the name: `model` is not in `model_ema`.
            rest = name.removeprefix(prefix)
            if not prefix[-1:].isalnum() or rest[:1] in ("", "."):
                name = rest.removeprefix(".")
        for pattern, replacement in self._renames:
            name = pattern.sub(replacement, name)
        return name

    def apply(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        if not self:
            return dict(entries)
        return rekeyed(entries, lambda name: self.new_name(name) if self.keeps(name) else None)

    def unused(self, names: Iterable[str]) -> list[Problem]:
        """A refusal for each rule that matches none of `names`, which is usually a typing slip."""
        names = list(names)
        found = []
        for field, rules in self._idle(names).items():
            flag = "--" + field.replace("_", "-")
            for rule in rules:
                wider = (each for each in (f"{rule}.*", f"*{rule}*") if any(map(_any_of([each]).match, names)))
                meant = next(wider, None) if field in ("include", "exclude") else None
                hint = meant and f"A glob must match a whole name, as {hints.arguments(flag, meant)} does."
                found.append(Problem("unused-rule", f"{flag} {rule} matches no key", hint=hint))
        return found

    def without_idle(self, names: Iterable[str], all_names: Iterable[str]) -> KeyRules:
        """Without the rules that match some of `all_names`, and none of `names`."""
        here, everywhere = self._idle(list(names)), self._idle(list(all_names))
        spent = {field: set(rules) - set(everywhere[field]) for field, rules in here.items()}
        return KeyRules(*([rule for rule in getattr(self, field) if rule not in spent[field]] for field in spent))

    def _idle(self, names: list[str]) -> dict[str, list[str]]:
        idle = {
            field: [glob for glob in getattr(self, field) if not any(map(_any_of([glob]).match, names))]
            for field in ("include", "exclude")
        }
        names = [name for name in names if self.keeps(name)] if self else []
        for field in ("strip_prefix", "rename"):
            idle[field] = []
            for rule in getattr(self, field):
                step = KeyRules(**{field: [rule]})
                before, names = names, [step.new_name(name) for name in names]
                idle[field] += [rule] if before == names else []
        return idle

    @cached_property
    def _globs(self) -> tuple[re.Pattern[str] | None, re.Pattern[str] | None]:
        return _any_of(self.include) if self.include else None, _any_of(self.exclude) if self.exclude else None

    @cached_property
    def _renames(self) -> list[tuple[re.Pattern[str], str]]:
        return [_parse_rename(rule) for rule in self.rename]


def _any_of(globs: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(glob) for glob in globs))


def _parse_rename(rule: str) -> tuple[re.Pattern[str], str]:
    expression, equals, replacement = rule.rpartition("=")  # look-arounds have an "=" of their own
    hint = r"Write it as 'REGEX=REPLACEMENT', such as '^encoder\.=model.'."
    if not equals or not expression:
        raise CkptError("usage", f"--rename {rule} is not REGEX=REPLACEMENT", hint=hint)
    try:
        pattern = re.compile(expression)
        pattern.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise CkptError("usage", f"--rename {rule} cannot be used: {error}", hint=hint) from None
    return pattern, replacement


def rekeyed(entries: Mapping[str, Entry], new_name: Callable[[str], str | None]) -> dict[str, Entry]:
    """`entries` under new names, less those given None. Each tie then points at its first kept name."""
    result: dict[str, Entry] = {}
    sources: dict[str, str] = {}
    first_kept: dict[str, str] = {}
    clashes: defaultdict[str, list[str]] = defaultdict(list)
    for old, entry in entries.items():
        new = new_name(old)
        if new is None:
            continue
        if sources.setdefault(new, old) != old:
            clashes[new].append(old)
        elif not new:
            raise CkptError("usage", f"renaming leaves nothing of the key {old}")
        elif isinstance(entry, Tensor):
            first = first_kept.setdefault(entry.tied_to or old, new)
            tied_to = None if first == new else first
            result[new] = entry if tied_to == entry.tied_to else replace(entry, tied_to=tied_to)
        elif isinstance(entry, Absent) and entry.tied_to:
            result[new] = replace(entry, tied_to=new_name(entry.tied_to))
        else:
            result[new] = entry
    if clashes:
        described = (f"{' and '.join([sources[new], *olds[:2]])} -> {new}" for new, olds in clashes.items())
        raise CkptError(
            "key-collision",
            f"several keys would get the same name: {some_of(described, 3)}",
            hint="Make the rule more specific, or leave one of them out with --exclude.",
        )
    return result
