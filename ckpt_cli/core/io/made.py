"""A small file that is on no disk, such as a config that was worked out from another file."""

from __future__ import annotations

from dataclasses import dataclass

from ckpt_cli.core.io.location import Descriptors, File, Listed, Location


@dataclass(frozen=True)
class Made(Location):
    """`path` is that of the file that it was made from, for messages."""

    content: bytes

    def describe(self) -> Listed:
        return Listed(False, len(self.content))

    def open(self) -> File:
        return _MadeFile(self, len(self.content), self.content)


class _MadeFile(File):
    __slots__ = ()

    def read_into(self, offset: int, out: memoryview, descriptors: Descriptors) -> None:
        assert isinstance(self.location, Made)
        out[:] = self.location.content[offset : offset + len(out)]
