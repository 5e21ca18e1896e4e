"""Direct I/O, the page cache, requests in flight, and bytes that must not be fetched twice."""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import tempfile
import threading
import time
import types
import zlib

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from safetensors.torch import load_file, save_file

from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.pieces import Piece, Zeros
from ckpt_cli.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, UINT8
from ckpt_cli.core.errors import DamagedError
from ckpt_cli.core.io import page_cache, system
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.stream import checksums, spool
from ckpt_cli.core.stream.engine import Stream, StreamOptions, windows
from support import corpus, synthetic
from support.cli import ckpt


def files_in(path):
    return [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]


def evict(path):
    for each in files_in(path):
        with open(each, "rb") as file:
            os.fsync(file.fileno())
        page_cache.drop_file(each)


def cached_share(path):
    cached = total = 0
    for each in files_in(path):
        with open(each, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as pages:
            flags = ctypes.create_string_buffer(-(-len(pages) // mmap.PAGESIZE))
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
            assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(pages)), flags) == 0
        cached, total = cached + sum(flag & 1 for flag in flags.raw), total + len(flags)
    return cached / total


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run = tmp_path_factory.mktemp("storage") / "run"
    return run, synthetic.stage_3(run, 2, [9_000_001, 5, 700_001, 3_333, 4_000_003], frozen=(3,), moments=False)


@pytest.fixture
def cold(saved):
    evict(saved[0])
    if cached_share(saved[0]) > 0.1:
        pytest.skip("this file system has no page cache to leave")
    return saved[0]


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def refuse_the_flag(patch):
    patch.setattr(page_cache, "set_direct", lambda *_: False)


def refuse_later_calls(patch):
    """As a mount does that takes the flag, but wants another alignment."""
    for name, real in (("preadv", os.preadv), ("pwrite", os.pwrite)):

        def call(descriptor, content, offset, *flags, real=real):
            if is_direct(descriptor) and offset > 6 << 20:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            return real(descriptor, content, offset, *flags)

        patch.setattr(os, name, call)


@pytest.mark.parametrize("mount", [lambda _: None, refuse_the_flag, refuse_later_calls])
@pytest.mark.parametrize(
    "words",
    [
        ("convert-zero", "RUN", "OUT", "--max-shard-size", "20MB"),
        ("convert-zero", "RUN", "OUT", "--format", "torch", "--dtype", "bf16"),
    ],
)
def test_cold_and_synced_leaves_the_cache_alone_and_gives_the_same_bytes(words, mount, cold, tmp_path, monkeypatch):
    def run(name, *flags):
        ckpt(*({"RUN": cold, "OUT": tmp_path / name}.get(word, word) for word in words), *flags).expect(0)

    with monkeypatch.context() as patch:
        mount(patch)
        run("synced")
    # Opening a file reads its ends through the cache, and the kernel reads ahead from there.
    assert (cached_share(cold) < 0.35, cached_share(tmp_path / "synced") < 0.35) == (True, True)
    run("quick", "--no-fsync")
    assert corpus.snapshot(tmp_path / "synced") == corpus.snapshot(tmp_path / "quick")


def test_nearly_all_bytes_go_direct_and_only_when_cold_or_synced(cold, saved, tmp_path, monkeypatch):
    moved = []
    for name, real in (("preadv", os.preadv), ("pwrite", os.pwrite)):

        def call(descriptor, *rest, name=name, real=real):
            moved.append((name, is_direct(descriptor), count := real(descriptor, *rest)))
            return count

        monkeypatch.setattr(os, name, call)

    def direct_shares(*flags):
        moved.clear()
        ckpt("convert-zero", cold, tmp_path / "m.safetensors", "--force", *flags).expect(0)
        calls = [[each[1:] for each in moved if each[0] == name] for name in ("preadv", "pwrite")]
        return [round(sum(count * direct for direct, count in own) / sum(count for _, count in own)) for own in calls]

    assert direct_shares() == [1, 1]
    corpus.assert_same_bits(load_file(tmp_path / "m.safetensors"), saved[1])
    corpus.snapshot(cold)  # which warms it
    assert direct_shares("--no-fsync") == [0, 0]


def test_a_direct_read_is_checked(cold, tmp_path):
    shard = corpus.only(cold, "*rank_1*optim*")
    corpus.flip_bit(shard, 12 << 20)
    try:
        evict(cold)
        assert ckpt("convert-zero", cold, tmp_path / "m.pt", "--json").expect(2).kinds("error") == ["crc-mismatch"]
    finally:
        corpus.flip_bit(shard, 12 << 20)


@pytest.mark.parametrize("seed", range(20))
def test_windows_cover_everything_once_and_end_on_blocks(seed):
    draw = random.Random(seed)
    parts = [
        Zeros(dtype, draw.choice([0, 1, 7, 5000, 40_001]))
        for dtype in (FLOAT64, FLOAT32, BFLOAT16, UINT8)
        for _ in range(draw.randrange(6))
    ]
    done, offset = [0] * len(parts), 0
    for window in windows(parts, 8192, 4096):
        assert offset % 4096 == 0
        before = offset
        for index, start, stop in window:
            assert done[index] == start < stop
            done[index], offset = stop, offset + (stop - start) * parts[index].dtype.itemsize
        assert 0 < offset - before <= 4 * 8192 + 4096
    assert done == [part.numel for part in parts]


def test_a_mount_without_fallocate_is_not_written_twice(tmp_path, monkeypatch):
    def fallocate(*_):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    monkeypatch.setattr(system, "libc", lambda: types.SimpleNamespace(fallocate=fallocate))
    with open(tmp_path / "file", "wb") as file:
        system.preallocate(file.fileno(), 1 << 24)
    assert ((tmp_path / "file").stat().st_size, (tmp_path / "file").stat().st_blocks) == (1 << 24, 0)


@pytest.mark.parametrize("way", ["once", "in part", "twice"])
@pytest.mark.parametrize("is_corrupt", [False, True])
def test_crumbs_of_an_entry_are_checked_in_little_memory(way, is_corrupt, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_MOST_RANGES", 4)
    content = random.Random(0).randbytes(4000)
    (tmp_path / "file").write_bytes(content[:3010] + bytes([content[3010] ^ is_corrupt]) + content[3011:])
    blob = Blob(Location(str(tmp_path / "file")).open(), 0, 4000, zlib.crc32(content))
    starts = [*range(0, 4000, 200), *range(100, 4000, 200)]
    # With "twice", as many bytes are read as there are, but the corrupt one is not among them.
    starts = [each for each in starts if way == "once" or each != 3000] + [2000] * (way == "twice")

    def read():
        with Stream(StreamOptions(jobs=1, readers=1)) as stream:
            stream.each(lambda reader, at: reader.read((Piece(blob, at, UINT8, 100), 0, 100)), starts, 100)
            assert stream.crc_checker.is_settled == (way == "once" and not is_corrupt)

    if is_corrupt:
        with pytest.raises(DamagedError, match="checksum"):
            read()
    else:
        read()


@pytest.fixture
def store(monkeypatch):
    """`local://` URLs, with a record of each request."""
    seen, lock, real = (
        types.SimpleNamespace(sizes=[], now=0, most=0, delay=0),
        threading.Lock(),
        LocalFileSystem.cat_file,
    )

    def cat_file(*args, **options):
        with lock:
            seen.now += 1
            seen.most = max(seen.most, seen.now)
        time.sleep(seen.delay)
        seen.sizes.append(len(content := real(*args, **options)))
        with lock:
            seen.now -= 1
        return content

    monkeypatch.setattr(LocalFileSystem, "cat_file", cat_file)
    return seen


@pytest.mark.parametrize(("flags", "least", "most"), [((), 8, 64), (("--readers", 3), 3, 3)])
def test_requests_in_flight_are_counted_apart_from_jobs(flags, least, most, saved, store, tmp_path):
    store.delay = 0.1
    ckpt("convert-zero", f"local://{saved[0]}", tmp_path / "m.safetensors", "--jobs", 1, *flags).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "m.safetensors"), saved[1])
    assert least <= store.most <= most


