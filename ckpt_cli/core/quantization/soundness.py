"""Whether a loader gets the weights from codes as they are stored. Each check speaks only where it knows."""

from __future__ import annotations

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.quantization.decoding import BrokenScalesError, OtherBlocksError, decoded
from ckpt_cli.core.quantization.reading import codes_in, states_of, unpaired
from ckpt_cli.core.quantization.settings import (
    READ_METHODS,
    block_shapes_in,
    method_in,
    quantization_in,
    weight_groups_in,
)
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.schemes import Scheme

Form = tuple[Scheme, frozenset[str]]
"""A scheme, and the ends of the names that its scales are stored under."""

# Shapes do not tell a group that is a whole row from a channel.
_STRATEGIES = {
    Scheme.FP8_BLOCK: ("block", "group"),
    Scheme.FP8_CHANNEL: ("channel", "group"),
    Scheme.FP8_TENSOR: ("tensor",),
}


def forms_in(table: Checkpoint) -> set[Form]:
    """Of the schemes that are read."""
    found = (each.quantization for each in codes_in(table).values())
    return {(each.scheme, frozenset(each.scales)) for each in found if each and each.scheme.is_read}


def broken_weights(table: Checkpoint, config: ModelConfig | None) -> Problem | None:
    """Weights that have lost their codes or scales, if `config` names a method that is read."""
    codes = codes_in(table)
    # DeepSpeed leaves out the state that bitsandbytes keeps outside of parameters, and resumes without it.
    if method_in(config) not in READ_METHODS or table.run.is_deepspeed or not forms_in(table):
        return None
    names = [name for name in unpaired(table) if not _is_beside_its_weight(name, table)]
    names += [name for name, each in codes.items() if each.quantization and not each.quantization.scales]
    names += _failing(table, config, BrokenScalesError)
    if not names:
        return None
    message = f"has quantized weights whose codes or scales are lost or cut short: {folded_text(names, 3)}"
    hint = "Copy the model's files again, or quantize it again."
    return Problem("quantized", message, str(table.location), hint, tensors=tuple(names))


def _is_beside_its_weight(name: str, table: Checkpoint) -> bool:
    return name.rpartition("_scale")[0] in table.entries


def other_blocks(table: Checkpoint, config: ModelConfig) -> str | None:
    """Says of the first such weight that its blocks are not those of `config`."""
    reasons = _failing(table, config, OtherBlocksError)
    return next((f"{name}: {reason}" for name, reason in reasons.items()), None)


def _failing(table: Checkpoint, config: ModelConfig | None, kind: type[ValueError]) -> dict[str, str]:
    codes = {name: each for name, each in codes_in(table).items() if each.scheme and each.scheme.is_read}
    blocks, states, reasons = block_shapes_in(config), states_of(codes), {}
    for name, tensor in codes.items():
        try:
            decoded(tensor, blocks, states.get(name, b""))
        except ValueError as error:
            if isinstance(error, kind):
                reasons[name] = str(error)
    return reasons


def takes(config: ModelConfig, form: Form) -> bool:
    """Whether the loader that `config` names looks for codes of this form."""
    (scheme, leaves), method, settings = form, method_in(config), quantization_in(config)
    if method == "bitsandbytes":
        if scheme is Scheme.INT8:
            return not settings.get("load_in_4bit")
        return scheme in (Scheme.NF4, Scheme.FP4) and not settings.get("load_in_8bit")
    if method == "fp8":
        return scheme.is_fp8 and not (settings.get("weight_block_size") and "weight_scale" in leaves)
    if method == "compressed-tensors":
        if not scheme.is_fp8 or "weight_scale_inv" in leaves:
            return False
        strategies = [each.get("strategy") for each in weight_groups_in(config)]
        return not strategies or any(each is None or each in _STRATEGIES[scheme] for each in strategies)
    return method == "mxfp4" and scheme is Scheme.MXFP4
