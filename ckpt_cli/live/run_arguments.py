"""A run's arguments: recorded in `log/args.json`, and checked when the run resumes."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.secrets import masked
from ckpt_cli.core.operations.diff.settings import compare_settings, read_arguments
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.trainers.restorer import ARGUMENTS_FILE
from ckpt_cli.live.gating import logger

_DEEPEST = 20


class RunArguments:
    def __init__(self, folder: Path, arguments: Any, ignore: Sequence[str]) -> None:
        self._path = folder / ARGUMENTS_FILE
        self._ignore = [ignore] if isinstance(ignore, str) else ignore
        is_object = hasattr(arguments, "__dict__") and not isinstance(arguments, Mapping)
        self.values = _as_json(vars(arguments) if is_object else arguments, 0)
        if not isinstance(self.values, dict | None):
            raise CkptError("usage", "args must have keys and values", hint="Give a dict, a namespace or a dataclass.")

    def check(self, in_checkpoint: Any) -> None:
        """Other keys mean other code, and are an error. Other values are logged."""
        saved = plain(in_checkpoint)
        if saved is None and self._path.is_file():
            saved = read_arguments(Location(str(self._path)))
        if saved is None or self.values is None:
            return
        diff = compare_settings(saved, self.values, self._ignore)
        for each in diff.changed:
            logger.warning("The argument %s was %r, and is now %r", each.name, each.a, each.b)
        if not diff.has_same_keys:
            sides = {"only in the saved run": diff.only_in_a, "only in this run": diff.only_in_b}
            found = "; ".join(f"{side}: {some_of(names, 10)}" for side, names in sides.items() if names)
            hint = "Nothing was loaded. Name those keys in ignore_args, or give a new folder."
            raise CkptError("arguments-differ", f"the arguments have other keys ({found})", self._path, hint)

    def record(self) -> None:
        if self.values is not None:
            content = json.dumps(masked(self.values), indent=2).encode()
            with Transaction(self._path) as transaction:
                transaction.move(transaction.write("args", content), self._path)


def _as_json(value: Any, depth: int) -> Any:
    if isinstance(value, Enum):
        value = value.value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth < _DEEPEST:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        elif type(value).__name__.endswith("Namespace"):
            value = vars(value)
        if isinstance(value, Mapping):
            return {str(key): _as_json(member, depth + 1) for key, member in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            members = sorted(value, key=str) if isinstance(value, set | frozenset) else value
            return [_as_json(member, depth + 1) for member in members]
        if hasattr(value, "tolist"):
            return _as_json(value.tolist(), depth + 1)
    # The default text of an object holds its address, which differs in every run.
    text = str(value)
    return getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in text else text
