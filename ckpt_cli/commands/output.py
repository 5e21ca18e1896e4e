"""Everything that a command prints, and the one place where errors become exit codes."""

from __future__ import annotations

import json
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from ckpt_cli.core.errors import CkptError, Problem, StrictError
from ckpt_cli.core.io.retry import io_error
from ckpt_cli.core.io.secrets import scrub_foreign

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from ckpt_cli.commands.progress import ProgressBar
    from ckpt_cli.core.checkpoint import Checkpoint

SCHEMA_VERSION = 1
DONE, NO, FAILED, INTERRUPTED = 0, 1, 2, 130

_MOST_PROBLEMS = 20
# Control characters, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class CommandExit(SystemExit):
    """An exit that has already been reported."""


def safe(text: object) -> str:
    """Text from a checkpoint, with whatever a terminal would act on spelled out."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def problem_json(problem: Problem) -> dict[str, Any]:
    fields = {"kind": problem.kind, "path": problem.path, "message": problem.message, "hint": problem.hint}
    return fields | {"tensors": [{"name": name} for name in problem.tensors]}


def side_json(checkpoint: Checkpoint) -> dict[str, Any]:
    """One of the two things that a command compares."""
    return {"path": str(checkpoint.location), "layout": checkpoint.layout, "tag": checkpoint.tag, "key": checkpoint.key}


def _strict(value: Any) -> Any:
    """JSON has no NaN or Inf, so they become text."""
    if isinstance(value, dict):
        return {key: _strict(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(member) for member in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _write(stream: TextIO, text: str) -> None:
    """A reader that has gone, as `head` does, changes neither the work nor the exit code."""
    try:
        stream.write(text.encode(stream.encoding or "utf-8", "backslashreplace").decode(stream.encoding or "utf-8"))
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Output:
    def __init__(self, as_json: bool = False, quiet: bool = False, debug: bool = False) -> None:
        self.as_json, self.quiet, self.debug = as_json, quiet, debug
        self.is_muted = False
        """Set on all workers but the first, which speaks for them."""

    def run(self, command: Callable[[], int]) -> NoReturn:
        try:
            try:
                code = command()
            finally:
                if "progress" in vars(self):
                    self.progress.close()
        except KeyboardInterrupt:
            self._fail([Problem("interrupted", "interrupted")])
            code = INTERRUPTED
        except StrictError as error:
            self.warnings(error.problems)
            refusal = Problem("strict", "there are warnings and --strict is set, so nothing was written")
            self._fail([refusal], warnings=[problem_json(each) for each in error.problems])
            code = NO
        except Exception as error:
            if self.debug:
                _write(sys.stderr, "\n".join(map(safe, scrub_foreign(traceback.format_exc()).split("\n"))))
            self._fail(_explained(error).problems)
            code = FAILED
        raise CommandExit(code)

    def usage_failure(self) -> None:
        problem = Problem("usage", "the arguments are not valid", hint="See stderr, or --help.")
        self.json({"error": problem_json(problem) | {"problems": [problem_json(problem)]}})

    def _fail(self, problems: Sequence[Problem], **fields: Any) -> None:
        self._report("error", "bold red", problems)
        if self.as_json:
            error = problem_json(problems[0]) | {"problems": [problem_json(each) for each in problems]}
            self.json({"error": error, **fields})

    def json(self, fields: dict[str, Any]) -> None:
        if not self.is_muted:
            _write(
                sys.stdout, json.dumps(_strict({"schema_version": SCHEMA_VERSION, **fields}), allow_nan=False) + "\n"
            )

    def line(self, text: str) -> None:
        """A result for a script to capture, exactly as it is."""
        _write(sys.stdout, text + "\n")

    def show(self, *renderables: RenderableType) -> None:
        """Results for people. Strings are never taken as markup; pass what a file said through `safe`."""
        if not self.is_muted:
            self._print(self.stdout, sys.stdout, renderables)

    def notes(self, notes: Iterable[str]) -> None:
        for note in () if self.quiet else notes:
            self._say("note", "cyan", note)

    def warnings(self, warnings: Sequence[Problem]) -> None:
        """Even --quiet prints these: they are about the weights."""
        self._report("warning", "bold yellow", warnings)

    def _report(self, label: str, style: str, problems: Sequence[Problem]) -> None:
        shown = problems[:_MOST_PROBLEMS]
        for index, problem in enumerate(shown):
            self._say(label, style, str(problem))
            if problem.hint and not any(later.hint == problem.hint for later in shown[index + 1 :]):
                self._say("hint", "cyan", problem.hint)
        if len(problems) > len(shown):
            self._say(label, style, f"and {len(problems) - len(shown):,} more; --json lists them all")

    def _say(self, label: str, style: str, text: str) -> None:
        if self.is_muted:
            return
        from rich.text import Text

        # Not wrapped by us, so that a path or a command can be copied whole.
        body = "\n  ".join(map(safe, text.split("\n")))
        self._print(self.stderr, sys.stderr, [Text.assemble((f"{label}: ", style), body)], soft_wrap=True)

    def _print(
        self, console: Console, stream: TextIO, renderables: Iterable[RenderableType], soft_wrap: bool = False
    ) -> None:
        if "progress" in vars(self):
            self.progress.close()
        with console.capture() as capture:
            for renderable in renderables:
                is_line = getattr(renderable, "no_wrap", False) is True  # a path or a command
                console.print(renderable, soft_wrap=soft_wrap or is_line)
        _write(stream, "".join(f"{line.rstrip(' ')}\n" for line in capture.get().splitlines()))

    @cached_property
    def stdout(self) -> Console:
        return _console(sys.stdout)

    @cached_property
    def stderr(self) -> Console:
        return _console(sys.stderr)

    @cached_property
    def progress(self) -> ProgressBar:
        from ckpt_cli.commands.progress import ProgressBar

        return ProgressBar(self.stderr if sys.stderr.isatty() and not (self.quiet or self.is_muted) else None)


def _console(stream: TextIO) -> Console:
    from rich.console import Console

    is_plain = bool(os.environ.get("NO_COLOR"))
    return Console(file=stream, markup=False, emoji=False, highlight=False, color_system=None if is_plain else "auto")


def _explained(error: Exception) -> CkptError:
    if isinstance(error, CkptError):
        return error
    if isinstance(error, MemoryError):
        return CkptError(
            "memory", "ran out of memory", hint="Lower --jobs. If that is not it, the file may be corrupt."
        )
    if isinstance(error, OSError):
        return io_error(error, "use", error.filename)
    message = scrub_foreign(f"{type(error).__name__}: {error}")
    return CkptError(
        "internal", f"a fault in ckpt itself ({message})", hint="Please report it, with the output of --debug."
    )
