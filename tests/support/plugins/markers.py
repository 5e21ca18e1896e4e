"""Marks each test `live` or `slow` by the helpers that it uses. `scripts/test --quick` leaves both out."""

import inspect
import sys
from functools import cache
from pathlib import Path
from types import CodeType

import pytest

TESTS = str(Path(__file__).parents[2])
HELPERS = {
    "live": {"run_ranks"},
    # An S3 server, and the sweeps that run a command again for each of its file operations.
    "slow": {"running_s3", "killed_at", "disk_full_at"},
}


def names_in(code):
    nested = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)


def is_in_tests(value):
    module = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", None))
    return (getattr(module, "__file__", None) or "").startswith(TESTS)


def functions_of(value, names):
    """The functions that code with these `names` may call through `value`."""
    if not is_in_tests(value):
        return []
    if inspect.ismodule(value):
        members = [member for name, member in vars(value).items() if name in names and is_in_tests(member)]
        return [each for member in members if not inspect.ismodule(member) for each in functions_of(member, names)]
    if inspect.isclass(value):
        return list(filter(inspect.isfunction, vars(value).values()))
    return list(filter(inspect.isfunction, [inspect.unwrap(value)]))


@cache
def names_reached(value):
    """Every name that a test or fixture uses, itself or through other functions under `tests/`."""
    reached, seen, waiting = set(), set(), functions_of(value, set())
    while waiting:
        function = waiting.pop()
        if function in seen:
            continue
        seen.add(function)
        names = names_in(function.__code__)
        reached |= names
        for name in names & function.__globals__.keys():
            waiting += functions_of(function.__globals__[name], names)
    return reached


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        test = item.function.hypothesis.inner_test if hasattr(item.function, "hypothesis") else item.function
        fixtures = [getattr(item.module, name, None) for name in item.fixturenames]
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        used = [test, *filter(callable, fixtures), *filter(inspect.isfunction, parameters)]
        names = {getattr(each, "__name__", None) for each in used}.union(*map(names_reached, used))
        for marker, helpers in HELPERS.items():
            if helpers & names:
                item.add_marker(marker)
