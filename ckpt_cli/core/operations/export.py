"""From a finished table to a published model. Every command that writes weights ends here."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ckpt_cli.core.adapters.config import ADAPTER_CONFIG
from ckpt_cli.core.containers.metadata import AVERAGE_OF
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.health.finite import written_findings
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models.model_files import ModelFiles
from ckpt_cli.core.publish.bundle import Bundle
from ckpt_cli.core.publish.write import Published, WriteOptions, publish
from ckpt_cli.core.runs.scan import is_resume_point
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.table.gate import Gate, Remarks
from ckpt_cli.core.trainers.names import MODEL_FILES, OPTIMIZER, is_save_file
from ckpt_cli.core.writers.formats import DEFAULT_SHARD_NBYTES, Content, OutputKind, bundle_of
from ckpt_cli.core.writers.private import Redaction
from ckpt_cli.core.writers.side_files import side_files_for


@dataclass(frozen=True)
class Output:
    location: Location
    kind: OutputKind
    dtype: DType
    """For the config."""
    side_files: ModelFiles = field(default_factory=ModelFiles)
    max_shard_nbytes: int = DEFAULT_SHARD_NBYTES
    settings: Mapping[str, object] = field(default_factory=dict)
    """Other changes to the config."""


@dataclass(frozen=True)
class WrittenFile:
    path: str
    bytes: int


class Export:
    """Laid out when it is made, and written by `publish`."""

    def __init__(self, table: Checkpoint, output: Output, write: WriteOptions) -> None:
        self.output, self._write = output, write
        out, kind = output.location, output.kind
        if kind.is_folder:
            _refuse_another_save(out, table)
            _refuse_other_kind(out, kind)
        sources = output.side_files.by_name if kind.is_folder else {}
        redaction = Redaction(table.location, output.side_files.added)
        side_files, kept = side_files_for(sources, output.dtype, output.settings, out, write.force, redaction)
        client_state = redaction.of_client_state(table.client_state) if kind.format == "lightning" else {}
        self.table = amended(table, notes=redaction.notes)
        metadata = _provenance(table) | dict(write.metadata)
        content = Content(table.entries, client_state, table.module_versions, side_files, metadata)
        self._bundle: Bundle
        self._bundle, dropped = bundle_of(content, kind, out, output.max_shard_nbytes)
        self._findings = [*table.warnings, *kept, *dropped]

    @property
    def files(self) -> list[WrittenFile]:
        out, is_folder = self.output.location, self.output.kind.is_folder
        return [WrittenFile(str(out / file.name if is_folder else out), file.nbytes) for file in self._bundle.files]

    @property
    def fingerprint(self) -> bytes:
        """The same on workers that see the same checkpoint."""
        facts = [self.table.tag, [file.nbytes for file in self.table.files], self.files]
        return hashlib.sha256(repr(facts).encode()).digest()

    def publish(self, gate: Gate) -> tuple[Published, Remarks]:
        """NaN shows only while the weights are written, so the gate is passed again before anything appears."""

        def remarks_after(published: Published) -> Remarks:
            written = written_findings(published.non_finite, self.table.entries)
            return gate.check([*self._findings, *written], self.table.problems)

        remarks_after(Published())
        published = publish(self._bundle, self.output.location, self.table.files, self._write, remarks_after)
        return published, remarks_after(published)


def _refuse_another_save(out: Location, table: Checkpoint) -> None:
    """Weights that are written beside an optimizer would be resumed from, so they must be of the same save."""
    states = list(filter(OPTIMIZER.fullmatch, out.listing())) if out.is_folder() else []
    own = table.save_folder
    if states and not (own and (own == out or (not own.is_remote and own.real_path() == out.real_path()))):
        message = f"is another checkpoint's folder, and its {some_of(states)} does not belong with these weights"
        raise CkptError("would-lose", message, out, "Choose another output.")


def _refuse_other_kind(out: Location, kind: OutputKind) -> None:
    """`from_pretrained` adds a folder's adapter to that folder's model, and neither replaces the other."""
    names, is_adapter = out.listing() if out.is_folder() else {}, kind.format == "peft"
    if others := [name for name in names if (MODEL_FILES.fullmatch(name) if is_adapter else name == ADAPTER_CONFIG)]:
        new = "take for this adapter's base" if is_adapter else "add to these weights"
        message = (
            f"already holds {'a model' if is_adapter else 'an adapter'} ({some_of(others)}), which a loader would {new}"
        )
        raise CkptError("exists", message, out, "Move it away, or choose another output.")


def _provenance(table: Checkpoint) -> dict[str, str]:
    """An average's inputs, each named from its save's own folder on, since the output is made to be uploaded."""
    try:
        inputs = [each | {"path": _name_in_run(each["path"])} for each in json.loads(table.metadata[AVERAGE_OF])]
    except (KeyError, TypeError, ValueError, RecursionError):  # no average, or the record is not ours
        return {}
    return {AVERAGE_OF: json.dumps(inputs)}


def _name_in_run(path: str) -> str:
    *_, folder, name = "", *re.split(r"[/\\]", path)
    is_inside_save = is_save_file(name) or is_resume_point(folder, is_folder=True)
    return f"{folder}/{name}" if folder and is_inside_save else name
