"""A whole diffusers pipeline as one output: an image LoRA is merged into each part that it adapts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckpt_cli.core import limits
from ckpt_cli.core.adapters.image import image_lora_of
from ckpt_cli.core.containers.copies import checked_copy
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.audience import audience_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.files import MODEL_FILES
from ckpt_cli.core.models.config import read_config
from ckpt_cli.core.models.model_files import is_licence, model_files_in
from ckpt_cli.core.models.side_files import PIPELINE_INDEX
from ckpt_cli.core.options.exporting import ConvertOptions
from ckpt_cli.core.pipeline.export import Export, WrittenFile
from ckpt_cli.core.pipeline.steps import plan_export
from ckpt_cli.core.publish.write import Published, publish_tree
from ckpt_cli.core.runs.opening import open_checkpoint
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.table.gate import Gate, Remarks
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules
from ckpt_cli.core.writers.private import Redaction
from ckpt_cli.core.writers.writer import Destination

_WEIGHTS = re.compile(r"(model|(diffusion_)?pytorch_model)\b.*\.(safetensors|bin|json)")


def adapted_parts(checkpoint: Checkpoint, destination: Destination, options: ConvertOptions) -> list[str]:
    """Empty unless the output is to be a pipeline."""
    base = options.base
    if base is None or not options.merge_lora or options.adapter or not destination.is_folder:
        return []
    lora = image_lora_of(with_rules(checkpoint, options.keys)) if (base / PIPELINE_INDEX).is_file() else None
    return list(lora.components) if lora and "" not in lora.components else []


class PipelineExport:
    """It has what the commands ask of an `Export`."""

    def __init__(self, lora: Checkpoint, parts: list[str], destination: Destination, options: ConvertOptions) -> None:
        base, out = options.base, destination.location
        assert base is not None
        if options.write.workers.size > 1 or options.set or options.config or options.quantize:
            raise CkptError(
                "usage", "--distributed, --set, --config and --quantize are for one model, and this is a pipeline", base
            )
        listed = [name for name in read_config(base / PIPELINE_INDEX).settings if base.inside(name, base).is_folder()]
        if lacking := [name for name in parts if name not in listed]:
            message = f"has no {some_of(lacking)}, which the LoRA adapts"
            raise CkptError("base-differs", message, base, "Give the pipeline that it was trained on as --base.")
        self.destination, self._options = destination, options
        self._exports: dict[str, Export] = {}
        sources = {name: base / name for name in base.listing() if name == PIPELINE_INDEX or is_licence(name)}
        for name in listed:
            inner = replace(destination, location=out / name)
            if name in parts:
                self._exports[name] = plan_export(lora, inner, options.changed(adapter=name), options.dtype)
            elif options.dtype and any(map(MODEL_FILES.fullmatch, (base / name).listing())):
                plain = options.changed(base=None, merge_lora=False, side_file=(), **vars(KeyRules()))
                self._exports[name] = plan_export(open_checkpoint(base / name), inner, plain, options.dtype)
            else:
                sources |= {f"{name}/{file}": source for file, source in _files_of(base / name).items()}
        first = self._exports[parts[0]]
        self.type_name, self.merge, self._sources = (
            first.type_name,
            first.merge,
            [each.open() for each in sources.values()],
        )
        self._files = [*_copies(sources, Redaction(base, set()))]
        for name, export in self._exports.items():
            self._files += [replace(file, name=f"{name}/{file.name}") for file in export.bundle.files]
        entries = {
            f"{name}.{key}": each for name, part in self._exports.items() for key, each in part.table.entries.items()
        }
        notes = [f"{name}: {note}" for name in parts for note in self._exports[name].table.notes]
        self.table = amended(replace(first.table, notes=notes), entries)
        self.fingerprint = b""
        self._refuse_other_weights(listed)

    def _refuse_other_weights(self, parts: list[str]) -> None:
        out, names = self.destination.location, {file.name for file in self._files}
        held = (f"{part}/{name}" for part in parts if (out / part).is_folder() for name in (out / part).listing())
        if others := [name for name in held if name not in names and _WEIGHTS.fullmatch(name.partition("/")[2])]:
            message = f"already holds {some_of(others)}, which a loader might take for this pipeline's"
            raise CkptError("exists", message, out, "Move it away, or choose another output.")

    @property
    def files(self) -> list[WrittenFile]:
        return [WrittenFile(str(self.destination.location / file.name), file.nbytes) for file in self._files]

    def publish(self, gate: Gate) -> tuple[Published, Remarks]:
        def remarks_after(published: Published) -> Remarks:
            return gate.check([each for export in self._exports.values() for each in export.findings(published)])

        remarks_after(Published())
        inputs = [*self._sources, *(file for export in self._exports.values() for file in export.table.files)]
        published = publish_tree(self._files, self.destination.location, inputs, self._options.write, remarks_after)
        return published, remarks_after(published)


def _files_of(folder: Location) -> dict[str, Location]:
    """A release may have the same weights in several formats and precisions, of which a loader opens one."""
    names = [name for name, listed in folder.listing().items() if not listed.is_folder]
    weights = list(filter(MODEL_FILES.fullmatch, names)) or list(filter(_WEIGHTS.fullmatch, names))
    weights = [name for name in weights if ".safetensors" in name] or weights
    settings = [name for name in names if name == "scheduler_config.json"]
    return model_files_in([folder]).by_name | {name: folder / name for name in (*settings, *weights)}


def _copies(sources: Mapping[str, Location], redaction: Redaction) -> Iterator[OutputFile]:
    for name, source in sources.items():
        if name.endswith((".json", ".py", ".jinja")) and source.open().nbytes <= limits.TEXT_NBYTES:
            file = OutputFile.of(name, redaction.of_file(name, source.read_whole()))
            yield replace(file, audience=audience_of([source]))
        else:
            yield checked_copy(name, source.open())
