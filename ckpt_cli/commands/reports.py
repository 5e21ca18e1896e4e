"""`--report`: saves a result as Markdown or HTML."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ckpt_cli.commands.document import Block, Heading, Tone, problem_messages
from ckpt_cli.commands.render.markdown import markdown
from ckpt_cli.commands.render.page import page
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.publish.bundle import Bundle
from ckpt_cli.core.publish.write import WriteOptions, publish
from ckpt_cli.core.stream.output import OutputFile

_RENDERERS = {"md": markdown, "markdown": markdown, "html": page, "htm": page}
_MOST_WARNINGS = 50


class Reports:
    """Made before the work, so that a report which cannot be written is refused at once."""

    def __init__(self, paths: Sequence[str], force: bool, fsync: bool) -> None:
        self._locations = [location_of(path) for path in dict.fromkeys(paths)]
        self._force, self._fsync = force, fsync
        for location in self._locations:
            if _suffix(location) not in _RENDERERS:
                raise CkptError("usage", "a report's name must end in .md or .html", location)
            self._publish(location, b"", (), dry_run=True)

    def write(self, title: str, blocks: Iterable[Block], warnings: Sequence[Problem], inputs: Sequence[File]) -> None:
        content = [*blocks, *([Heading("Warnings", Tone.WARNING)] if warnings else [])]
        content += problem_messages("", Tone.PLAIN, warnings, _MOST_WARNINGS)
        for location in self._locations:
            self._publish(location, _RENDERERS[_suffix(location)](title, content).encode(), inputs, dry_run=False)

    def _publish(self, location: Location, content: bytes, inputs: Sequence[File], dry_run: bool) -> None:
        bundle = Bundle([OutputFile.of(location.name, content)])
        publish(bundle, location, inputs, WriteOptions(self._force, self._fsync, dry_run))


def _suffix(location: Location) -> str:
    _, dot, suffix = location.name.rpartition(".")
    return suffix.lower() if dot else ""
