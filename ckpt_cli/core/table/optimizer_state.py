"""Tells an optimizer's state from weights, in nested dicts that are saved or live.

Structure decides. A key's name only raises a doubt: alone, it never rules out weights or lets anything be deleted.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor, descendants

_MOMENTS = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "exp_inf"}
# These match `optimG`, but neither `optimized_model` nor `opt_125m`, since OPT is also a family of models.
_OPTIMIZER_WORDS = r"optimi[sz]er|optims?(?![a-z]{2})|optim(?=state)|opt(?![a-z]|.?model|.?\d+[mb])"
_OPTIMIZER_NAME = re.compile(rf"(?<![a-z])({_OPTIMIZER_WORDS})")
_STATE_NAME = re.compile(rf"(?<![a-z])({_OPTIMIZER_WORDS}|schedul|scaler|rng|random)")


def is_optimizer(value: Any) -> bool:
    """Whether it has the state dict of a torch optimizer among its own keys."""
    return isinstance(value, Mapping) and "param_groups" in _first_parts(value)


def is_only_optimizer(value: Any) -> bool:
    """Whether it has nothing else. A wrapper may keep averaged weights beside the optimizer's keys."""
    return isinstance(value, Mapping) and _first_parts(value) == {"state", "param_groups"}


def are_moments(names: Iterable[Any]) -> bool:
    return all(str(name).rpartition(".")[2] in _MOMENTS for name in names)


def is_moment(key: Any) -> bool:
    return str(key).rpartition(".")[2] in _MOMENTS - {"step"}


def state_tensors(root: Any) -> Iterator[TorchTensor]:
    """The floating tensors that the optimizers among these nodes keep for their parameters.

    Sharding optimizers save theirs without torch's `state` around them, and there the moments' names show them.
    """
    held = []
    for holder in (node for node in descendants(root) if isinstance(node, dict)):
        has_state = is_optimizer(holder)
        for key, value in holder.items():
            if is_moment(key) or (has_state and str(key).partition(".")[0] == "state"):
                held.append(value)
    return (node for node in descendants(held) if isinstance(node, TorchTensor) and node.dtype.is_floating)


def is_named_as_optimizer(key: Any) -> bool:
    return bool(_OPTIMIZER_NAME.search(str(key).lower()))


def is_named_as_training_state(key: Any) -> bool:
    """As an optimizer, a scheduler, a loss scaler or a random generator."""
    return bool(_STATE_NAME.search(str(key).lower()))


def _first_parts(holder: Mapping[Any, Any]) -> set[str]:
    """A distributed checkpoint may have an optimizer flattened, with keys such as `state.NAME.exp_avg`."""
    return {str(key).partition(".")[0] for key in holder}
