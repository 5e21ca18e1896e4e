"""Which stretches of its local inputs a stream found outside the page cache, so that it can leave them outside."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io import page_cache
from ckpt_cli.core.io.location import Descriptors, File

_STRETCH_NBYTES = 8 << 20
_LEAST_JUDGED_NBYTES = 1 << 20
# Each file is read in several places at once, such as its weights and their two moments.
_BORROWED_PER_FILE, _LEAST_BORROWED = 4, 32
_UNKNOWN, _WARM, _COLD = range(3)


class ColdStretches:
    def __init__(self, spares_cache: bool) -> None:
        self.spares_cache = spares_cache
        self._states: dict[File, bytearray] = {}
        self._borrowed: OrderedDict[tuple[File, int], None] = OrderedDict()
        self._lock = threading.Lock()

    def is_cold(self, file: File, offset: int, descriptors: Descriptors) -> bool:
        """As it was when first asked, since our own reads may have warmed it."""
        if file.nbytes < _LEAST_JUDGED_NBYTES:
            return False
        states = self._states.get(file) or self._states.setdefault(file, bytearray(1 + file.nbytes // _STRETCH_NBYTES))
        stretch = offset // _STRETCH_NBYTES
        if states[stretch] == _UNKNOWN:
            try:
                is_cached = page_cache.is_cached(descriptors.get(file), *_range(file, stretch))
            except OSError:
                return False  # the read itself retries, and reports
            states[stretch] = _WARM if is_cached else _COLD
        return states[stretch] == _COLD

    def borrow(self, file: File, start: int, stop: int, reads_ahead: bool, descriptors: Descriptors) -> None:
        """A cold range is about to be read through the cache. The stretches that were used longest ago are dropped."""
        first, last = start // _STRETCH_NBYTES, (stop - 1) // _STRETCH_NBYTES
        ahead = last + 1 if reads_ahead and (last + 1) * _STRETCH_NBYTES < file.nbytes else last
        for stretch in range(first, ahead + 1):
            if self.is_cold(file, stretch * _STRETCH_NBYTES, descriptors):
                with self._lock:
                    is_new = self._borrowed.pop((file, stretch), True)
                    self._borrowed[file, stretch] = None
                if is_new and stretch > last:
                    with contextlib.suppress(OSError):
                        page_cache.prefetch(descriptors.get(file), *_range(file, stretch))
        self.give_back(descriptors, keep=_LEAST_BORROWED + _BORROWED_PER_FILE * len(self._states))

    def give_back(self, descriptors: Descriptors, keep: int = 0) -> None:
        with self._lock:
            oldest = [self._borrowed.popitem(last=False)[0] for _ in range(len(self._borrowed) - keep)]
        for file, stretch in oldest if self.spares_cache else ():
            with contextlib.suppress(OSError, CkptError):
                page_cache.drop(descriptors.get(file), *_range(file, stretch))


def _range(file: File, stretch: int) -> tuple[int, int]:
    return stretch * _STRETCH_NBYTES, min(_STRETCH_NBYTES, file.nbytes - stretch * _STRETCH_NBYTES)
