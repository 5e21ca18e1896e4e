"""Follows hints as a user does: pasted into a shell, in a folder whose name needs quoting."""

import functools
import re
import subprocess
import sys
from unittest import mock

from ckpt_cli.core import hints
from support.cli import ckpt

AWKWARD = "my $runs"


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


def follows(*makers):
    """Marks a test as running the hints of these functions, given as "file:function", and checks that it meets them."""

    def decorate(test):
        @functools.wraps(test)
        def checked(*args, **kwargs):
            met, real = set(), hints.arguments

            def arguments(*given):
                frame = sys._getframe(1)
                while frame.f_globals is vars(hints) or frame.f_code.co_name.startswith("<"):
                    frame = frame.f_back
                met.add(f"{frame.f_globals['__name__'].rpartition('.')[2]}:{frame.f_code.co_name}")
                return real(*given)

            with mock.patch.object(hints, "arguments", arguments):
                test(*args, **kwargs)
            assert met >= set(makers)

        return checked

    return decorate
