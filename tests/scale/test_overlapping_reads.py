"""Windows of quantized outputs share blocks. Their sources' CRCs are checked all the same, and in one pass."""

import random
import zlib

import numpy as np
import pytest

from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.decoded import BlockGrid
from ckpt_cli.core.data.encoded import Fp8Codes, Fp8Matrix
from ckpt_cli.core.data.ggml import Q8Blocks
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import DamagedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.stream import checksums
from ckpt_cli.core.stream.checksums import CrcChecker
from ckpt_cli.core.stream.engine import Stream, StreamOptions

CONTENT = np.random.default_rng(0).standard_normal(64 * 64, np.float32).tobytes()
CODERS = {"q8_0": Q8Blocks, "fp8": lambda data: Fp8Codes(Fp8Matrix(data, BlockGrid(64, 64, 16, 16)))}


def blob_of(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    return Blob(Location(str(tmp_path / "file")).open(), 0, len(content), zlib.crc32(CONTENT))


def read_shuffled(coder, blob, stream, skipped=(), step=300, seed=0):
    data = CODERS[coder](Piece(blob, 0, FLOAT32, blob.nbytes // 4))
    starts = [each for each in range(0, data.numel, step) if each not in skipped]
    random.Random(seed).shuffle(starts)
    stream.each(lambda reader, at: reader.read((data, at, min(at + step, data.numel))), starts, step)


@pytest.mark.parametrize("coder", CODERS)
@pytest.mark.parametrize("jobs", [1, 3])
@pytest.mark.parametrize("step", [300, 1100])
@pytest.mark.parametrize("seed", range(4))
def test_nothing_is_left_to_read_again(coder, jobs, step, seed, tmp_path):
    with Stream(StreamOptions(jobs=jobs)) as stream:
        read_shuffled(coder, blob_of(CONTENT, tmp_path), stream, step=step, seed=seed)
        assert stream.crc_checker.is_settled


@pytest.mark.parametrize("coder", CODERS)
@pytest.mark.parametrize("skipped", [(), range(2000)])
def test_damage_anywhere_is_found(coder, skipped, tmp_path):
    for at in range(0, len(CONTENT), 256):
        blob = blob_of(CONTENT[:at] + bytes([CONTENT[at] ^ 1]) + CONTENT[at + 1 :], tmp_path)
        with pytest.raises(DamagedError, match="checksum"), Stream(StreamOptions(jobs=1, readers=1)) as stream:
            read_shuffled(coder, blob, stream, skipped)


@pytest.mark.parametrize("coder", CODERS)
def test_claims_that_were_forgotten_leave_no_byte_unchecked(coder, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_MOST_CLAIMS", 1)
    with Stream(StreamOptions(jobs=1, readers=1)) as stream:
        read_shuffled(coder, blob_of(CONTENT, tmp_path), stream)
    test_damage_anywhere_is_found(coder, (), tmp_path)


@pytest.mark.parametrize("seed", range(10))
def test_each_byte_is_claimed_once(seed, tmp_path):
    draw, checker, blob = random.Random(seed), CrcChecker(), blob_of(CONTENT, tmp_path)
    asked, given = set(), []
    for _ in range(30):
        start = draw.randrange(200)
        stop = start + draw.randrange(1, 30)
        asked.update(range(start, stop))
        given += [at for part in checker.claim(blob, start, stop) for at in range(*part)]
        assert sorted(given) == sorted(asked)
