"""A LoRA adapter as GGUF, for llama.cpp's `--lora`.

llama.cpp has one alpha for a file. So each layer's true scale is folded into its B, and alpha 0 turns scaling off.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.finding import named_base, unlike_named_base
from ckpt_cli.core.adapters.layers import Adapter, AdapterLayer, adapter_of
from ckpt_cli.core.adapters.mergeable import require_mergeable
from ckpt_cli.core.data.casts import same_bytes
from ckpt_cli.core.data.computed import Sum, cast
from ckpt_cli.core.data.pieces import Zeros
from ckpt_cli.core.errors import CkptError, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.gguf.families import OUTPUT, TOKENS
from ckpt_cli.core.gguf.model import require_family
from ckpt_cli.core.gguf.text_model import TextModel, config_in_header, text_name
from ckpt_cli.core.gguf.types import in_types, type_keys
from ckpt_cli.core.layouts.gguf import GGUF
from ckpt_cli.core.models.families.decoders import EMBEDDING, HEAD
from ckpt_cli.core.models.side_files import side_files_of
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended
from ckpt_cli.core.transforms.cast import trained_dtype
from ckpt_cli.core.transforms.packaging import Package, PackageRequest


def gguf_adapter(request: PackageRequest) -> Package:
    table, side, config = request.table, request.side, request.adapter_config
    assert config is not None
    if request.base is None and (named := named_base(config)):
        side = side_files_of(request.source, named)
    base = side.base
    if base is not None and base.layout == GGUF:
        model, base = require_family(request, config_in_header(base)), None
    else:
        model = require_family(request, (base and base.model.config) or side.config())
    request.gate.check(table.warnings)
    if config.method != "LORA":
        raise _needs_merge(request, [f"it is {config.method}, and not LoRA"])
    adapter = adapter_of(table, None, config)
    if reasons := list(_beyond_factors(adapter, config, model, base)):
        raise _needs_merge(request, reasons)
    require_mergeable(config, has_whole_base=False)
    if base is not None and request.base:
        table = amended(table, warnings=unlike_named_base(request.source, base, config))
    dtype = request.dtype or trained_dtype(table)
    header = {
        "general.architecture": model.family.architecture,
        "general.type": "adapter",
        **type_keys(dtype),
        "adapter.type": "lora",
        "adapter.lora.alpha": 0.0,
    }
    return Package(in_types(amended(table, gguf_factors(adapter, config, model)), dtype), header)


def gguf_factors(adapter: Adapter, config: AdapterConfig, model: TextModel) -> dict[str, Tensor]:
    factors: dict[str, Tensor] = {}
    for layer in adapter.layers:
        a, b = _fitting_factors(adapter, layer, config, model)
        if layer.is_embedding:  # llama.cpp looks up a token's row of A
            a = cutting.transpose(a, 0, 1)
        scale = config.scale_for(layer.module)
        b = replace(b, data=Sum([b.data], 1 / scale) if scale else Zeros(b.dtype, b.numel))
        # B has the rows of the weight, so the weight's rule gives it its name and the order of its rows.
        alone = Checkpoint(adapter.checkpoint.location, GGUF, {_weight_of(layer): b})
        ((name, b),) = model.mapped(alone).tensors.items()
        factors |= {f"{name}.lora_a": Tensor(a.shape, a.data, a.role), f"{name}.lora_b": b}
    return factors


def _weight_of(layer: AdapterLayer) -> str:
    return f"{text_name(layer.module)}.weight"


def _fitting_factors(
    adapter: Adapter, layer: AdapterLayer, config: AdapterConfig, model: TextModel
) -> tuple[Tensor, Tensor]:
    name, path = _weight_of(layer), model.decoder.config.location
    if not layer.factors or not set(layer.factors) <= adapter.checkpoint.tensors.keys():
        raise CkptError("missing-tensor", f"lacks a factor of {layer.module}", adapter.checkpoint.location)
    a, b = map(adapter.tensor, layer.factors)
    rank, shape = config.value_for("r", layer.module), model.decoder.shapes.get(name, ())
    if a.shape[:1] != (rank,) or b.shape[1:] != (rank,):
        raise config.bad(f"gives {layer.module} the rank {rank}, but its A is {shape_text(a.shape)}")
    product = (*b.shape[:1], *a.shape[1:])
    if product != (shape[::-1] if layer.is_embedding else shape):
        found = f"makes it {shape_text(shape)}" if shape else "has no such weight"
        message = f"is not the adapter's base: the update of {name} is {shape_text(product)}, and this model {found}"
        raise CkptError("base-differs", message, path, "Give the model that the adapter was trained on as --base.")
    return a, b


def _beyond_factors(
    adapter: Adapter, config: AdapterConfig, model: TextModel, base: Checkpoint | None
) -> Iterator[str]:
    """Why two factors for each weight would not give the trained model."""
    layers = adapter.layers
    if extras := sorted({part for layer in layers for part in layer.keys if part not in layer.factor_parts}):
        yield f"it has {', '.join(extras)} beside the factors"
    if config["target_parameters"]:
        yield "it adapts parameters, such as fused experts, and not layers"
    elif experts := [layer.module for layer in layers if ".experts." in layer.module or "_moe." in layer.module]:
        yield f"it adapts experts or their router: {folded_text(experts, 2)}"
    if vision := [layer.module for layer in layers if "vision_tower." in layer.module or "projector." in layer.module]:
        yield f"it adapts the vision model: {folded_text(vision, 2)}"
    if model.is_tied and (tied := [each.module for each in layers if _weight_of(each) in (EMBEDDING, HEAD)]):
        yield f"it adapts {folded_text(tied)}, and llama.cpp has one tensor for the tied {TOKENS} and {OUTPUT}"
    if whole := [*adapter.copies, *adapter.outside, *_unlike_base(adapter, base)]:
        yield f"it holds whole weights: {folded_text(whole, 3)}"


def _unlike_base(adapter: Adapter, base: Checkpoint | None) -> list[str]:
    """PEFT saves an adapted embedding's frozen weights too. They can be left out if the base has just those."""
    own, theirs = adapter.checkpoint.tensors, base.tensors if base else {}
    return [
        name
        for name, key in adapter.held.items()
        if not (key in own and name in theirs and _is_same(own[key], theirs[name]))
    ]


def _is_same(one: Tensor, other: Tensor) -> bool:
    """All values are read, since training may have changed a few rows. Loading may have rounded either side."""
    if one.shape != other.shape or not (one.holds_numbers and other.holds_numbers):
        return False
    dtype, verdicts = min(one.stored_dtype, other.stored_dtype, key=lambda each: each.itemsize), set()

    def visit(row: int, start: int, buffers: Sequence[memoryview]) -> None:
        verdicts.add(same_bytes(*buffers))

    with Stream() as stream:
        stream.scan("Comparing", [[cast(one.data, dtype), cast(other.data, dtype)]], visit)
    return False not in verdicts


def _needs_merge(request: PackageRequest, reasons: list[str]) -> CkptError:
    message = f"cannot be a GGUF adapter, which holds only LoRA's two factors for a layer: {'; '.join(reasons)}"
    out = request.out.parent / f"{request.out.name.rpartition('.')[0]}-merged.gguf"
    command = hints.command("export", *request.source.arguments, out, *request.input_flags)
    hint = f"Merge it into a whole model: {command}"
    return UnsupportedError("peft-method", message, request.source.location, hint)
