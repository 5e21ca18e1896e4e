"""The `ckpt` command."""

from __future__ import annotations

import gc
import os
import signal
import sys
from typing import Annotated

import typer

from ckpt_cli import __version__
from ckpt_cli.commands import average, convert_zero, diff_state, inspect, load_mismatch, output, prune, restore
from ckpt_cli.commands.help import Command, Commands, examples

app = typer.Typer(
    name="ckpt",
    cls=Commands,
    help="Inspect, convert, compare and restore DeepSpeed and PyTorch checkpoints, without torch.",
    epilog=examples(
        "ckpt export runs/a model/",
        "ckpt inspect runs/a",
        "ckpt convert-zero runs/a model.safetensors",
        "ckpt diff-state runs/a model.safetensors",
        "ckpt load-mismatch runs/a base/config.json",
        "ckpt restore runs/a --apply",
        exit_codes="0 done, 1 the answer is no, 2 could not do it, 130 interrupted.",
    ),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("export", cls=Command, epilog=convert_zero.EXPORT_EXAMPLES)(convert_zero.export)
app.command("inspect", cls=Command, epilog=inspect.EXAMPLES)(inspect.inspect)
app.command("convert-zero", cls=Command, epilog=convert_zero.EXAMPLES)(convert_zero.convert_zero)
app.command("diff-state", cls=Command, epilog=diff_state.EXAMPLES)(diff_state.diff_state)
app.command("load-mismatch", cls=Command, epilog=load_mismatch.EXAMPLES)(load_mismatch.load_mismatch)
app.command("restore", cls=Command, epilog=restore.EXAMPLES)(restore.restore)
app.command("average", cls=Command, epilog=average.EXAMPLES)(average.average)
app.command("prune", cls=Command, epilog=prune.EXAMPLES)(prune.prune)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"ckpt {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # We do no linear algebra, and a pool for every core costs start-up time and address space.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Schedulers and torchrun stop a job with SIGTERM, which should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Typer would build the flags of every command, which takes as long as an inspection.
    chosen = [each for each in app.registered_commands if [each.name] == sys.argv[1:2]]
    app.registered_commands = chosen or app.registered_commands
    try:
        app(prog_name="ckpt")
    except SystemExit as stop:
        if stop.code == output.FAILED and "--json" in sys.argv and not isinstance(stop, output.CommandExit):
            output.Output({"json": True}).usage_failure()
        raise
    finally:
        gc.freeze()  # spares the exit one last walk over everything
