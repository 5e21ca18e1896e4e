"""Kills a command, or fills its disk, at its n-th file operation."""

import errno
import itertools
import os

import pytest

from ckpt_cli.core.io import system
from support.cli import ckpt

OPERATIONS = ("replace", "link", "unlink", "mkdir", "rmdir", "pwrite", "fsync", "preallocate")


def at_operation(patch, number, act, names=OPERATIONS):
    """Call `act` in place of the file operation with that number. The list holds True once that has happened."""
    counter, reached = itertools.count(), []
    for name in names:
        module = system if name == "preallocate" else os
        real = getattr(module, name)

        def wrapped(*args, real=real, **kwargs):
            if next(counter) == number:
                reached.append(True)
                act()
            return real(*args, **kwargs)

        patch.setattr(module, name, wrapped)
    return reached


def killed_at(number, *args):
    """Whether the command got as far as that operation, where it dies with no chance to clean up."""
    child = os.fork()
    if not child:
        at_operation(pytest.MonkeyPatch(), number, lambda: os._exit(9))
        os._exit(ckpt(*args).code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


def disk_full_at(number, *args):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        reached = at_operation(patch, number, fail, set(OPERATIONS) - {"unlink", "rmdir"})
        result = ckpt(*args, "--json")
    assert result.code == 0 or result.expect(2).kinds("error") == ["disk-full"]
    return bool(reached)
