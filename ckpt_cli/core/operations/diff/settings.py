"""Compares arguments and configs as nested keys and values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.nodes import TorchTensor, descendants
from ckpt_cli.core.containers.plain import CUT_SHORT, plain, small_values
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.containers.sniff import Container, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.secrets import MASK, Names, masked, masked_text, member_names
from ckpt_cli.core.table.checkpoint import Checkpoint

_COUNTERS = {"global_steps": "step", "global_samples": "samples"} | {
    name: name for name in ("skipped_steps", "optimizer_step", "loss_scale")
}
Path = tuple[str, ...]
_OTHER_MASK = f"{MASK}(another)"


@dataclass(frozen=True)
class ChangedSetting:
    """Its secrets are masked, in such a way that the two sides still differ."""

    name: str
    a: Any
    b: Any


@dataclass(frozen=True)
class SettingsDiff:
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    changed: list[ChangedSetting] = field(default_factory=list)
    same: list[str] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)
    """Those of `same` that were saved with their secret masked, so that it could not be compared."""

    @property
    def has_same_keys(self) -> bool:
        return not (self.only_in_a or self.only_in_b)

    @property
    def equal(self) -> bool:
        return self.has_same_keys and not self.changed

    @property
    def notes(self) -> list[str]:
        return [f"Not compared, as it was saved masked: {some_of(self.masked)}."] if self.masked else []

    @property
    def summary(self) -> str:
        parts: list[tuple[Sequence[object], str, str]] = [
            (self.changed, "value", "changed"),
            (self.only_in_a, "key", "only in A"),
            (self.only_in_b, "key", "only in B"),
        ]
        return ", ".join(f"{counted(len(found), noun)} {what}" for found, noun, what in parts if found)


def read_arguments(location: Location) -> Any:
    """A JSON or YAML file, or one that torch saved, such as `training_args.bin`, as plain data."""
    if not location.is_file():
        raise CkptError("not-found", "no such file", location)
    file = location.open()
    if sniff(file) in (Container.TORCH_ZIP, Container.TORCH_LEGACY):
        saved = read_torch(file)
        if any(isinstance(node, TorchTensor) and small_values(node) is None for node in descendants(saved)):
            raise CkptError("bad-settings", "holds tensors, so it is not a file of arguments", location)
    else:
        saved = read_settings(location)
    arguments = plain(saved, limits.JSON_VALUES)
    if not isinstance(arguments, dict | list):
        found = "nothing" if arguments is None else "one plain value"
        raise CkptError("bad-settings", f"expected keys and values, found {found}", location)
    if _is_cut_short(arguments):
        raise CkptError("limit", "is too large or too deeply nested to be compared whole", location)
    return arguments


def _is_cut_short(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_cut_short, value.values() if isinstance(value, dict) else value))
    return value is CUT_SHORT


def metadata_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What was saved of the run, less how it was laid out over ranks."""
    run = checkpoint.run
    sections: dict[str, Any] = {"client_state": dict(checkpoint.client_state)}
    if run.is_deepspeed:
        sections |= {name: getattr(run, field) for name, field in _COUNTERS.items()}
        sections |= {"ds_config": run.config, "groups": list(run.groups), "scheduler": run.scheduler}
    return {name: plain(value, limits.JSON_VALUES) for name, value in sections.items() if value not in (None, {}, [])}


def compare_settings(a: Any, b: Any, exclude: Sequence[str] = (), include: Sequence[str] = ()) -> SettingsDiff:
    """A glob may match a dotted name, its last parts (`local_rank` at any depth), or a section above it."""
    found = SettingsDiff()

    def is_kept(path: Path) -> bool:
        return not _matches(path, exclude) and (not include or _matches(path, include))

    def names(value: Any, path: Path) -> list[str]:
        return [name_of(leaf) for leaf, _ in leaves(value, path) if is_kept(leaf)]

    def compare(one: Any, other: Any, path: Path, keys: Names) -> None:
        first, second = _sections(one), _sections(other)
        if type(one) is type(other) and first is not None and second is not None and (first or second):
            for (key, value), inner in zip(first.items(), member_names(one, keys), strict=True):
                if key in second:
                    compare(value, second[key], (*path, key), inner)
                else:
                    found.only_in_a.extend(names(value, (*path, key)))
            for key, value in second.items():
                if key not in first:
                    found.only_in_b.extend(names(value, (*path, key)))
        elif is_kept(path):
            compare_values(name_of(path), one, other, keys)

    def compare_values(name: str, one: Any, other: Any, keys: Names) -> None:
        shown = masked(one, keys), masked(other, keys)
        look_alike = _same(*shown)
        is_saved_masked = look_alike and any(_same(each, shown[0]) for each in (one, other)) and MASK in str(shown[0])
        if is_saved_masked or _same(one, other):
            found.same.append(name)
            found.masked.extend([name] if is_saved_masked else [])
        else:
            second = masked(other, keys, _OTHER_MASK) if look_alike else shown[1]
            found.changed.append(ChangedSetting(name, shown[0], second))

    compare(a, b, (), ())
    return found


def name_of(path: Path) -> str:
    """A key may itself be a signed URL."""
    return ".".join(map(masked_text, path))


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    sections = _sections(value)
    if not sections:
        yield path, value
    for key, member in (sections or {}).items():
        yield from leaves(member, (*path, key))


def _sections(value: Any) -> dict[str, Any] | None:
    """A list of sections, such as parameter groups, is keyed by position. Any other list is one value."""
    if isinstance(value, dict):
        return {str(key): member for key, member in value.items()}
    if isinstance(value, list) and value and all(isinstance(member, dict) for member in value):
        return {str(index): member for index, member in enumerate(value)}
    return None


def _matches(path: Path, globs: Sequence[str]) -> bool:
    runs = (".".join(path[start:stop]) for stop in range(1, len(path) + 1) for start in range(stop))
    return bool(globs) and any(fnmatchcase(run, glob) for run in runs for glob in globs)


def _same(one: Any, other: Any) -> bool:
    """1 equals 1.0, and NaN equals NaN, but true is not 1."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(member, other[key]) for key, member in one.items())
    if isinstance(one, bool) != isinstance(other, bool):
        return False
    return bool(one == other or (one != one and other != other))
