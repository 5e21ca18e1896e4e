"""Numbers as messages spell them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from ckpt_cli.core.errors import CkptError

_UNITS = ("B", "KB", "MB", "GB", "TB", "PB")
_PREFIXES = "kmgtp"
_SIZE = re.compile(rf"(\d*\.?\d+(?:e\+?\d+)?)\s*(?:([{_PREFIXES}])(i)?)?b?")


def size_text(nbytes: float) -> str:
    power = 0
    while nbytes >= 999.5 and power < len(_UNITS) - 1:
        nbytes /= 1000
        power += 1
    return f"{nbytes:.3g} {_UNITS[power]}"


def parse_size(text: str) -> int:
    """Bytes in "5GB", "500 MiB" or "1024"."""
    if match := _SIZE.fullmatch(text.strip().lower()):
        number, prefix, is_binary = match.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        nbytes: float = float(number) * (1024 if is_binary else 1000) ** power
        if 1 <= nbytes < math.inf:
            return round(nbytes)
    raise CkptError("usage", f"'{text}' is not a size", hint="Write it like 5GB, 500MB or 2GiB.")


def by_numbers(name: str) -> list[str | int]:
    """A sort key that puts step 9 before step 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,99})", name))]


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def share_text(share: float) -> str:
    """Only all is 100%, and only none is 0%: a gate must not look passed through rounding."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def shape_text(shape: Sequence[int]) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"


def ranges_text(numbers: Iterable[int], dash: str = "-", comma: str = ", ") -> str:
    """0, 1, 2, 5 becomes "0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return comma.join(str(first) if first == last else f"{first}{dash}{last}" for first, last in runs)


def ranks_text(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {ranges_text(ranks)}"
