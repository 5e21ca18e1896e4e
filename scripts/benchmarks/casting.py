"""Our casts from fp32 beside the libraries', on one thread. Run as a program, it prints their table."""

import subprocess
import sys
import timeit

from benchmarks.workshop import Workshop

_NUMEL = 1 << 18
_CALLS = 200


def casts(_: Workshop) -> None:
    """The rate of one thread's casts to bf16 and fp16."""
    # In a process of its own, so that torch's memory is not counted against our later children.
    subprocess.run([sys.executable, "-m", __name__], check=True)


def _print_table() -> None:
    import ml_dtypes
    import numpy as np
    import torch

    from ckpt_cli.core.data.casts import cast_into
    from ckpt_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32

    def rate(cast, *arguments) -> str:
        seconds = min(timeit.repeat(lambda: cast(*arguments), number=_CALLS, repeat=7)) / _CALLS
        return f"{4 * _NUMEL / seconds / 1e9:.1f}"

    torch.set_num_threads(1)
    values = torch.randn(_NUMEL) * 0.02
    print("\nGB/s of fp32, on one thread\n\n| To | ckpt | numpy, ml_dtypes | torch |\n|---|--:|--:|--:|")
    for dtype, numpys in ((BFLOAT16, ml_dtypes.bfloat16), (FLOAT16, np.float16)):
        out = torch.empty(_NUMEL, dtype=getattr(torch, dtype.name))
        raw = out.view(torch.uint8).numpy()
        ours = rate(cast_into, values.view(torch.uint8).numpy().data, FLOAT32, raw.data, dtype)
        theirs = rate(np.copyto, raw.view(numpys), values.numpy(), "unsafe")
        print(f"| {dtype} | {ours} | {theirs} | {rate(out.copy_, values)} |", flush=True)


if __name__ == "__main__":
    _print_table()
