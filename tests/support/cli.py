"""Runs `ckpt`: in this process, which is quick, or as a process of its own."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import typer

from ckpt_cli.commands.app import app

CKPT = [sys.executable, "-m", "ckpt_cli"]
COMMAND = typer.main.get_command(app)  # building it takes longer than most commands run


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads(self.out, parse_constant=refuse)

    def expect(self, code):
        assert self.code == code, f"exit {self.code}\n{self.out}\n{self.err}"
        assert "Traceback" not in self.err
        assert "a fault in ckpt itself" not in self.err, self.err
        return self

    def says(self, words):
        """Whether a note of the JSON has these words."""
        return any(words in note for note in self.json["notes"])

    def kinds(self, field):
        """The kinds in a JSON list of problems; for "error", those of the failure."""
        found = self.json[field]
        return [each["kind"] for each in (found["problems"] if field == "error" else found)]


def ckpt(*args):
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    code = 0
    with redirect_stdout(out), redirect_stderr(err):
        try:
            COMMAND([str(arg) for arg in args], prog_name="ckpt")
        except SystemExit as stop:
            code = stop.code or 0
    return Result(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def ckpt_process(*args, env=None, prelude=None, **options):
    """`prelude` is Python that runs first, in the same process."""
    script = f"{prelude}\nfrom ckpt_cli.__main__ import main\nmain()"
    command = [sys.executable, "-c", script] if prelude else CKPT
    done = subprocess.run(
        [*command, *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=120,
        **options,
    )
    return Result(done.returncode, done.stdout, done.stderr)
