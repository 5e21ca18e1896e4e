"""The end of the pipeline: a finished draft is laid out by its writer, and published."""

from __future__ import annotations

import fnmatch
import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from glob import escape

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.config import ADAPTER_CONFIG
from ckpt_cli.core.containers.metadata import AVERAGE_OF
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.health.finite import written_findings
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.files import MODEL_FILES
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.publish.write import Published, publish
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, Value, amended, is_extra_state
from ckpt_cli.core.table.gate import Gate, Remarks
from ckpt_cli.core.trainers.registry import is_resume_point, is_save_file, role_of
from ckpt_cli.core.trainers.trainer import FileRole
from ckpt_cli.core.writers.private import Redaction
from ckpt_cli.core.writers.safetensors import SafetensorsWriter
from ckpt_cli.core.writers.side_files import side_files_for
from ckpt_cli.core.writers.writer import DEFAULT_SHARD_NBYTES, Content, Writer


@dataclass(frozen=True)
class WrittenFile:
    path: str
    bytes: int


class Export:
    """Laid out when it is made, and written by `publish`."""

    def __init__(self, draft: Draft, metadata: Mapping[str, str] | None = None) -> None:
        """`metadata` is noted in each weights file."""
        table, destination, options = draft.table, draft.destination, draft.options
        out, writer = destination.location, destination.writer
        self.destination, self.merge, self._options = destination, draft.merge, options
        self._matrices = draft.matrices
        self.dtype = draft.dtype or _commonest_dtype(table)
        if destination.is_folder:
            _refuse_another_save(out, table)
            _refuse_other_kind(out, writer.is_adapter)
            _refuse_preferred_weights(out)
        if writer.holds_client_state and table.run.lost_settings:
            message = f"is missing or damaged, and has the hyperparameters that {writer.title} needs"
            hint = "Take another checkpoint, or write the weights alone, as to a .safetensors file."
            raise CkptError("missing-file", message, table.run.lost_settings, hint)
        redaction = Redaction(table.location, draft.files.added)
        settings = draft.config.settings if draft.config else draft.side.settings
        side_files, kept = side_files_for(draft.files.by_name, self.dtype, settings, out, options.force, redaction)
        side_files += [SafetensorsWriter().file(name, Content(each)) for name, each in draft.module_files.items()]
        entries, dropped = _storable(table, writer)
        content = Content(
            entries,
            {**_provenance(table), **(metadata or {}), **draft.metadata},
            table.module_versions,
            redaction.of_client_state(table.client_state) if writer.holds_client_state else {},
            draft.config,
            side_files,
            options.max_shard_size or DEFAULT_SHARD_NBYTES,
            draft.header,
        )
        self.table = amended(table, notes=redaction.notes)
        self.bundle = destination.bundle(content)
        self._findings = [*table.warnings, *kept, *dropped]

    @property
    def type_name(self) -> str:
        is_packaged = self.destination.writer.embeds_config
        return self._options.quantize if is_packaged and self._options.quantize else self.dtype.name

    @property
    def files(self) -> list[WrittenFile]:
        out, is_folder = self.destination.location, self.destination.is_folder
        return [WrittenFile(str(out / file.name if is_folder else out), file.nbytes) for file in self.bundle.files]

    def largest_error(self) -> float | None:
        """Of the weights that were quantized to FP8 while they were written. Every worker must call it."""
        if not self._matrices:
            return None
        shares = self._options.write.workers.together(lambda: [each.relative_error for each in self._matrices])
        errors = [error for share in shares for error in share if error is not None]
        return round(max(errors), 4) if errors else None

    @property
    def fingerprint(self) -> bytes:
        """The same on workers that see the same checkpoint."""
        facts = [self.table.tag, [file.nbytes for file in self.table.files], self.files]
        return hashlib.sha256(repr(facts).encode()).digest()

    def findings(self, published: Published) -> list[Problem]:
        return [*self._findings, *written_findings(published.non_finite, self.table.entries)]

    def publish(self, gate: Gate) -> tuple[Published, Remarks]:
        """NaN shows only while the weights are written, so the gate is passed again before anything appears."""

        def remarks_after(published: Published) -> Remarks:
            return gate.check(self.findings(published), self.table.problems)

        remarks_after(Published())
        out, write = self.destination.location, self._options.write
        published = publish(self.bundle, out, self.table.files, write, remarks_after)
        return published, remarks_after(published)


def _commonest_dtype(table: Checkpoint) -> DType:
    sizes = Counter({FLOAT32: 0})
    for tensor in table.tensors.values():
        sizes[tensor.dtype] += tensor.numel if tensor.holds_numbers else 0
    return sizes.most_common(1)[0][0]


def _storable(table: Checkpoint, writer: Writer) -> tuple[Mapping[str, Tensor | Value], list[Problem]]:
    """The entries that the format can hold, and a refusal for those that it cannot."""
    if not table.tensors:
        raise CkptError("no-tensors", "no tensor is left to write")
    if not table.values:
        return table.tensors, []
    if writer.holds_objects:
        return {name: entry for name, entry in table.entries.items() if isinstance(entry, Tensor | Value)}, []
    objects = list(table.values)
    message = f"{writer.title} holds only tensors, and has no place for this extra state: {folded_text(objects)}"
    globs = dict.fromkeys("*_extra_state" if is_extra_state(name) else escape(name) for name in objects)
    flags = hints.arguments(*(word for glob in list(globs)[:8] for word in ("--exclude", glob)))
    hint = f"A torch output (.pt) keeps it. If the model does without it, add {flags}"
    return table.tensors, [Problem("extra-state-dropped", message, hint=hint, tensors=tuple(objects))]


def _refuse_another_save(out: Location, table: Checkpoint) -> None:
    """Weights that are written beside an optimizer would be resumed from, so they must be of the same save."""
    states = [name for name in out.listing() if role_of(name) is FileRole.OPTIMIZER] if out.is_folder() else []
    own = table.save_folder
    if states and not (own and (own == out or (not own.is_remote and own.real_path() == out.real_path()))):
        message = f"is another checkpoint's folder, and its {some_of(states)} does not belong with these weights"
        raise CkptError("would-lose", message, out, "Choose another output.")


def _refuse_preferred_weights(out: Location) -> None:
    """vLLM loads Mistral's own files where a folder has any, and no others."""
    if names := fnmatch.filter(out.listing() if out.is_folder() else {}, "consolidated*.safetensors"):
        message = f"already holds {some_of(names)}, which some servers would load in place of these weights"
        raise CkptError("exists", message, out, "Move it away, or choose another output.")


def _refuse_other_kind(out: Location, is_adapter: bool) -> None:
    """`from_pretrained` adds a folder's adapter to that folder's model, and neither replaces the other."""
    names = out.listing() if out.is_folder() else {}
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
