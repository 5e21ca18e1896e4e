"""Follows hints as a user does: pasted into a shell, in a folder whose name needs quoting."""

import re
import subprocess

import pytest

from support.cli import ckpt

AWKWARD = "my $runs"
follows = pytest.mark.follows  # see plugins/followed_hints.py


def words(text):
    """What a shell makes of `text`."""
    done = subprocess.run(["sh", "-c", f"printf '%s\\0' {text}"], capture_output=True, text=True, check=True)
    return done.stdout.split("\0")[:-1]


def pasted(text, *more, **blanks):
    """Runs the one command in `text`. `blanks` are the values of placeholders such as OUT."""
    (command,) = set(re.findall(r"`ckpt (.*?)`", text))
    return ckpt(*(blanks.get(word, word) for word in words(command)), *more)


def flag_in(text, flag):
    """The first `flag` in `text` that has a value, with that value."""
    return words(re.search(rf"{flag} ('[^']*'|[\w./=-]*\w)", text)[0])
