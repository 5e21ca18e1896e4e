"""Commands and flags inside messages. Each is made here, so that it can be pasted into a shell as it stands."""

from __future__ import annotations

import shlex


def command(name: str, *words: object) -> str:
    """`ckpt NAME WORDS...` between backticks. Each caller needs a test marked `@follows` that runs it."""
    return f"`ckpt {name} {arguments(*words)}`"


def arguments(*words: object) -> str:
    """Flags and their values, quoted for a POSIX shell. Pass a path as its `Location`, not as text."""
    return shlex.join(map(_word, words))


def _word(word: object) -> str:
    text = str(word)
    return f"./{text}" if text.startswith("-") and not isinstance(word, str) else text
