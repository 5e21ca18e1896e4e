"""An output on its way through the pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ckpt_cli.core.adapters.merging import MergeSummary
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.models.architecture import Architecture
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.model_files import ModelFiles
from ckpt_cli.core.models.side_files import SideFiles
from ckpt_cli.core.options.exporting import ConvertOptions
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.schemes import WRITTEN, Scheme
from ckpt_cli.core.writers.writer import Destination

if TYPE_CHECKING:
    from ckpt_cli.core.data.encoded import Fp8Matrix


@dataclass(frozen=True)
class Draft:
    """Each step returns it with a new table, or with one more fact that later steps need."""

    table: Checkpoint
    destination: Destination
    options: ConvertOptions
    dtype: DType | None
    """None leaves each tensor as it is."""
    source: Checkpoint
    """The table as it was read."""
    side: SideFiles = field(default_factory=SideFiles)
    """The base, and the folders that side files come from."""
    rules: KeyRules = field(default_factory=KeyRules)
    """The key rules that also hold for what comes from the base. None do once the keys have been mapped or merged."""
    source_names: Sequence[str] = ()
    """The keys as they were saved."""
    selected_from: Sequence[str] = ()
    """The keys that `rules` were applied to."""
    merge: MergeSummary | None = None
    files: ModelFiles = field(default_factory=ModelFiles)
    """The side files of a folder."""
    config: ModelConfig | None = None
    """The one that the output will be loaded by."""
    rival_classes: Sequence[str] = ()
    """The classes that have the table's keys, if there are several and the config names none of them."""
    module_files: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    """Weights that go into files of their own, by the names of those."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """What the source's header had, and the output's must keep."""
    has_mapped_names: bool = False
    """The source had a trainer's own names."""
    wants_hub_names: bool = False
    is_remote_code: bool = False
    architecture: Architecture | None = None
    """None unless the table is of a model that transformers has."""
    release: Checkpoint | None = None
    """The base under state-dict names, if it is a saved transformers model."""
    is_unmerged_adapter: bool = False
    """The table is an adapter's, so it is refused, and there is no sense in checking it against a model."""
    header: Mapping[str, Any] = field(default_factory=dict)
    """For a format that embeds its config."""
    matrices: Sequence[Fp8Matrix] = ()
    """The weights that have been quantized to FP8. Each knows its rounding error once it has been written."""

    @property
    def fp8(self) -> Scheme | None:
        return WRITTEN.get(self.options.quantize or "")

    @property
    def wants_numbers(self) -> bool:
        """Whether quantized weights are decoded. Otherwise their codes and scales keep every bit."""
        return self.options.dequantize or self.fp8 is not None or self.destination.writer.embeds_config

    def saying(self, notes: Sequence[str] = (), warnings: Sequence[Problem] = ()) -> Draft:
        return replace(self, table=amended(self.table, notes=notes, warnings=warnings))
