"""Holds that each function which makes a hint has a test that follows the hint.

A test marked `@follows` is credited with the hints that it meets and then runs. A run of all those tests fails if
a function of `ckpt_cli` that calls `hints.command` or `hints.arguments` has no credit.
"""

import ast
import sys
from pathlib import Path

import pytest

from ckpt_cli.core import hints
from support import cli, corpus

MARKER = "follows"
IMPORTED_FROM = Path(hints.__file__).resolve().parents[2]  # scripts/mutate tests a copy of the package


def makers():
    """Every function that makes a hint, as "path:function"."""
    for path in (corpus.ROOT / "ckpt_cli").rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef):
                calls = {ast.unparse(node.func) for node in ast.walk(function) if isinstance(node, ast.Call)}
                if calls & {"hints.command", "hints.arguments"}:
                    yield f"{path.relative_to(corpus.ROOT)}:{function.name}"


def maker_of(frame):
    while frame.f_globals is vars(hints) or frame.f_code.co_name.startswith("<"):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).resolve().relative_to(IMPORTED_FROM)}:{frame.f_code.co_name}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not item.get_closest_marker(MARKER):
        return (yield)
    met, commands = [], []
    real_arguments, real_command = hints.arguments, cli.COMMAND

    def arguments(*words):
        met.append((maker_of(sys._getframe(1)), {word for word in words if str(word).startswith("--")}))
        return real_arguments(*words)

    def command(words, **options):
        commands.append(set(words))
        return real_command(words, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hints, "arguments", arguments)
        patch.setattr(cli, "COMMAND", command)
        result = yield
    followed = {maker for maker, flags in met if any(flags <= words for words in commands)}
    assert followed, "the test ran no command with the flags of a hint"
    item.user_properties.append((MARKER, sorted(followed)))  # reports carry these from xdist's workers
    return result


class Tally:
    def __init__(self):
        self.followed = set()
        self.missed = []

    def pytest_runtest_logreport(self, report):
        self.followed.update(dict(report.user_properties).get(MARKER, ()))

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK:
            self.missed = sorted(set(makers()) - self.followed)
        if self.missed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for maker in self.missed:
            terminalreporter.line(f"FAILED: no test marked @follows runs the hint of {maker}", red=True)


def pytest_configure(config):
    option = config.option
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    is_narrowed = has_paths or option.keyword or option.deselect or option.ignore or option.lf or option.collectonly
    if option.markexpr in ("", MARKER) and not is_narrowed and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Tally())
