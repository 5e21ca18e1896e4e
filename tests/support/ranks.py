"""Runs a function on several CPU ranks of real DeepSpeed.

Ranks are forked from a server that has imported DeepSpeed once, so each run starts in well under a second.
The function must be importable by name: put it in a module of `tests/support`, not in a test file.
"""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
from pathlib import Path

_TIMEOUT_S = 600  # the first run compiles one of DeepSpeed's C++ ops
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["support.warm_deepspeed"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(function, args, rank, world_size, port, folder, scratch):
    log = os.open(Path(scratch) / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(folder)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), CROSS_RANK="0", CROSS_SIZE="1")
    os.environ.update(WORLD_SIZE=str(world_size), RANK=str(rank), LOCAL_RANK=str(rank))
    import deepspeed
    import torch

    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    (Path(scratch) / f"{rank}.pickle").write_bytes(pickle.dumps(function(*args)))
    sys.stdout.flush()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


class RanksFailedError(AssertionError):
    pass


def run_ranks(function, *args, world_size=2, folder):
    """Each rank's result of `function(*args)`, run inside `folder`. Raises with the log if any rank fails."""
    with tempfile.TemporaryDirectory() as scratch:
        common = (world_size, free_port(), str(folder), scratch)
        processes = [
            _context.Process(target=_rank_main, args=(function, args, rank, *common)) for rank in range(world_size)
        ]
        deadline = time.monotonic() + _TIMEOUT_S
        try:
            for process in processes:
                process.start()
            while any(process.exitcode != 0 for process in processes):
                if any(process.exitcode for process in processes) or time.monotonic() > deadline:
                    log = Path(scratch) / "log"
                    raise RanksFailedError(log.read_text()[-6000:] if log.exists() else "no rank started")
                time.sleep(0.02)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [pickle.loads((Path(scratch) / f"{rank}.pickle").read_bytes()) for rank in range(world_size)]
