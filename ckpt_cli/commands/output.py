"""Everything that a command prints, and the one place where errors become exit codes."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TextIO

from ckpt_cli.commands.document import Block, Detail, Message, Tone, problem_messages
from ckpt_cli.commands.render.text import safe
from ckpt_cli.core.errors import CkptError, Problem, RefusedError, StrictError
from ckpt_cli.core.io.retry import io_error
from ckpt_cli.core.io.secrets import scrub_foreign
from ckpt_cli.core.records import as_json

if TYPE_CHECKING:
    from ckpt_cli.commands.progress import ProgressBar
    from ckpt_cli.commands.render.terminal import Terminal
    from ckpt_cli.commands.reports import Reports
    from ckpt_cli.core.io.location import File

SCHEMA_VERSION = 2
DONE, NO, FAILED, INTERRUPTED = 0, 1, 2, 130

_MOST_PROBLEMS = 20


class CommandExit(SystemExit):
    """An exit that has already been reported."""


class Result(Protocol):
    @property
    def notes(self) -> Sequence[str]: ...

    @property
    def warnings(self) -> Sequence[Problem]: ...


def _write(stream: TextIO, text: str) -> None:
    """A reader that has gone, as `head` does, changes neither the work nor the exit code."""
    try:
        stream.write(text.encode(stream.encoding or "utf-8", "backslashreplace").decode(stream.encoding or "utf-8"))
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Output:
    def __init__(self, flags: Mapping[str, Any], writes: bool = True) -> None:
        """`flags` are the command's parameters, by name. Unless it `writes`, its only output is a report."""
        self._flags, self._writes = flags, writes
        self._reports: Reports | None = None
        self.as_json, self.quiet, self.debug = (bool(flags.get(name)) for name in ("json", "quiet", "debug"))
        self.is_muted = False
        """Set on all workers but the first, which speaks for them."""

    def run(self, command: Callable[[Output], int]) -> NoReturn:
        try:
            try:
                if paths := self._flags.get("report"):
                    from ckpt_cli.commands.reports import Reports  # the writing machinery is slow to import

                    self._reports = Reports(paths, self._flags["force"], not self._flags["no_fsync"])
                elif not self._writes and (idle := next(filter(self._flags.get, ("force", "no_fsync")), None)):
                    flag = "--" + idle.replace("_", "-")
                    raise CkptError("usage", f"{flag} is for an output, and none was asked for", hint="Leave it out.")
                code = command(self)
            finally:
                self._close_progress()
        except KeyboardInterrupt:
            self._fail([Problem("interrupted", "interrupted")])
            code = INTERRUPTED
        except StrictError as error:
            self.warnings(error.problems)
            refusal = Problem("strict", "there are warnings and --strict is set, so nothing was written")
            self._fail([refusal], warnings=error.problems)
            code = NO
        except RefusedError as error:
            self._fail(error.problems, "refused:")
            code = FAILED
        except Exception as error:
            if self.debug:
                _write(sys.stderr, "\n".join(map(safe, scrub_foreign(traceback.format_exc()).split("\n"))))
            self._fail(_explained(error).problems)
            code = FAILED
        raise CommandExit(code)

    def usage_failure(self) -> None:
        problem = Problem("usage", "the arguments are not valid", hint="See stderr, or --help.")
        self.json(_error_json([problem]))

    def _fail(self, problems: Sequence[Problem], label: str = "error:", **fields: Any) -> None:
        self._say(label, Tone.BAD, problems)
        if self.as_json:
            self.json(_error_json(problems) | as_json(fields))

    def json(self, fields: dict[str, Any]) -> None:
        """`fields` are already plain, as `as_json` gives them."""
        if not self.is_muted:
            self.line(json.dumps({"schema_version": SCHEMA_VERSION, **fields}, allow_nan=False))

    def line(self, text: str) -> None:
        """A result for a script to capture, exactly as it is."""
        _write(sys.stdout, text + "\n")

    def present(
        self, title: str, result: Result, view: Callable[[Detail], Iterable[Block]], inputs: Sequence[File]
    ) -> None:
        """Gives a result in each form that was asked for. `inputs` are files that no report may replace."""
        if self.is_muted:
            return
        show_all = bool(self._flags.get("all"))
        if self._reports is not None:
            self._reports.write(title, view(Detail.of(show_all, is_report=True)), result.warnings, inputs)
        self.notes(result.notes)
        if self.as_json:
            self.json(as_json(result))
        else:
            self._draw(sys.stdout, view(Detail.of(show_all)), [])
        self.warnings(result.warnings)

    def notes(self, notes: Sequence[str]) -> None:
        if notes and not self.quiet:
            self._draw(sys.stderr, (Message("note:", note, Tone.NOTE) for note in notes), [])

    def warnings(self, warnings: Sequence[Problem]) -> None:
        """Even --quiet prints these: they are about the weights."""
        self._say("warning:", Tone.WARNING, warnings)

    def errors(self, problems: Sequence[Problem]) -> None:
        self._say("error:", Tone.BAD, problems)

    def _say(self, label: str, tone: Tone, problems: Sequence[Problem]) -> None:
        if problems:
            paths = [each.path for each in problems[:_MOST_PROBLEMS] if each.path]
            self._draw(sys.stderr, problem_messages(label, tone, problems, _MOST_PROBLEMS), paths)

    def _draw(self, stream: TextIO, blocks: Iterable[Block], paths: Sequence[str]) -> None:
        if not self.is_muted:
            self._close_progress()
            _write(stream, self._terminal(stream, paths).text(blocks))

    def _terminal(self, stream: TextIO, paths: Sequence[str]) -> Terminal:
        from ckpt_cli.commands.render.terminal import Terminal

        typed = [each for flag in self._flags.values() for each in (flag if isinstance(flag, tuple | list) else [flag])]
        return Terminal(stream, [*paths, *(os.path.expanduser(each) for each in typed if isinstance(each, str))])

    def _close_progress(self) -> None:
        if "progress" in vars(self):
            self.progress.close()

    @cached_property
    def progress(self) -> ProgressBar:
        from ckpt_cli.commands.progress import ProgressBar

        is_shown = sys.stderr.isatty() and not (self.quiet or self.is_muted)
        return ProgressBar(self._terminal(sys.stderr, []).console if is_shown else None)


def _error_json(problems: Sequence[Problem]) -> dict[str, Any]:
    return {"error": as_json(problems[0]) | {"problems": as_json(problems)}}


def _explained(error: Exception) -> CkptError:
    if isinstance(error, CkptError):
        return error
    if isinstance(error, MemoryError):
        return CkptError(
            "memory",
            "ran out of memory",
            hint="Lower --jobs and --readers. If that fails, the file may be corrupt.",
        )
    if isinstance(error, OSError):
        return io_error(error, "use", error.filename)
    message = scrub_foreign(f"{type(error).__name__}: {error}")
    return CkptError(
        "internal", f"a fault in ckpt itself ({message})", hint="Please report it, with the output of --debug."
    )
