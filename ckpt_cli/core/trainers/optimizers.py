"""An optimizer's state among whatever else training code saved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_OPTIMIZER_KEY = re.compile(r"optim|^opt(_|$)", re.IGNORECASE)
_DEEPEST = 4


def holds_optimizer(state: Mapping[Any, Any], depth: int = 2) -> bool:
    """It goes by names too, since a wrong yes only overrates what can be resumed."""
    return any(
        isinstance(value, dict | list | tuple)
        and bool(value)
        and (
            bool(_OPTIMIZER_KEY.search(str(key)))
            or (isinstance(value, dict) and ("param_groups" in value or (depth > 1 and holds_optimizer(value, 1))))
        )
        for key, value in state.items()
        if key not in ("loops", "hyper_parameters", "args", "config")
    )


def without_optimizers(value: Any, depth: int = _DEEPEST) -> Any:
    """The same object if it holds none. Only torch's own form goes: a wrapper may keep averaged weights beside it."""
    if not depth or not isinstance(value, dict | list):
        return value
    members = dict(value.items() if isinstance(value, dict) else enumerate(value))
    rest = {key: without_optimizers(each, depth - 1) for key, each in members.items() if not _is_optimizer(each)}
    # Lightning would resume from an empty list of optimizers without a word.
    rest = {key: each for key, each in rest.items() if each is members[key] or each}
    if len(rest) == len(members) and all(rest[key] is members[key] for key in rest):
        return value
    return rest if isinstance(value, dict) else list(rest.values())


def _is_optimizer(value: Any) -> bool:
    """A distributed checkpoint may have it flattened, with keys such as `state.NAME.exp_avg`."""
    return isinstance(value, dict) and {str(key).partition(".")[0] for key in value} == {"state", "param_groups"}