def test_many_small_tensors_take_few_requests(store, tmp_path):
    (tmp_path / "run").mkdir()
    weights = {f"layers.{number}.weight": torch.rand(5, 7) for number in range(1500)}
    optimizer = {"state": {}, "param_groups": [{"lr": 0.1}]}
    torch.save({"model": weights, "global_step": 1, "optimizer": optimizer}, tmp_path / "run" / "restore.pt")
    ckpt("restore", f"local://{tmp_path}/run", "--to", tmp_path / "copy").expect(0)
    assert corpus.snapshot(tmp_path / "copy") == corpus.snapshot(tmp_path / "run")
    ckpt("convert-zero", f"local://{tmp_path}/run", tmp_path / "m.safetensors").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "m.safetensors"), weights)
    assert len(store.sizes) < 80


@pytest.mark.parametrize("has_room", [True, False])
def test_a_transposed_tensor_is_fetched_once(has_room, store, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_BLOCK_NBYTES", 5 << 20)
    if not has_room:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    weights = {"w": torch.rand(100, 50_000).t(), "experts": torch.rand(3, 50, 9000).transpose(1, 2)}
    torch.save(weights, tmp_path / "in.pt")
    ckpt("convert-zero", f"local://{tmp_path}/in.pt", tmp_path / "out.pt").expect(0)
    corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), {name: w.contiguous() for name, w in weights.items()})
    assert not has_room or sum(store.sizes) < 1.3 * (tmp_path / "in.pt").stat().st_size


def test_the_library_reads_a_header_that_is_too_large_to_validate_on_the_way(tmp_path):
    weights = {f'{number}."é\\{"x" * 5000}': torch.full((2, 1), float(number)) for number in range(1000)}
    save_file(weights, tmp_path / "in.safetensors")
    ckpt("convert-zero", tmp_path / "in.safetensors", tmp_path / "out.safetensors").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), weights)
