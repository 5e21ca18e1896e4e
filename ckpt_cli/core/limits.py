"""Bounds on what a file may ask of us. They are far above real checkpoints; docs/limits.md lists them."""

from __future__ import annotations

import os

from ckpt_cli.core.errors import UnsupportedError

_SCALE_VARIABLE = "CKPT_LIMIT_SCALE"
_scale_text = os.environ.get(_SCALE_VARIABLE, "")
_SCALE = max(1, int(_scale_text)) if _scale_text.isdecimal() else 1

PICKLE_NBYTES = _SCALE * 128 * 2**20
PICKLE_OPERATIONS = _SCALE * 10_000_000
PICKLE_EXPANSION = _SCALE * 50_000_000
HEADER_NBYTES = _SCALE * 64 * 2**20
TEXT_NBYTES = _SCALE * 64 * 2**20
JSON_VALUES = _SCALE * 5_000_000
TENSOR_COUNT = _SCALE * 500_000
RANK_COUNT = _SCALE * 1_000_000
BROADCAST_NUMEL = _SCALE * 2**31
# A distributed checkpoint's `.metadata` lists every rank's chunks. Its limits on a pickle's counts are multiplied by a
# step for every so many data files, and for every so many bytes in them.
DCP_FILES_A_STEP = 16
DCP_DATA_NBYTES_A_STEP = 2**30
DCP_MOST_STEPS = 64
# Real metadata of this size has a little less than PICKLE_OPERATIONS, so its size refuses it before it is parsed.
DCP_METADATA_NBYTES_A_STEP = _SCALE * 24 * 2**20
# These two follow from Python's stack and numpy's arrays, so they do not scale.
NESTING = 200
DIMENSIONS = 32


def exceeded(what: str, limit: int, path: object) -> UnsupportedError:
    return UnsupportedError(
        "limit",
        f"{what} is past the limit of {limit:,}",
        path,
        "The file is probably corrupt or hostile. If it is real, "
        f"{_SCALE_VARIABLE}=10 raises the limits on sizes and counts tenfold.",
    )


def enforce(found: int, limit: int, what: str, path: object) -> None:
    if found > limit:
        raise exceeded(f"{what} ({found:,})", limit, path)
