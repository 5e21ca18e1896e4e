"""Asking about, steering and going round the page cache. Where a system lacks a call, the ordinary path is left."""

from __future__ import annotations

import contextlib
import mmap
import os
from pathlib import Path

from ckpt_cli.core.io import system

BLOCK_NBYTES = max(4096, mmap.PAGESIZE)
"""Direct I/O wants offsets, lengths and addresses to be multiples of it."""
_HUGE_PAGE_NBYTES = 2 << 20
_LOWEST_BIT = bytes(value & 1 for value in range(256))


def aligned_buffer(nbytes: int) -> memoryview:
    """Huge pages, where it fills them, reach a device as one request instead of hundreds of segments."""
    whole = nbytes - nbytes % _HUGE_PAGE_NBYTES
    # Linux aligns a mapping to huge pages only if its length is a multiple of one. Untouched pages cost nothing.
    length = nbytes + -nbytes % _HUGE_PAGE_NBYTES if whole else nbytes
    pages = mmap.mmap(-1, max(length, 1), access=mmap.ACCESS_COPY)
    if whole and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, 0, whole)
    return memoryview(pages)[:nbytes]


def set_direct(descriptor: int, is_direct: bool) -> bool:
    """Whether the file system agreed. One that did may still answer a read or write with EINVAL."""
    if not hasattr(os, "O_DIRECT"):
        return False
    import fcntl

    try:
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT * is_direct)
    except OSError:
        return False
    return True


def is_cached(descriptor: int, offset: int, nbytes: int) -> bool:
    """Whether most of a range that begins on a page is in the cache. True where the system does not tell."""
    import ctypes

    mincore = getattr(system.libc(), "mincore", None)
    if mincore is None:
        return True
    flags = ctypes.create_string_buffer(-(-nbytes // mmap.PAGESIZE))
    try:
        with mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_COPY, offset=offset) as pages:
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
            if mincore(address, ctypes.c_size_t(nbytes), flags):
                return True
        if 2 * flags.raw.translate(_LOWEST_BIT).count(0) > len(flags):
            return False
        # Linux calls all of another user's file cached. A read that may not wait tells the truth, but fetches its page.
        if hasattr(os, "RWF_NOWAIT") and os.fstat(descriptor).st_uid != os.geteuid():
            anywhere = offset + int.from_bytes(os.urandom(4), "little") % nbytes
            os.preadv(descriptor, [bytearray(1)], anywhere, os.RWF_NOWAIT)
    except (OSError, ValueError) as error:
        return not isinstance(error, BlockingIOError)
    return True


def prefetch(descriptor: int, offset: int, nbytes: int) -> None:
    _advise(descriptor, offset, nbytes, "POSIX_FADV_WILLNEED")


def drop(descriptor: int, offset: int, nbytes: int) -> None:
    """Clean pages go. Written ones are sent to the device without waiting, and go at a later call."""
    _advise(descriptor, offset, nbytes, "POSIX_FADV_DONTNEED")


def drop_file(path: Path) -> None:
    """So that the next read of a synced file comes from the device."""
    with open(path, "rb") as file:
        drop(file.fileno(), 0, 0)


def _advise(descriptor: int, offset: int, nbytes: int, advice: str) -> None:
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, nbytes, getattr(os, advice))
