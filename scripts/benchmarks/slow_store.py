"""Runs ckpt with `slow:///path` URLs: local files, at 30 ms and 50 MB/s for each of any number of requests."""

import os
import time

import fsspec

from ckpt_cli.__main__ import main

_LATENCY_S, _BYTES_PER_S = 0.03, 50e6


class SlowStore(fsspec.AbstractFileSystem):
    protocol, root_marker = "slow", "/"
    _disk = fsspec.filesystem("file")

    def info(self, path: str, **_: object) -> dict[str, object]:
        time.sleep(_LATENCY_S)
        return self._disk.info(path)

    def ls(self, path: str, detail: bool = True, **_: object) -> list[object]:
        time.sleep(_LATENCY_S)
        return self._disk.ls(path, detail)

    def cat_file(self, path: str, start: int = 0, end: int = 0, **_: object) -> bytes:
        time.sleep(_LATENCY_S + (end - start) / _BYTES_PER_S)
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)


fsspec.register_implementation("slow", SlowStore)
main()
