"""What `prune` leaves in a checkpoint's folder: one torch file with the consolidated weights. See docs/prune.md."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ckpt_cli.core.containers.copies import has_crcs
from ckpt_cli.core.containers.metadata import SLIMMED, read_metadata
from ckpt_cli.core.containers.nodes import Ordered, TorchTensor
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.data.computed import widened
from ckpt_cli.core.dtypes import BY_NAME
from ckpt_cli.core.errors import Problem, UnsupportedError, if_readable
from ckpt_cli.core.io.location import File, Listed, Location
from ckpt_cli.core.layouts.files import table_of
from ckpt_cli.core.layouts.layout import Layout, Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Role, Tensor, Value, amended
from ckpt_cli.core.table.run import Engine, RunState, model_parallel_mesh

FORMAT = 1
_ENDING_NBYTES = 1 << 16
_AXES = ("tensor_parallel", "pipeline_parallel", "expert_parallel")
_DEEPSPEED_RECORD = {
    **{name: name for name in ("zero_stage", "world_size", "precision", "skipped_steps", "config", "excludes_frozen")},
    "global_steps": "step",
    "global_samples": "samples",
    "ds_version": "engine_version",
}
"""The format's name for each field of `RunState` that it keeps."""

Rest = Mapping[str, Mapping[Any, Any]]
"""By the path of each replaced file: what it held beside the weights, the client state and the optimizer's state."""


class Slimmed(Layout):
    titles: ClassVar = {"slimmed": "slimmed weights"}

    def owns(self, name: str) -> bool:
        return name == self.slimmed_name

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        file = file_of(source).open()
        metadata, saved = _opened(file)
        record = saved["record"]
        if options.key is not None and options.key.strip(".") != record["key"]:
            table = table_of(saved["client_state"], file.location, "torch", [file], options.key)
            return amended(table, warnings=_part_warnings(saved, options.key, file))
        trainer = record.get("trainer")
        return Checkpoint(
            source.location,
            "slimmed",
            {name: _entry(saved["state_dict"].get(name), facts) for name, facts in record["entries"].items()},
            [file],
            _run_in(record),
            saved["client_state"],
            saved["state_dict"].state,
            key=record["key"],
            metadata=metadata,
            framework=trainer and trainer["name"],
        )

    def counters(self, source: Source) -> Any:
        saved = _opened(file_of(source).open())[1]
        return saved["client_state"] | {"global_step": saved["record"]["step"]}


def _part_warnings(saved: Mapping[str, Any], key: str, file: File) -> list[Problem]:
    """`client_state` is the first rank's."""
    name, run = key.strip(".").partition(".")[0], _run_in(saved["record"])
    if any(name in map(str, held) for held in saved.get("rest", {}).values()):
        hint = "The other ranks' values are in this file too, under `rest`. Join them with torch."
        return [Problem("one-rank", f"has another `{name}` for each rank, and this is the first", str(file), hint)]
    if "rest" not in saved and run.is_deepspeed and _model_file_count(run) > 1:
        return [Problem("one-shard", f"has only the first rank's `{name}`, which may be a part", str(file))]
    return []


def _run_in(record: Mapping[str, Any]) -> RunState:
    if deepspeed := record["training"]:
        mesh = model_parallel_mesh(*(deepspeed[axis] for axis in _AXES))
        return RunState(
            Engine.DEEPSPEED, mesh=mesh, **{own: deepspeed[name] for name, own in _DEEPSPEED_RECORD.items()}
        )
    if trainer := record.get("trainer"):
        return RunState(Engine.TORCH, record["step"], trainer["world_size"] or 0, trainer["mesh"])
    return RunState()


def _run_record(checkpoint: Checkpoint) -> dict[str, Any]:
    run = checkpoint.run
    record: dict[str, Any] = {"training": None, "trainer": None}
    if run.is_deepspeed:
        record["training"] = {name: getattr(run, own) for name, own in _DEEPSPEED_RECORD.items()}
        record["training"] |= {axis: getattr(run, axis) for axis in _AXES}
    elif run.is_torch:
        record["trainer"] = {"name": checkpoint.framework, "world_size": run.world_size or None, "mesh": dict(run.mesh)}
    return record


def _model_file_count(run: RunState) -> int:
    replicas = run.world_size if run.zero_stage == 3 else 1
    return replicas * run.tensor_parallel * run.pipeline_parallel


def rest_of(source: Source) -> Rest | None:
    """None if it was slimmed by a release that kept only the first rank's client state."""
    rest: Rest | None = _opened(file_of(source).open())[1].get("rest")
    return rest


