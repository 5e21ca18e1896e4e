"""RoPE's table, which torchtitan 0.1 saves with a Llama's weights. It shows the run's base and scaling."""

from __future__ import annotations

import cmath

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.models.families.decoders import LLAMA, Decoder
from ckpt_cli.core.models.families.family import ConfigVerdict
from ckpt_cli.core.models.families.rotation import Rotation, are_close
from ckpt_cli.core.table.checkpoint import Checkpoint


def table_in(saved: Checkpoint, decoder: Decoder) -> str | None:
    """Its name. It has a row for each position, and a complex number for each pair of a head's rows."""
    tables = {name: each for name, each in saved.tensors.items() if name.rpartition(".")[2] == "freqs_cis"}
    whole = (name for name, each in tables.items() if "complex" in each.dtype.name and len(each.shape) == 2)
    return next((name for name in whole if min(tables[name].shape) > 1), None) if decoder.type is LLAMA else None


def verdict_of(saved: Checkpoint, name: str, decoder: Decoder) -> ConfigVerdict:
    size, rotation = 2 * saved.tensors[name].shape[1], Rotation(decoder)
    if size != decoder.size("head_dim"):
        return ConfigVerdict(
            contradictions=[f"its heads have {decoder.size('head_dim')} rows, and {name} is for {size}"]
        )
    frequencies = [cmath.phase(each) for each in saved.read(name, 1)]
    if are_close(frequencies, rotation.frequencies()):
        return ConfigVerdict()
    if frequencies[1] > 1e30 ** (-2 / size):
        theta = float(f"{frequencies[1] ** (-size / 2):.4g}")
        if theta and are_close(frequencies, rotation.frequencies_with(None, theta)):
            return ConfigVerdict(rotation.changes_for(None, theta))
    message = f"has another RoPE than the run, whose {name} is neither this nor a plain one"
    hint = "Give --base a folder whose config has the run's RoPE scaling."
    return ConfigVerdict(problems=[Problem("base-differs", message, str(decoder.config.location), hint)])
