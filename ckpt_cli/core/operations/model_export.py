"""From a table of a whole model to what is written: its dtypes, its names, its side files, and a check of all three."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models.architecture import Architecture, architecture_of, derived
from ckpt_cli.core.models.config import CONFIG, ModelConfig
from ckpt_cli.core.models.hub_names import to_hub, to_state_dict
from ckpt_cli.core.models.hub_names.fitting import adapter_misfit, base_misfits, is_value_head, misfits, unwrapped
from ckpt_cli.core.models.hub_names.saving import (
    dropped_on_loading,
    kept_in_fp32,
    never_saved,
    stale_buffers,
    tied_copies,
)
from ckpt_cli.core.models.model_files import ModelFiles
from ckpt_cli.core.models.side_files import SideFiles, missing_code, saved_beside
from ckpt_cli.core.operations.export import Export, Output
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import without
from ckpt_cli.core.transforms.cast import in_dtype
from ckpt_cli.core.transforms.mending import with_mended_config
from ckpt_cli.core.writers.formats import DEFAULT_SHARD_NBYTES, OutputKind

NAMES = ("hub", "state-dict")
_HUGGING_FACE = ("trainer", "accelerate")


@dataclass(frozen=True)
class ModelOptions:
    dtype: DType | None = FLOAT32
    """None leaves each tensor as it is."""
    names: str | None = None
    """One of `NAMES`. None means hub names for a safetensors folder with a transformers config."""
    max_shard_nbytes: int = DEFAULT_SHARD_NBYTES
    write: WriteOptions = field(default_factory=WriteOptions)
    copy_tied: bool = False
    """Write every tied name, even those that `save_pretrained` leaves out."""
    carried: KeyRules | None = field(default_factory=KeyRules)
    """Chooses among the tensors that only the base has. None takes none of them."""


def export_model(table: Checkpoint, out: Location, kind: OutputKind, side: SideFiles, options: ModelOptions) -> Export:
    """`table` may have either naming. A computed tensor's `copy` says in which dtype the model held it."""
    if options.names not in (None, *NAMES):
        raise CkptError("usage", f"--names {options.names} is not known", hint=f"Choose from: {', '.join(NAMES)}.")
    side = side.with_config_in(out) if kind.is_folder else side
    files, table = side.chosen(table, out) if kind.is_folder else (ModelFiles(), table)
    config = side.config() if kind.is_folder or options.names == "hub" else None
    is_transformers = config is not None and config.model_type is not None
    if options.names == "hub" and not is_transformers:
        message = f"--names hub needs a transformers {CONFIG}, and there is none beside the checkpoint"
        raise CkptError("usage", message, table.location, "--base FOLDER gives one.")
    is_hub = is_transformers and (options.names == "hub" or (not options.names and kind.format == "safetensors"))
    if config is None:
        table = table if options.dtype is None else in_dtype(table, options.dtype)
        if kind.is_folder and table.framework in _HUGGING_FACE:
            table = amended(
                table, notes=["Found no config.json, which `from_pretrained` needs; --base FOLDER has one."]
            )
    else:
        if kind.is_folder and is_transformers:
            table, changes = with_mended_config(table, config)
            side = replace(side, settings={**side.settings, **changes})
            config = replace(config, settings={**config.settings, **changes})
        table = _Model(config, side, options, files).finished(table, is_hub)
    stem = "diffusion_pytorch_model" if config is not None and config.is_diffusers else None
    dtype = options.dtype or _commonest_dtype(table)
    output = Output(out, replace(kind, stem=stem), dtype, files, options.max_shard_nbytes, side.settings)
    return Export(table, output, options.write)


def _commonest_dtype(table: Checkpoint) -> DType:
    sizes = Counter({FLOAT32: 0})
    for tensor in table.tensors.values():
        sizes[tensor.dtype] += tensor.numel if tensor.holds_numbers else 0
    return sizes.most_common(1)[0][0]


