"""`ckpt export` and `ckpt convert-zero`, which differ only in their defaults."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import typer

import ckpt_cli
from ckpt_cli.commands.document import Detail, Document
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.options import Flags, command
from ckpt_cli.commands.output import DONE, FAILED, NO, Output
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.options.exporting import ConvertOptions, ShippingOptions
from ckpt_cli.core.options.flag import WRITING

EXAMPLES = examples(
    "ckpt convert-zero runs/a model.safetensors",
    "ckpt convert-zero runs/a export/ --dtype bf16 --tag global_step500",
    "ckpt convert-zero runs/lora adapter/ --format peft",
    "ckpt convert-zero runs/lora merged/ --merge-lora --base base/",
    "ckpt convert-zero runs/a 'exports/step-{step}' --all-tags",
    exit_codes="0 written, 1 --strict met a warning, 2 refused or failed: nothing was written.",
)
EXPORT_EXAMPLES = examples(
    "ckpt export runs/a model/",
    "ckpt export runs/lora merged/ --base base/",
    "ckpt export runs/lora adapter/ --format peft",
    exit_codes="0 written, 1 --strict met a warning, 2 refused or failed: nothing was written.",
)
Source = Annotated[str, typer.Argument(metavar="SRC", help="Any checkpoint, as a path or a URL.")]
Out = Annotated[
    str,
    typer.Argument(
        metavar="OUT", help="A .safetensors, .pt, .pth, .bin or .ckpt file; any other name is a Hugging Face folder."
    ),
]
Distributed = Annotated[
    bool,
    typer.Option(
        "--distributed", help="Under torchrun: share the output's shards among the workers.", rich_help_panel=WRITING
    ),
]


@command(ShippingOptions)
def export(output: Output, flags: Flags, src: Source, out: Out, distributed: Distributed = False) -> int:
    """Write the trained model, ready to load or serve."""
    return _run("ckpt export", partial(ckpt_cli.export, src, out), output, flags, distributed)


@command(ConvertOptions)
def convert_zero(
    output: Output,
    flags: Flags,
    src: Source,
    out: Out,
    distributed: Distributed = False,
    safe_serialization: Annotated[
        bool, typer.Option("--safe_serialization", "--safe-serialization", hidden=True)
    ] = False,
) -> int:
    """Consolidate a checkpoint's shards into whole weights."""
    if safe_serialization:
        format = flags["format"] = flags["format"] or "safetensors"
        if format.lower() not in ("safetensors", "peft"):
            raise CkptError("usage", f"--safe_serialization cannot go with --format {format}", hint="Leave out one.")
    return _run("ckpt convert-zero", partial(ckpt_cli.convert, src, out), output, flags, distributed)


def _run(title: str, convert: Callable[..., Any], output: Output, flags: Flags, distributed: bool) -> int:
    from ckpt_cli.commands.views.convert_zero import conversion_view, outputs_view
    from ckpt_cli.core.operations.all_tags import RunConversion

    started = time.monotonic()
    with ExitStack() as stack:
        if distributed:
            from ckpt_cli.live.workers import torchrun_workers

            flags["workers"] = stack.enter_context(torchrun_workers())
            if flags["workers"].rank > 0:
                output.is_muted, flags["progress"] = True, None
        conversion = convert(**flags)
    if isinstance(conversion, RunConversion):
        output.present(title, conversion, lambda _: () if output.quiet else outputs_view(conversion), ())
        output.errors([problem for each in conversion.outputs for problem in each.problems])
        states = {each.state for each in conversion.outputs}
        return FAILED if "failed" in states else NO if "refused" in states else DONE

    def view(detail: Detail) -> Document:
        if conversion.dry_run or detail.is_report or not output.quiet:
            yield from conversion_view(conversion, time.monotonic() - started, not flags["no_crc"])

    output.present(title, conversion, view, conversion.checkpoint.files)
    return DONE
