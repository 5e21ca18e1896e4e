"""Decisions that all ranks make together, so that none goes on alone and none waits for ever."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from ckpt_cli.live.tensors import import_torch

T = TypeVar("T")


def rank_and_size() -> tuple[int, int]:
    distributed = import_torch("Training").distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


def on_every_rank(action: Callable[[], T]) -> list[T]:
    """Each rank's result. If any rank raises, all do."""
    _, size = rank_and_size()
    if size == 1:
        return [action()]
    result, failure = None, None
    try:
        result = action()
    except Exception as error:
        failure = error
    outcomes: list[Any] = [None] * size
    import_torch("Training").distributed.all_gather_object(outcomes, (result, failure and _portable(failure)))
    if failure is not None:
        raise failure
    for _, other in outcomes:
        if other is not None:
            raise other
    return [each for each, _ in outcomes]


def each_for_itself(action: Callable[[], T]) -> T:
    """This rank's result, which is not sent to the others. If any rank raises, all do."""
    own: list[T] = []
    on_every_rank(lambda: own.append(action()))
    return own[0]


def on_first_rank(action: Callable[[], T]) -> T:
    """Rank 0's result, or its exception, on every rank."""
    rank, _ = rank_and_size()
    results: list[Any] = on_every_rank(action if rank == 0 else lambda: None)
    first: T = results[0]
    return first


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"rank {rank_and_size()[0]} failed with {type(error).__name__}: {error}")
    return error