class _Model:
    def __init__(self, config: ModelConfig, side: SideFiles, options: ModelOptions, files: ModelFiles) -> None:
        self._config, self._options, self._files = config, options, files
        self._base, self._release = side.base, side.release()

    def finished(self, table: Checkpoint, is_hub: bool) -> Checkpoint:
        config = self._config
        table = self._with_code_checked(table)
        if config.is_a_models and (problem := adapter_misfit(table, config)):
            return amended(self._cast(table, None), warnings=[problem])
        is_remote = self._is_remote_code(table)
        table = unwrapped(table, config) if is_hub and not is_remote else table
        architecture = None if is_remote else architecture_of(config, table.entries)
        table = self._cast(table, architecture)
        if architecture is None:
            return amended(table, warnings=list(self._check_unknown(table, is_hub and not is_remote)))
        base = None
        with contextlib.suppress(UnsupportedError):
            base = to_state_dict(self._release, config, like=table) if self._release else None
        heads = [name for name in table.tensors if is_value_head(name) and not architecture.may_have(name)]
        notes = (
            [f"{architecture.name} has no value head, so it will not load {folded_text(heads, 3)}."] if heads else []
        )
        table = amended(table, notes=notes, warnings=self._check(without(table, set(heads)), architecture, base))
        return self._as_released(table, architecture, base) if is_hub else table

    def _is_remote_code(self, table: Checkpoint) -> bool:
        """Many configs name code of their own though transformers has the model, and the run may have used either."""
        config = self._config
        classes = [name for auto, name in config.remote_classes.items() if auto.startswith("AutoModel")]
        if not classes or config.class_name not in derived()["classes"]:
            return bool(classes)
        if self._release is not None:
            return table.entries.keys() <= self._release.entries.keys()
        # Only a model that was built from remote code saves that code with itself.
        return any((config.location.parent / f"{name.rpartition('.')[0]}.py").is_file() for name in classes)

    def _check(self, table: Checkpoint, architecture: Architecture, base: Checkpoint | None) -> list[Problem]:
        """`base` is the release under state-dict names."""
        try:
            in_memory = to_state_dict(table, self._config)
        except UnsupportedError as error:
            if error.kind == "missing-weights":
                return list(error.problems)
            return list(self._check_unknown(table, is_mapping_due=False))
        problems = list(misfits(in_memory, architecture, base.entries if base else ()))
        if base is not None:
            loaded = without(
                base, dropped_on_loading(base, architecture_of(base.model.config, base.entries) or architecture)
            )
            problems += base_misfits(in_memory, loaded, architecture)
        return problems

    def _cast(self, table: Checkpoint, architecture: Architecture | None) -> Checkpoint:
        dtype = self._options.dtype
        if dtype is None:
            return table
        kept = kept_in_fp32(table, dtype, architecture, self._base) if self._config.is_a_models else ()
        notes = [f"Kept in fp32, as the model holds them so: {folded_text(kept, 3)}."] if kept else []
        return amended(in_dtype(table, dtype, kept), notes=notes)

    def _as_released(self, table: Checkpoint, architecture: Architecture, base: Checkpoint | None) -> Checkpoint:
        """`base` is the release under state-dict names."""
        needless = never_saved(table, architecture)
        needless |= set() if self._options.copy_tied else tied_copies(table, architecture)
        needless -= {architecture.spelled(name) for name in base.entries} if base else set()
        needless |= stale_buffers(table, architecture)
        own = without(table, needless)
        pattern = self._release
        is_open = pattern is None and architecture.has_variants and own.model.under(self._config).naming != "hub"
        if is_open and (beside := saved_beside(table)) and beside.model.under(self._config).naming == "hub":
            pattern = beside
        saved = to_hub(own, self._config, pattern)
        notes = [f"Left out, as `save_pretrained` does: {folded_text(sorted(needless), 3)}."] if needless else []
        if saved is not own:
            source = f"in {pattern.location}" if pattern else f"transformers {_version()} saves them"
            notes += [f"The tensors are named and shaped as {source}; --names state-dict keeps the run's names."]
        if is_open and pattern is None:
            notes += [
                "Releases of this model differ in their prefixes or shapes, and other loaders than transformers 5 "
                "may know only the release's. --base MODEL gives the output that one's."
            ]
        return self._with_carried(amended(saved, notes=notes), architecture)

    def _with_carried(self, table: Checkpoint, architecture: Architecture) -> Checkpoint:
        base, keys = self._release, self._options.carried
        config = base.model.config if base else None
        if base is None or config is None or keys is None or config.class_name != self._config.class_name:
            return table
        dropped = dropped_on_loading(base, architecture_of(config, base.entries) or architecture)
        held = {spelling for name in table.entries for spelling in architecture.spellings(name)}
        offered = [name for name in base.tensors if name in dropped and name not in held]
        table = _with_rules_used(table, KeyRules(exclude=keys.exclude), offered)
        if not (names := list(filter(keys.keeps, offered))):
            return table
        if config.settings.get("quantization_config") != self._config.settings.get("quantization_config"):
            note = f"Did not take {folded_text(names, 3)} from {base.location}, which is quantized otherwise."
            return amended(table, notes=[note])
        entries = {name: replace(base.tensors[name], tied_to=None) for name in names}
        if (dtype := self._options.dtype) is not None:
            entries = in_dtype(replace(base, entries=entries), dtype, kept_in_fp32(base, dtype, None, None)).tensors
        note = (
            f"Took {counted(len(names), 'untrained tensor')} from {base.location} that transformers drops on loading, "
            f"and that other loaders may use: {folded_text(names, 3)}."
        )
        files = [*table.files, *(file for file in base.files if file not in table.files)]
        return amended(replace(table, files=files), {**table.entries, **entries}, [note])

    def _check_unknown(self, table: Checkpoint, is_mapping_due: bool) -> Iterator[Problem]:
        """Without the model's own names, only a base can show whether these are right."""
        config, base = self._config, self._base
        if base is not None and config.is_a_models and not base.run.is_deepspeed:
            first = next(iter(base.tensors), "")
            prefix = next((name.removesuffix(first) for name in table.tensors if name.endswith(f".{first}")), "")
            # `from_pretrained` takes a base model's weights into a model with a head.
            if config.model_type and prefix.count(".") == 1:
                base = replace(base, entries={prefix + name: entry for name, entry in base.entries.items()})
            yield from base_misfits(table, base, None)
        elif is_mapping_due and not str(config.settings.get("transformers_version", "4")).startswith(("2", "3", "4")):
            message = (
                f"is for '{config.model_type}', which transformers {_version()} does not have, "
                "so the names were kept, and may not be those that `save_pretrained` writes"
            )
            hint = "--base MODEL compares them with a release's, and --names state-dict says that they are meant."
            yield Problem("unknown-model", message, str(config.location), hint)

    def _with_code_checked(self, table: Checkpoint) -> Checkpoint:
        """A run that used transformers' own class keeps its config's `auto_map`, but saves none of that code."""
        config, missing = self._config, self._files.missing_code
        is_built_in = config.class_name in derived()["classes"] and not self._is_remote_code(table)
        spare = [name for name, named_by in missing.items() if is_built_in and named_by == config.location]
        note = f"Found no {some_of(spare)}, so load it as transformers' own class, without `trust_remote_code`."
        needed = {name: named_by for name, named_by in missing.items() if name not in spare}
        return amended(table, notes=[note] if spare else [], warnings=missing_code(needed))


def _with_rules_used(table: Checkpoint, rules: KeyRules, names: list[str]) -> Checkpoint:
    """A rule that matched none of the checkpoint's keys has had its effect if it matches one of `names`."""
    every, idle = ({problem.message for problem in rules.unused(each)} for each in ((), names))
    return replace(table, warnings=[each for each in table.warnings if each.message not in every - idle])


def _version() -> str:
    return str(derived()["transformers"])
