"""The table of a model that a config describes, with no torch."""

from __future__ import annotations

import re
from math import prod

from ckpt_cli.core.data.computed import NoValues
from ckpt_cli.core.dtypes import BY_PRECISION, BY_SAFETENSORS_CODE, FLOAT32
from ckpt_cli.core.models.architecture import architectures_of, derived
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.folders import Surroundings
from ckpt_cli.core.models.hub_names.expected import expected_of
from ckpt_cli.core.models.model import BuiltModule, Model
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, Tensor


def described_by(config: ModelConfig, layout: str) -> Checkpoint | None:
    """It has no values. None unless the derived table knows every tensor of the config's class."""
    rivals = architectures_of(config)
    if len(rivals) != 1 or rivals[0].name != config.class_name:
        return None
    architecture, settings = rivals[0], config.settings
    expected = expected_of(architecture.name, settings)
    if not expected.is_whole or not expected.shapes:
        return None
    named = settings.get("dtype") or settings.get("torch_dtype")
    usual = next((each for each in BY_PRECISION.values() if each.name == named), FLOAT32)
    groups = Model(config_source=config, entries=expected.shapes).ties
    ordered = ([name for name in expected.shapes if name in group] for group in groups)
    firsts = {name: group[0] for group in ordered for name in group[1:]}
    entries = {}
    for name, sizes in expected.shapes.items():
        shape = tuple(size or 0 for size in sizes or ())
        dtype = BY_SAFETENSORS_CODE["I64"] if name.endswith("num_batches_tracked") else usual
        role = Role.BUFFER if name in expected.buffers else Role.TRAINABLE
        entries[name] = Tensor(shape, NoValues(dtype, prod(shape)), role, firsts.get(name))
    record, location = architecture.parts[0].record, config.location
    unsaved = [rf"^{re.escape(name)}$" for name in sorted(expected.unsaved)]
    built = BuiltModule(architecture.prefix, record.get("waived", ()), [*record.get("ignored", ()), *unsaved])
    note = f"The keys and shapes are those of {architecture.name} in transformers {derived()['transformers']}."
    model = Model(Surroundings(lambda: [location.parent]), config, built)
    return Checkpoint(location, layout, entries, save_folder=location.parent, notes=[note], model=model)
