"""Read one pickle, by our reader or by Python's C unpickler behind an inert `find_class`, and print how that ended."""

import gc
import io
import pickle
import pickletools
import resource
import sys
import time
from functools import cache, partial
from pathlib import Path

from ckpt_cli.core import dtypes
from ckpt_cli.core.containers.nodes import Global, Storage
from ckpt_cli.core.containers.phrases import torch_phrases
from ckpt_cli.core.containers.rebuild import call
from ckpt_cli.core.containers.unpickle import unpickle_whole
from ckpt_cli.core.data.pieces import Zeros
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.layouts.dcp.records import record_phrases

MOST_CPU_SECONDS = 20
MOST_NBYTES = 3 << 30


def storage_of(reference: tuple) -> Storage:
    return Storage(Zeros(dtypes.FLOAT32, reference[4]), reference[2])


@cache
def stand_in(module: str, name: str) -> object:
    if module == "collections":
        return type(name, (dict,), {})
    if module == "torch._utils" or (module, name) == ("torch", "Size"):
        return partial(lambda maker, *args: call(maker, args), Global(module, name))
    members = {"__init__": lambda *_: None}
    return type(name, (), members | ({"__setstate__": lambda *_: None} if name == "TensorProperties" else {}))


class Inert(pickle.Unpickler):
    find_class = staticmethod(stand_in)
    persistent_load = staticmethod(storage_of)


def ours(data: bytes) -> object:
    def phrases(*args: object) -> dict:
        return {**torch_phrases(storage_of, *args), **record_phrases(*args)}

    return unpickle_whole(data, "it", storage_of, scale=64 if b"Metadata" in data[:200] else 1, phrases=phrases)


READERS = {
    "ours": ours,
    "c": lambda data: Inert(io.BytesIO(data)).load(),
    "scan": lambda data: sum(1 for _ in pickletools.genops(data)),
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_AS, (MOST_NBYTES, MOST_NBYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.disable()
    content, started = Path(sys.argv[2]).read_bytes(), time.process_time()
    try:
        value, ending = READERS[sys.argv[1]](content), "read"
    except CkptError as error:
        ending = f"refused as `{error.kind}`"
    # `ru_maxrss` would begin at the size of the process that started this one.
    peak_mib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10
    print(f"{ending}, {time.process_time() - started:.2f} s, {peak_mib:,} MiB")
