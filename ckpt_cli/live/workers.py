"""`--distributed`: the workers that torchrun started, joined over gloo."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from ckpt_cli.core.errors import CkptError, missing_extra

T = TypeVar("T")

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_HEARTBEAT_S = 0.2
_JOIN_TIMEOUT = timedelta(minutes=10)
_SILENCE_TIMEOUT = timedelta(minutes=2)
_LEAVING_TIMEOUT_S = 5.0


class _Stopped(CkptError):
    """This worker gave up because another failed."""


class GlooWorkers:
    """A step may take hours, so no collective waits for one. Workers exchange a heartbeat while they work,
    which shows within moments that one has died, and within minutes that its machine has gone silent.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._group = torch.distributed.new_group(backend="gloo", timeout=_SILENCE_TIMEOUT)
        self.rank: int = torch.distributed.get_rank()
        self.size: int = torch.distributed.get_world_size()
        self._has_failure = threading.Event()
        self._is_leaving = threading.Event()
        self._heartbeat: threading.Thread | None = None
        self._lost: str | None = None  # not the exception, whose frames would keep the group alive

    def check(self) -> None:
        if self._has_failure.is_set():
            raise _Stopped("worker-failed", "another worker failed")

    def together(self, step: Callable[[], T]) -> list[T]:
        is_done = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, args=(is_done,), daemon=True)
        self._heartbeat.start()
        result: T | None = None
        failure: CkptError | None = None
        try:
            result = step()
        except CkptError as error:  # anything else ends this process, which the others notice
            failure = error
            self._has_failure.set()
        is_done.set()
        self._heartbeat.join()
        outcomes: list[Any] = [None] * self.size
        if self._lost is None:
            try:
                self._torch.distributed.all_gather_object(outcomes, (result, failure), group=self._group)
            except RuntimeError as error:
                self._lost = str(error)
        if self._lost is not None:
            hint = "Nothing was published. See the log of the worker that died."
            raise CkptError("worker-lost", "lost contact with another worker", hint=hint) from OSError(self._lost)
        causes = [error for _, error in outcomes if error is not None and not isinstance(error, _Stopped)]
        if causes:
            raise type(causes[0]).of(list(dict.fromkeys(each for error in causes for each in error.problems)))
        return [result for result, _ in outcomes]

    def leave(self) -> None:
        """End gloo's threads. One that still wants the GIL while Python exits would abort the process."""
        self._is_leaving.set()
        if self._heartbeat is not None and self._heartbeat.is_alive():
            self._heartbeat.join(_LEAVING_TIMEOUT_S)
        with suppress(RuntimeError):
            self._torch.distributed.destroy_process_group()
        self._group = None  # its threads end with the last reference

    def _beat(self, is_done: threading.Event) -> None:
        busy = self.size
        try:
            while busy:
                is_done.wait(_HEARTBEAT_S)
                if self._is_leaving.is_set():
                    return
                flags = self._torch.tensor([int(not is_done.is_set()), int(self._has_failure.is_set())])
                self._torch.distributed.all_reduce(flags, group=self._group)
                busy, failed = flags.tolist()
                if failed:
                    self._has_failure.set()
        except RuntimeError as error:
            self._lost = str(error)
            self._has_failure.set()


@contextmanager
def torchrun_workers() -> Iterator[GlooWorkers]:
    if unset := [name for name in _VARIABLES if name not in os.environ]:
        hint = "Start it as: torchrun --nproc-per-node N -m ckpt_cli convert-zero SRC OUT --distributed"
        raise CkptError("usage", f"--distributed needs torchrun, and {', '.join(unset)} are not set", hint=hint)
    try:
        import torch
        import torch.distributed
    except ImportError as error:
        raise missing_extra("torch", "--distributed") from error
    try:
        torch.distributed.init_process_group("gloo", timeout=_JOIN_TIMEOUT)
        workers = GlooWorkers(torch)
    except (RuntimeError, ValueError) as error:
        raise CkptError("worker-lost", f"could not join the other workers: {error}") from error
    try:
        yield workers
    finally:
        workers.leave()