def file_of(source: Source) -> Location:
    return source.location / source.layout.slimmed_name


def require_known_format(metadata: Mapping[str, str], path: object) -> None:
    if metadata.get(SLIMMED, str(FORMAT)) != str(FORMAT):
        message = f"was slimmed in format {metadata[SLIMMED][:20]}, and this release reads format {FORMAT}"
        raise UnsupportedError("newer-format", message, path, "Install a later release of ckpt.")


def files_of_layout(source: Source, more: Collection[str] = ()) -> dict[str, Listed]:
    """What lies below the checkpoint's folder under a name of its layout, or one of `more`, less the slimmed file."""
    return {
        name: listed
        for name, listed in source.location.files().items()
        if name != source.layout.slimmed_name and (name in more or source.layout.owns_below(name))
    }


def left_to_remove(source: Source) -> list[str] | None:
    """The files that a killed prune did not get to. None if the folder is not a slimmed checkpoint.

    The slimmed file does not count while all that it replaces is still there, nor once a trainer has saved there anew.
    """
    if not file_of(source).is_file():
        return None
    if len(source.location.files()) == 1:
        return []
    replaced = _opened(file_of(source).open())[1]["record"]["replaced"]
    present = stamps(files_of_layout(source, replaced))

    def is_unchanged(name: str) -> bool:
        """A copy of the run has other times."""
        nbytes, modified, ending = replaced.get(name, (None,) * 3)
        is_as_large = nbytes == present[name][0]
        return is_as_large and (modified == present[name][1] or bool(ending and ending == _ending(source, name)))

    return list(present) if not present or (len(present) < len(replaced) and all(map(is_unchanged, present))) else None


def _ending(source: Source, name: str) -> str | None:
    """A digest of the end of a torch file, where its checksums are listed. Other files have none that would do."""
    with if_readable():
        file = (source.location / name).open()
        if has_crcs(file):
            nbytes = min(file.nbytes, _ENDING_NBYTES)
            return hashlib.sha256(file.read(file.nbytes - nbytes, nbytes)).hexdigest()[:32]
    return None


def stamps(files: Mapping[str, Listed]) -> dict[str, list[Any]]:
    return {name: [listed.nbytes, listed.modified] for name, listed in files.items()}


def slimmed_content(
    source: Source, checkpoint: Checkpoint, step: int | None, replaced: Mapping[str, Listed], rest: Rest | None
) -> dict[str, Any]:
    """A 16-bit tensor that consolidating widened is stored as it was."""
    state_dict = Ordered(state=checkpoint.module_versions)
    facts: dict[str, dict[str, Any]] = {}
    for name, entry in checkpoint.entries.items():
        if isinstance(entry, Absent):
            facts[name] = {"absent": entry.reason, "tied_to": entry.tied_to}
        elif isinstance(entry, Value):
            state_dict[name], facts[name] = entry.node, {}
        else:
            data = entry.data
            narrow = data.uncast if entry.stored_dtype.itemsize == 2 else data
            is_widened = widened(narrow).dtype is data.dtype is not narrow.dtype
            stored = TorchTensor.of(narrow if is_widened else data, entry.shape)
            state_dict[name] = state_dict.get(entry.tied_to, stored)
            facts[name] = {"role": entry.role.value, "tied_to": entry.tied_to, "widened": is_widened}
            facts[name]["held_as"] = entry.model_dtype and entry.model_dtype.name
    record = {
        "key": checkpoint.key,
        "step": step,
        **_run_record(checkpoint),
        "entries": facts,
        "replaced": {name: [*stamp, _ending(source, name)] for name, stamp in stamps(replaced).items()},
    }
    content = {"state_dict": state_dict, "client_state": dict(checkpoint.client_state), "record": record}
    return content if rest is None else content | {"rest": dict(rest)}


def _opened(file: File) -> tuple[dict[str, str], Any]:
    metadata = read_metadata(file)
    require_known_format(metadata, file)
    return metadata, read_torch(file)


def _entry(stored: Any, facts: Mapping[str, Any]) -> Entry:
    if "absent" in facts:
        return Absent(facts["absent"], tied_to=facts["tied_to"], is_untrained=True)
    if "role" not in facts:
        return Value(stored)
    tensor = Tensor(
        stored.shape, stored.data, Role(facts["role"]), facts["tied_to"], held_as=BY_NAME.get(facts["held_as"])
    )
    return replace(tensor, data=widened(tensor.data)) if facts["widened"] else tensor
