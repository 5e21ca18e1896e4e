"""`ckpt convert-zero`."""

from __future__ import annotations

import time
from contextlib import ExitStack
from typing import Annotated

import typer

from ckpt_cli.commands import options as shared
from ckpt_cli.commands.document import Detail, Document
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.output import DONE, FAILED, NO, Output
from ckpt_cli.core.errors import CkptError

EXAMPLES = examples(
    "ckpt convert-zero runs/a model.safetensors",
    "ckpt convert-zero runs/a export/ --dtype bf16 --tag global_step500",
    "ckpt convert-zero runs/lora adapter/ --format peft",
    "ckpt convert-zero runs/lora merged/ --merge-lora --base base/",
    "ckpt convert-zero runs/a 'exports/step-{step}' --all-tags",
    exit_codes="0 written, 1 --strict met a warning, 2 refused or failed: nothing was written.",
)


def convert_zero(
    context: typer.Context,
    src: Annotated[str, typer.Argument(metavar="SRC", help="Any checkpoint, as a path or a URL.")],
    out: Annotated[
        str,
        typer.Argument(
            metavar="OUT",
            help="A .safetensors, .pt, .pth, .bin or .ckpt file; any other name is a Hugging Face folder.",
        ),
    ],
    tag: shared.Tag = None,
    all_tags: Annotated[
        bool,
        shared.reading("--all-tags", help="Convert each checkpoint that has no output yet. OUT has {step} or {tag}."),
    ] = False,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="fp32|bf16|fp16", help="Of floating tensors. By default fp32; for a merge, the base's."),
    ] = None,
    format: shared.Format = None,
    max_shard_size: shared.MaxShardSize = None,
    exclude_frozen_parameters: Annotated[
        bool,
        shared.keys("--exclude-frozen-parameters", "--exclude_frozen_parameters", help="Leave out frozen weights."),
    ] = False,
    names: shared.Names = None,
    tied: shared.Tied = None,
    base: shared.Base = None,
    new_keys: shared.NewKeys = None,
    side_file: shared.SideFile = None,
    merge_lora: Annotated[
        bool, typer.Option("--merge-lora", help="Add a LoRA adapter to its base, and write a plain model.")
    ] = False,
    adapter: Annotated[str | None, typer.Option(metavar="NAME", help="Which of several PEFT adapters.")] = None,
    adapter_config: Annotated[
        str | None, typer.Option(metavar="PATH", help="The adapter_config.json, if it is not beside SRC.")
    ] = None,
    allow_missing: shared.AllowMissing = False,
    key: shared.Key = None,
    also: shared.Also = None,
    tp_rules: shared.TpRules = None,
    without_masters: shared.WithoutMasters = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    strip_prefix: shared.StripPrefix = None,
    rename: shared.Rename = None,
    accept: shared.Accept = None,
    strict: shared.Strict = False,
    dry_run: shared.DryRun = False,
    force: shared.Force = False,
    no_fsync: shared.NoFsync = False,
    no_crc: Annotated[
        bool, shared.reading("--no-crc", help="Do not check CRCs; corruption then passes through.")
    ] = False,
    jobs: shared.Jobs = None,
    readers: shared.Readers = None,
    distributed: Annotated[
        bool, shared.writing("--distributed", help="Under torchrun: share the output's shards among the workers.")
    ] = False,
    safe_serialization: Annotated[
        bool, typer.Option("--safe_serialization", "--safe-serialization", hidden=True)
    ] = False,
    report: shared.Report = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Consolidate a checkpoint's shards into whole weights."""

    def command(output: Output) -> int:
        from ckpt_cli import api
        from ckpt_cli.commands.views.convert_zero import conversion_view, outputs_view
        from ckpt_cli.core.operations.all_tags import RunConversion

        started, workers = time.monotonic(), None
        flags = shared.keywords(context, "distributed", "safe_serialization")
        if safe_serialization and (format or "safetensors").lower() not in ("safetensors", "peft"):
            raise CkptError("usage", f"--safe_serialization cannot go with --format {format}", hint="Leave out one.")
        flags["format"] = format or ("safetensors" if safe_serialization else None)
        with ExitStack() as stack:
            if distributed:
                from ckpt_cli.live.workers import torchrun_workers

                workers = stack.enter_context(torchrun_workers())
                output.is_muted = workers.rank > 0
            conversion = api.convert(**flags, progress=output.progress, workers=workers)
        if isinstance(conversion, RunConversion):
            output.present("ckpt convert-zero", conversion, lambda _: () if quiet else outputs_view(conversion), ())
            output.errors([problem for each in conversion.outputs for problem in each.problems])
            states = {each.state for each in conversion.outputs}
            return FAILED if "failed" in states else NO if "refused" in states else DONE

        def view(detail: Detail) -> Document:
            if dry_run or detail.is_report or not quiet:
                yield from conversion_view(conversion, time.monotonic() - started, not no_crc)

        output.present("ckpt convert-zero", conversion, view, conversion.checkpoint.files)
        return DONE

    Output(context.params).run(command)
