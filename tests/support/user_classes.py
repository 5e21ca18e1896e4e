"""Classes of a user's training script, in the forms that pickle treats differently."""

import dataclasses
import enum
from typing import NamedTuple


class Phase(enum.Enum):
    WARMUP = "warmup"


@dataclasses.dataclass
class Settings:
    name: str
    phase: Phase

    @dataclasses.dataclass
    class Nested:
        depth: int


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


class Point(NamedTuple):
    x: int
    y: float


class History(list):
    pass


class Table(dict):
    pass


class KeywordOnly:
    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.size = size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": self.size}

    def __eq__(self, other):
        return self.size == other.size
