"""`--help` with its flags in groups.

Typer groups them only in its boxed help, which cuts long flags at 80 columns, and also boxes usage errors.
"""

from __future__ import annotations

from textwrap import wrap
from typing import Any

from typer.core import TyperCommand, TyperGroup

from ckpt_cli.commands.plain_values import pass_plain_values
from ckpt_cli.core.options.flag import GENERAL, KEYS, READING, SHOWING, WRITING

_LAST = (READING, KEYS, WRITING, SHOWING, GENERAL)
_MARGIN = 28
_MEANT = {
    "merge": "`ckpt export SRC OUT` merges shards, and a LoRA adapter into its base. `ckpt average` takes a mean.",
    "convert": "`ckpt export SRC OUT` writes the model as it was trained, and `ckpt convert-zero SRC OUT` in fp32.",
    "diff": "`ckpt diff-state A B` compares two checkpoints.",
}


def examples(*lines: str, exit_codes: str) -> str:
    """The end of a command's help."""
    return "Examples:\n" + "\n".join(f"  {line}" for line in lines) + f"\n\nExit codes: {exit_codes}"


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pass_plain_values(self, ctx)
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Typer would put an argument in braces, which here look like a placeholder to type."""
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if each.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                groups.setdefault("Arguments", []).append((str(parameter.metavar), vars(parameter)["help"]))
            elif record := parameter.get_help_record(ctx):
                title = GENERAL if parameter.name == "help" else vars(parameter)["rich_help_panel"] or "Options"
                groups.setdefault(title, []).append(record)
        for title in sorted(groups, key=lambda title: _LAST.index(title) if title in _LAST else -1):
            formatter.write(f"\n{title}:\n")
            for term, meaning in groups[title]:
                _write_item(formatter, f"  {term}", meaning, _MARGIN)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_epilog(formatter, self.epilog)


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pass_plain_values(self, ctx)
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _MEANT:
            ctx.fail(f"No such command '{args[0]}'. {_MEANT[args[0]]}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        formatter.write("\nCommands:\n")
        for name, command in self.commands.items():
            _write_item(formatter, f"  {name}", command.help or "", max(map(len, self.commands)) + 4)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_epilog(formatter, self.epilog)


def _write_epilog(formatter: Any, epilog: str | None) -> None:
    commands, _, codes = (epilog or "").partition("Exit codes: ")
    formatter.write(f"\n{commands}")
    _write_item(formatter, "Exit codes:", codes, len("Exit codes:  "))


def _write_item(formatter: Any, term: str, meaning: str, margin: int) -> None:
    if len(term) + 2 > margin:
        formatter.write(f"{term}\n")
        term = ""
    for line in wrap(meaning, max(formatter.width - margin, 20), break_on_hyphens=False, break_long_words=False):
        formatter.write(f"{term:{margin}}{line}\n")
        term = ""
