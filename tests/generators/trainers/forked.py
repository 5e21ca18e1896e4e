"""What the generators of this folder share: CPU ranks, and the folder of a case."""

import multiprocessing
import os
import shutil
import sys
import tempfile
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
import torch.distributed as dist

CASES = Path(os.environ.get("CASES") or Path(__file__).resolve().parents[2] / "corpus" / "trainers")


def stand_in_for(*packages):
    """For those that a trainer imports for GPUs, data sets or logging, and that a save never calls."""

    class Finder:
        def find_spec(self, name, *_):
            return ModuleSpec(name, self, is_package=True) if name.startswith(packages) else None

        def create_module(self, spec):
            return MagicMock(__path__=[], __spec__=spec, __version__="0")

        def exec_module(self, module):
            pass

    sys.meta_path.insert(0, Finder())


def make(cases, rank_main):
    """Runs `rank_main(case)` on each rank of the cases that the command line names, or of all, in the case's folder."""
    for name in sys.argv[1:] or cases:
        shutil.rmtree(CASES / name, ignore_errors=True)
        (CASES / name).mkdir(parents=True)
        os.chdir(CASES / name)
        with tempfile.TemporaryDirectory() as scratch:
            fork, case = multiprocessing.get_context("fork"), cases[name]
            ranks = [fork.Process(target=_rank, args=(rank, case, scratch, rank_main)) for rank in range(case.ranks)]
            for each in ranks:
                each.start()
            for each in ranks:
                each.join(90 if all(not other.exitcode for other in ranks) else 1)
                each.kill()
        print(name, "FAILED" if any(each.exitcode != 0 for each in ranks) else "made", flush=True)


def _rank(rank, case, scratch, rank_main):
    as_rank(rank, case.ranks, scratch, lambda: rank_main(case))


def as_rank(rank, world_size, scratch, work):
    """Ends the process."""
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=world_size)
    try:
        work()
        dist.barrier()
        code = 0
    except Exception:
        traceback.print_exc()
        code = 1
    for helper in multiprocessing.active_children():
        helper.kill()
    os._exit(code)
