"""The numbers in the name of a save: its step, its epoch, and whatever else a training loop put there."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

# The digits of `f1`, `top5` and `rouge2=` belong to a metric's name.
_FIELD = re.compile(r"((?:f1(?!\d)|top[15](?!\d)|\d+(?==)|\D)*)(\d+(?:\.\d+)?(?:e-\d+)?|$)")
_MOST_DIGITS = 18
_SEPARATORS = ("-", "_", "=")
_STEP_WORDS = ("step", "iter", "checkpoint", "ckpt")


class Field(NamedTuple):
    """A number in a name, and the text since the number before it."""

    label: str
    number: str
    """Empty in the last field, which holds the rest of the name."""

    @property
    def word(self) -> str:
        """The label without the sign that parts it from the number."""
        return self.label[:-1] if self.label.endswith(_SEPARATORS) else self.label

    @property
    def whole_part(self) -> int:
        return int(self.number.partition(".")[0].partition("e")[0][:_MOST_DIGITS])


@lru_cache(maxsize=4096)
def fields_of(name: str) -> tuple[Field, ...]:
    return tuple(Field(*match) for match in _FIELD.findall(name))


def numbered(name: str) -> Field | None:
    """The one field of a name that is a label and a whole number, such as `checkpoint-10`."""
    first = fields_of(name)[0]
    is_whole_number = first.number.isdecimal() and len(first.number) <= _MOST_DIGITS
    return first if is_whole_number and first.label + first.number == name else None


def number_after(name: str, *labels: str) -> int | None:
    """The N of a name that is one of `labels` and N."""
    field = numbered(name)
    return field.whole_part if field and field.label in labels else None


def numbers_in(name: str) -> list[int]:
    return [field.whole_part for field in fields_of(name) if field.number]


def without_numbers(name: str) -> str:
    """The same for all names of one series: `model_*.pt`."""
    pattern = "".join(f"{field.label}*" if field.number else field.label for field in fields_of(name))
    return "".join("*" if letter.isdecimal() else letter for letter in pattern)


def step_in_name(*names: str) -> int | None:
    """That of the first name which has one."""
    fields = (field for name in names for field in fields_of(name) if field.number)
    return next((field.whole_part for field in fields if field.word.endswith(_STEP_WORDS)), None)


def epoch_in_name(name: str) -> int | None:
    for field in fields_of(name.lower()):
        before = field.word.removesuffix("epoch")
        if field.number and before != field.word and not before[-1:].isalpha():
            return field.whole_part
    return None
