"""The flags of each command, as its parser has them."""

from collections import defaultdict
from dataclasses import dataclass

import typer

from ckpt_cli.commands.app import app

APP = typer.main.get_command(app)


@dataclass(frozen=True)
class Flag:
    spelling: str
    meaning: str


def flags_of(command) -> list[Flag]:
    """Its arguments, then its flags. Hidden flags are left out."""
    flags = []
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            flags.append(Flag(f"`{parameter.metavar}`", parameter.help))
        elif not parameter.hidden:
            flags.append(Flag(_spelling(parameter), _meaning(parameter)))
    return flags


def _spelling(option) -> str:
    names = [*sorted(option.opts, key=lambda name: not name.startswith("--")), *option.secondary_opts]
    if option.metavar:
        names[0] += f" {option.metavar}"
    return ", ".join(f"`{name}`" for name in names)


def _meaning(option) -> str:
    if option.required:
        return f"{option.help} Required."
    if option.is_flag or option.default in (None, (), []):
        return option.help
    return f"{option.help} By default {option.default}."


def shared_flags() -> dict[Flag, list[str]]:
    """The commands of each flag that means the same in three or more."""
    users = defaultdict(list)
    for name, command in APP.commands.items():
        for flag in flags_of(command):
            users[flag].append(name)
    return {flag: names for flag, names in users.items() if len(names) >= 3 and flag.spelling.startswith("`-")}
