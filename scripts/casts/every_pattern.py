"""Casts every float32 bit pattern to bf16, fp16 and FP8, and every pattern of those back, and compares with torch.

A NaN must stay a NaN; its payload may differ. FP8 is compared after clamping to 448, and without NaN, which its scales
carry. Q8_0's rounding is compared with ggml's for every float32 that rounds to a code.
"""

import argparse
import sys
from collections import Counter

import numkong
import numpy as np
import torch

from ckpt_cli.core.data.casts import cast_into
from ckpt_cli.core.data.ggml_kernels import round_to_codes
from ckpt_cli.core.data.kernels import narrow
from ckpt_cli.core.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32

STEP = 1 << 16


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


def differences(ours: torch.Tensor, theirs: torch.Tensor) -> int:
    one, other = (np.frombuffer(bytes_of(each), f"u{each.itemsize}") for each in (ours, theirs))
    differ = one != other
    if differ.any():
        differ &= ~(ours.float().isnan() & theirs.float().isnan()).numpy()
    return np.count_nonzero(differ)


def narrowing(first: int):
    """Yields the name of each check, with how many of the patterns from `first` on it tried, and how many differ."""
    floats = (np.arange(STEP, dtype=np.uint32) + np.uint32(first)).view(np.float32)
    values = torch.from_numpy(floats)
    for dtype in (BFLOAT16, FLOAT16):
        theirs = values.to(getattr(torch, dtype.name))
        ours = torch.empty_like(theirs)
        is_said_finite = cast_into(bytes_of(values), FLOAT32, bytes_of(ours), dtype)
        is_wrongly_said = is_said_finite and not theirs.isfinite().all()
        yield f"float32 to {dtype}", STEP, STEP if is_wrongly_said else differences(ours, theirs)

    numbers = floats[~np.isnan(floats)]
    if len(numbers):
        codes = np.empty(len(numbers), np.uint8)
        narrow(numbers, codes, FLOAT8_E4M3)
        theirs = torch.from_numpy(numbers).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        yield f"float32 to {FLOAT8_E4M3}", len(numbers), np.count_nonzero(codes != theirs)

    small = numbers[np.abs(numbers) < 127.5]
    if len(small):
        wide = small.astype(np.float64)
        rounded = np.trunc(wide + np.copysign(0.5, wide))  # C's roundf
        yield "float32 to Q8_0's codes", len(small), np.count_nonzero(round_to_codes(small) != rounded)


def widening():
    for dtype in (BFLOAT16, FLOAT16, FLOAT8_E4M3):
        patterns = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(np.uint8)
        values = torch.from_numpy(patterns).view(getattr(torch, dtype.name))
        ours = torch.empty(len(values))
        cast_into(bytes_of(values), dtype, bytes_of(ours), FLOAT32)
        yield f"{dtype} to float32", len(values), differences(ours, values.float())


def use_only(kernels: list[str]) -> None:
    present = [name for name, is_present in numkong.get_capabilities().items() if is_present]
    if unknown := set(kernels) - set(present):
        sys.exit(f"this processor has {', '.join(present)}, and not {', '.join(sorted(unknown))}")
    for name in set(present) - {"serial", *kernels}:
        numkong.disable_capability(name)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/check-casts", description=__doc__)
    parser.add_argument("--kernels", nargs="+", metavar="NAME", help="only these of numkong's: haswell, serial, ...")
    args = parser.parse_args()
    if args.kernels:
        use_only(args.kernels)
    torch.set_num_threads(1)
    tried, wrong = Counter(), Counter()
    for checks in (widening(), *map(narrowing, range(0, 1 << 32, STEP))):
        for name, count, differing in checks:
            tried[name] += count
            wrong[name] += differing
    print("| Cast | Patterns | Different |\n|---|--:|--:|")
    for name, count in tried.items():
        print(f"| {name} | {count:,} | {wrong[name]:,} |")
    sys.exit(1 if wrong.total() else 0)


main()
