"""Puts the page together. Names and types of JSON fields come from the code, and their meanings from fields.toml."""

import tomllib
from pathlib import Path
from string import Template

import ckpt_cli
from ckpt_cli.commands.output import SCHEMA_VERSION
from reference.fields import Field, fields
from reference.flags import APP, flags_of, shared_flags

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "reference.md"
MEANINGS = tomllib.loads((HERE / "fields.toml").read_text())
RESULTS = {
    "inspect": ckpt_cli.Inspection,
    "convert-zero": ckpt_cli.Conversion,
    "convert-zero --all-tags": ckpt_cli.RunConversion,
    "diff-state": ckpt_cli.StateDiff,
    "diff-state of argument files": ckpt_cli.ArgumentsDiff,
    "load-mismatch": ckpt_cli.Mismatch,
    "restore": ckpt_cli.Restoration,
    "average": ckpt_cli.Averaging,
    "prune": ckpt_cli.Pruning,
}
SAME_RESULT_AS = {"export": "convert-zero"}
IN_EVERY_RESULT = ("notes", "warnings")


def table(titles, rows) -> str:
    lines = [titles, *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    head, *body = (f"| {' | '.join(line)} |".replace("|  |", "| |") for line in lines)
    return "\n".join([head, "|---" * len(titles) + "|", *body])


def field_table(title: str, listed: list[Field]) -> str:
    """Raises unless fields.toml has a line for each field, and for no other."""
    meanings, usual = MEANINGS.get(title, {}), MEANINGS["anywhere"]
    rows, lacking = [], []
    for field in listed:
        entry = meanings.get(field.path, usual.get(field.path.rpartition(".")[2]))
        stated_type, meaning = entry if isinstance(entry, list) else (None, entry)
        if meaning is None or (field.type is None) == (stated_type is None):
            lacking.append(f"{field.path} ({field.type or 'give its type too'})")
        else:
            rows.append((f"`{field.path}`", field.type or stated_type, meaning))
    stale = sorted(meanings.keys() - {field.path for field in listed})
    if lacking or stale:
        raise SystemExit(f"{HERE / 'fields.toml'}, [{title}]:\n  describe: {lacking}\n  remove: {stale}")
    return table(("Field", "Type", "Meaning"), rows)


def result_section(title: str, record: type) -> str:
    listed = [field for field in fields(record) if field.path not in IN_EVERY_RESULT]
    lead = f"In Python, the result is `{record.__name__}`."
    for other_title, other in RESULTS.items():
        if other is not record and issubclass(record, other):
            inherited = list(fields(other))
            listed = [field for field in listed if field not in inherited]
            lead += f" It also has the fields of [`{other_title}`](#{other_title}-json)."
    return f"### {title} JSON\n\n{lead}\n\n{field_table(title, listed)}"


def command_section(name: str, command) -> str:
    shared = shared_flags()
    own = [(flag.spelling, flag.meaning) for flag in flags_of(command) if flag not in shared]
    taken = [f"`{flag.spelling.split('`')[1].split()[0]}`" for flag in flags_of(command) if flag in shared]
    parts = [
        f"## {name}",
        command.help,
        table(("Argument or flag", "Meaning"), own),
        f"[Shared flags](#shared-flags): {', '.join(taken)}.",
        "Exit codes: " + command.epilog.partition("Exit codes: ")[2],
    ]
    if other := SAME_RESULT_AS.get(name):
        parts.append(f"Its JSON is that of [`{other}`](#{other}-json).")
    parts += [result_section(title, record) for title, record in RESULTS.items() if title.split()[0] == name]
    return "\n\n".join(parts)


def page() -> str:
    return Template((HERE / "template.md").read_text()).substitute(
        contents=", ".join(f"[{name}](#{name})" for name in APP.commands),
        schema_version=SCHEMA_VERSION,
        problem_fields=field_table("problem", list(fields(ckpt_cli.Problem))),
        shared_flags=table(("Flag", "Meaning"), [(flag.spelling, flag.meaning) for flag in shared_flags()]),
        commands="\n\n".join(command_section(name, command) for name, command in APP.commands.items()),
    )
