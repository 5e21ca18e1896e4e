"""Files that are published as they are, byte for byte, with their CRCs checked on the way through."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ckpt_cli.core import limits
from ckpt_cli.core.containers.zip_reader import is_one_archive, read_directory
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.io.audience import Audience, audience_of
from ckpt_cli.core.io.location import File, Location, corrupt
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.stream.threads import REQUESTS_IN_FLIGHT, map_in_threads

# Archives that torch did not write, such as a snapshot of the code, are the user's, and are not looked into.
_OTHER_ARCHIVE = re.compile(r".*\.(zip|npz|whl|egg|jar|docx|xlsx|pptx)", re.IGNORECASE)


def files_below(path: Location, name: str, depth: int = 0) -> Iterator[tuple[str, Location]]:
    """`path` if it is a file, or else every file in it, by the name that it has once `path` is called `name`."""
    limits.enforce(depth, limits.DIMENSIONS, "the depth of its folders", path)  # a link may lead in a circle
    if not path.is_folder():
        yield name, path
        return
    for inner in path.listing():
        yield from files_below(path / inner, f"{name}/{inner}", depth + 1)


def has_crcs(file: File) -> bool:
    return not _OTHER_ARCHIVE.fullmatch(file.location.name) and is_one_archive(file) and read_directory(file).has_crcs


def checked_copy(name: str, file: File, watched: Iterable[Piece] = ()) -> OutputFile:
    """The file cut at its zip entries, so that each is read against its CRC. `watched` storages get the NaN check."""
    entries = read_directory(file).stored_entries() if has_crcs(file) else []
    pieces = [*(Piece(entry, 0, UINT8, entry.nbytes) for entry in entries), *watched]
    if file.location.is_remote:
        map_in_threads(lambda piece: piece.blob.start(), pieces, REQUESTS_IN_FLIGHT)
    by_start = {piece.blob.start() + piece.offset: piece for piece in pieces if piece.numel}
    whole = Blob(file, 0, file.nbytes)
    parts: list[Data] = []
    labels, position = {}, 0
    for start, piece in sorted(by_start.items()):
        if start < position:
            raise corrupt(file, "its entries overlap")
        parts += [Piece(whole, position, UINT8, start - position), piece]
        if piece.dtype.is_floating:
            labels[len(parts) - 1] = name
        position = start + piece.nbytes
    parts.append(Piece(whole, position, UINT8, file.nbytes - position))
    return OutputFile(name, parts, labels, audience=audience_of_copy(name, file))


def audience_of_copy(name: str, file: File) -> Audience:
    """A file may be private only by a folder of its checkpoint, which the copy does not lie in."""
    return audience_of([file.location], folders=name.count("/") + 1)
