"""What `from_pretrained` would report of a table: the keys that are missing, unexpected or of another shape."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.models.architecture import Architecture, derived
from ckpt_cli.core.models.hub_names.expected import Expected, Sizes, expected_of
from ckpt_cli.core.models.hub_names.fitting import is_old_buffer, is_value_head
from ckpt_cli.core.models.hub_names.saving import dropped_on_loading
from ckpt_cli.core.models.ties import remade_on_loading
from ckpt_cli.core.names import EMBEDDING
from ckpt_cli.core.table.checkpoint import Checkpoint, is_extra_state

_ONLY_FOR_TRAINING = ("num_batches_tracked", "masked_spec_embed")
"""No output in eval mode depends on these, and releases such as wav2vec2-base-960h lack them."""


@dataclass(frozen=True)
class LoadReport:
    expected: Expected
    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()
    reshaped: Sequence[tuple[str, tuple[int, ...], Sizes]] = ()
    """Each name with the shape that it has, and the one that the config gives."""

    @property
    def fault_count(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.reshaped)

    @property
    def is_proven(self) -> bool:
        """No fault was found, and the derived table knows every module."""
        return not self.fault_count and not self.expected.open_modules

    def confirms(self, module: str) -> bool:
        return not self.fault_count and not self.expected.is_open(module)

    def __str__(self) -> str:
        shapes = [f"{name} {shape_text(own)} against {_sizes_text(sizes)}" for name, own, sizes in self.reshaped]
        effects = (("make up", self.missing), ("drop", self.unexpected), ("reject", shapes))
        return "; and ".join(f"{verb} {folded_text(names, 3)}" for verb, names in effects if names)


def _sizes_text(sizes: Sizes) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"


def load_report(table: Checkpoint, architecture: Architecture, in_release: Collection[str] = ()) -> LoadReport:
    """`table` has state-dict names. What a release holds too is no surprise to that model's loaders."""
    settings = architecture.config.settings
    is_rebuilt = settings.get("quantization_config") or settings.get("fusion_config") or settings.get("pruned_heads")
    if is_rebuilt or any(tensor.is_quantized for tensor in table.tensors.values()):
        return LoadReport(Expected(open_modules={""}))  # the loader swaps such a model's layers for others
    expected = expected_of(architecture.name, settings)
    held, unexpected, reshaped = set(), [], []
    for name, tensor in table.tensors.items():
        spellings = architecture.spellings(name)
        own = next((each for each in spellings if each in expected.shapes), name)
        held.add(own)
        if not expected.fits(own, tensor.shape):
            reshaped.append((name, tensor.shape, expected.shapes[own] or ()))
        is_placed = any(expected.has_place_for(each) or each in expected.unsaved for each in spellings)
        if not (is_placed or name in in_release or is_old_buffer(name, tensor)):
            unexpected.append(name)
    missing = _needed([name for name in expected.shapes if name not in held], held, architecture)
    return LoadReport(expected, missing, _unforeseen(unexpected, table, architecture), reshaped)


def _needed(lacking: Sequence[str], held: Collection[str], architecture: Architecture) -> list[str]:
    if not lacking:
        return []
    remade = remade_on_loading(held, lacking, architecture)
    if any(map(EMBEDDING.search, held)):  # an encoder and a decoder share theirs even if the head is untied
        remade.update(name for name in architecture.tied_names if EMBEDDING.search(name))
    remade.update(architecture.parts[0].record.get("unsaved", ()))
    return [
        name
        for name in lacking
        if not (name in remade or architecture.matches("waived", name) or name.endswith(_ONLY_FOR_TRAINING))
    ]


def _unforeseen(names: Sequence[str], table: Checkpoint, architecture: Architecture) -> list[str]:
    predicting: Collection[str] = ()
    if names and any(part.settings.get("num_nextn_predict_layers") for part in architecture.parts):
        predicting = dropped_on_loading(table, architecture)
    return [
        name
        for name in names
        if not (architecture.matches("ignored", name) or is_extra_state(name) or is_value_head(name))
        if name not in predicting
    ]


def without_bare_models(report: LoadReport, architecture: Architecture) -> LoadReport:
    """Releases keep a pooler that their own class does without, and `AutoModel` loads it."""
    bare: Mapping[str, str] = derived()["auto"]["MAPPING"]
    class_name = bare.get(architecture.config.model_type or "")
    if not report.unexpected or class_name in (None, architecture.name):
        return report
    shapes = expected_of(str(class_name), architecture.config.settings).shapes
    left = [name for name in report.unexpected if name.removeprefix(architecture.prefix) not in shapes]
    return LoadReport(report.expected, report.missing, left, report.reshaped)
