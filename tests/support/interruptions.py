"""Kills a function at its n-th file operation, with no chance to clean up."""

import builtins
import os
import traceback
import warnings

_OPERATIONS = ("open", "mkdir", "rename", "replace", "link", "unlink", "rmdir", "fsync", "pwrite")
_KILLED, _FAILED = 77, 78
_SHORT_WRITE_NBYTES = 48  # torch writes each zip header in several crumbs


class _File:
    """Dies half-way through a write."""

    def __init__(self, file, tick):
        self._file, self._tick = file, tick

    def write(self, content):
        if len(content) < _SHORT_WRITE_NBYTES:
            return self._file.write(content)
        half = len(content) // 2
        self._file.write(content[:half])
        self._file.flush()
        self._tick()
        return half + self._file.write(content[half:])

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()


def killed_at(number, function):
    """Runs `function` in a fork. False if it ended before making that many operations."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
        child = os.fork()
    if child == 0:
        try:
            _arm(number)
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(_FAILED)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, _KILLED)
    return code == _KILLED


def _arm(number):
    left = [number]

    def tick():
        left[0] -= 1
        if left[0] < 0:
            os._exit(_KILLED)

    def counted(name, real):
        def operation(*args, **options):
            if name != "open" or args[1] & (os.O_WRONLY | os.O_RDWR):
                tick()
            return real(*args, **options)

        return operation

    for name in _OPERATIONS:
        setattr(os, name, counted(name, getattr(os, name)))
    real_open = builtins.open

    def opening(path, mode="r", *args, **options):
        if "w" not in mode:
            return real_open(path, mode, *args, **options)
        tick()
        return _File(real_open(path, mode, *args, **options), tick)

    builtins.open = opening
