"""`ckpt load-mismatch`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import typer

from ckpt_cli.commands import options as shared
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.output import DONE, NO, Output

EXAMPLES = examples(
    "ckpt load-mismatch runs/a base/config.json",
    "ckpt load-mismatch last.ckpt models.py:build --auto-rename --min-coverage 0.95",
    "ckpt load-mismatch runs/a fresh/ --resize --fill --output start.safetensors",
    exit_codes="0 it loads, 1 it does not, 2 refused, or could not be read.",
)


def load_mismatch(
    context: typer.Context,
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="Any checkpoint, as a path or a URL.")],
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="Any weights, a config.json, or package.module:factory or file.py:factory (run)."
        ),
    ],
    tag: shared.Tag = None,
    auto_rename: Annotated[bool, typer.Option("--auto-rename", help="Apply the unambiguous renames.")] = False,
    min_coverage: Annotated[
        float | None, typer.Option(metavar="0.95", help="Pass if this share of the model's parameters loads.")
    ] = None,
    out: Annotated[
        str | None, shared.writing("--output", "-o", metavar="OUT", help="Write what loads, as a file or a folder.")
    ] = None,
    resize: Annotated[
        bool, typer.Option("--resize", help="Where shapes differ, copy the overlap and take the rest from MODEL.")
    ] = False,
    fill: Annotated[bool, shared.writing("--fill", help="With --output: take missing tensors from MODEL.")] = False,
    post_process: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="First run this on the whole state dict.")
    ] = None,
    key: shared.Key = None,
    model_tag: Annotated[str | None, shared.reading(metavar="TAG", help="Read this tag of MODEL.")] = None,
    model_key: Annotated[str | None, shared.reading(metavar="A.B", help="Where the weights are inside MODEL.")] = None,
    also: shared.Also = None,
    tp_rules: shared.TpRules = None,
    without_masters: shared.WithoutMasters = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    strip_prefix: shared.StripPrefix = None,
    rename: shared.Rename = None,
    accept: shared.Accept = None,
    show_all: shared.ShowAll = False,
    report: shared.Report = None,
    force: shared.Force = False,
    no_fsync: shared.NoFsync = False,
    jobs: shared.Jobs = None,
    readers: shared.Readers = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Show what of a checkpoint loads into a model, why the rest does not, and the fix."""

    def command(output: Output) -> int:
        from ckpt_cli import api
        from ckpt_cli.commands.views.load_mismatch import mismatch_view
        from ckpt_cli.core.publish.write import WriteOptions
        from ckpt_cli.core.table.gate import Gate
        from ckpt_cli.live.load_mismatch import MismatchOptions, load_mismatch_of

        options = MismatchOptions(
            read=api.read_options(tag, key, also, tp_rules, without_masters),
            read_model=api.read_options(model_tag, model_key, (), tp_rules, without_masters=False),
            keys=api.key_rules(include, exclude, strip_prefix, rename),
            write=WriteOptions(force, not no_fsync, stream=api.stream_options(jobs, readers, output.progress)),
            auto_rename=auto_rename,
            min_coverage=min_coverage,
            resize=resize,
            fill=fill,
            post_process=post_process,
            out=api.optional_location(out),
            gate=Gate.of(accept),
        )
        mismatch = load_mismatch_of(checkpoint, model, options)
        inputs = [*mismatch.match.checkpoint.files, *mismatch.match.model.files]
        output.present("ckpt load-mismatch", mismatch, partial(mismatch_view, mismatch), inputs)
        return DONE if mismatch.passes else NO

    Output(context.params, writes=out is not None).run(command)
