"""Makes a checkpoint's text safe to show, and finds where a line may break."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from rich.cells import cell_len

# Control characters, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PASTED = r"`[^`]*`|(?<![^ ])(?:--[\w-]+ )?'[^']*'"
_AFTER_DOT = re.compile(r"(?<=[^.]\.)(?=[^.])")  # not inside {0..31}
_LONGEST_WHOLE_NAME = 16


def safe(text: object) -> str:
    """Text from a checkpoint, with whatever a terminal would act on spelled out."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


class Wrapper:
    """Breaks at spaces, and a name that fits no line at its dots. Paths, and what is quoted, stay whole.

    Rich and textwrap cut a long word anywhere, and know nothing of a path that has a space in it.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        """The names in `paths` are recognised in any path that is built from them."""
        spaced = {safe(name) for path in paths for name in path.split("/") if " " in name.strip()}
        names = "".join(f"{re.escape(name)}|" for name in sorted(spaced, key=len, reverse=True))
        self._word = re.compile(f"( *)((?:{_PASTED}|{names}[^ ])+)")

    def narrowest(self, text: str) -> int:
        return max((cell_len(part) for _, word in self._word.findall(text) for part in _parts(word)), default=0)

    def lines(self, text: str, width: int, later_width: int) -> Iterator[str]:
        if cell_len(text) <= width:
            yield text
            return
        line = ""
        for gap, word in self._word.findall(text):
            for part in [word] if cell_len(word) <= (later_width if line else width) else _parts(word):
                if line and cell_len(line + gap + part) > width:
                    yield line
                    line, gap, width = "", "", later_width
                line, gap = line + gap + part, ""
        yield line


def _parts(word: str) -> list[str]:
    is_whole = len(word) <= _LONGEST_WHOLE_NAME or any(mark in word for mark in "/` '")
    return [word] if is_whole else _AFTER_DOT.split(word)
