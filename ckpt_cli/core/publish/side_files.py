"""The files that go beside the weights in a folder output."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import Problem, some_of
from ckpt_cli.core.frameworks.huggingface import CONFIG, config_with_dtype
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.stream.engine import read_checked
from ckpt_cli.core.stream.output import OutputFile


def side_files_for(
    sources: Mapping[str, Location], dtype: DType, settings: Mapping[str, object], out: Location, force: bool
) -> tuple[list[OutputFile], list[Problem]]:
    """A file that the output folder already has is replaced only with `force`, and never if it is the source."""
    files, kept = [], []
    for name, source in sources.items():
        file = OutputFile.of(name, config_with_dtype(source, dtype, settings) if name == CONFIG else _content(source))
        existing = out / name
        if not existing.is_file():
            files.append(file)
        elif _content(existing) != read_checked(file.parts[0]):
            is_source = existing == source if out.is_remote else existing.real_path() == source.real_path()
            if force and not is_source:
                files.append(file)
            else:
                kept.append(name)
    message = f"keeps its own {some_of(kept)}, although this output calls for other content, such as its dtype"
    hint = "Write to a new folder. --force replaces such files too, unless they are the checkpoint's own."
    return files, [Problem("companion-kept", message, str(out), hint)] if kept else []


def _content(location: Location) -> bytes:
    file = location.open()
    return file.read(0, file.nbytes)
