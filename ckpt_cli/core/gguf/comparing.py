"""Brings a checkpoint to the names and values that its GGUF file would have, so that the two can be compared.

It goes that way round because adding 1 to Gemma's norms rounds them, and cannot be undone.
"""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.adapters.finding import chosen_adapter, named_base
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.adapters.layers import adapter_of
from ckpt_cli.core.adapters.merging import MergeRequest, merge
from ckpt_cli.core.adapters.saving import adapter_only
from ckpt_cli.core.data.ggml import Q8_0, GgmlNumbers, as_q8_0
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import CkptError, UnreachableError
from ckpt_cli.core.gguf.adapter import gguf_factors
from ckpt_cli.core.gguf.families import OUTPUT, TOKENS
from ckpt_cli.core.gguf.rope import ROPE_TENSORS, rope_of
from ckpt_cli.core.gguf.text_model import TextModel, config_in_header, text_model_of
from ckpt_cli.core.models.config import CONFIG, ModelConfig, read_config
from ckpt_cli.core.models.families import as_transformers
from ckpt_cli.core.models.families.decoders import HEAD
from ckpt_cli.core.models.hub_names.fitting import unwrapped
from ckpt_cli.core.models.side_files import SideFiles
from ckpt_cli.core.quantization.reading import as_numbers_if_read
from ckpt_cli.core.table.checkpoint import Checkpoint, amended, with_config
from ckpt_cli.core.table.select import without


def like_gguf(table: Checkpoint, file: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Both, with notes on what was done to each, or on why the names were left as they are."""
    try:
        if file.client_state.get("general.type") == "adapter":
            return _as_adapter(table, file), file
        return _as_model(table, file)
    except UnreachableError:
        raise
    except CkptError as error:
        return amended(table, notes=[f"It keeps its own names. {error.problems[0]}."]), file


def _text_model(config: ModelConfig | None, table: Checkpoint, file: Checkpoint) -> TextModel:
    architecture = file.client_state.get("general.architecture")
    if architecture is None:
        raise CkptError("model-family", "names no architecture, as in a split model's later files", file.location)
    model = text_model_of(config) if config else None
    if model is None or model.family.architecture != architecture:
        message = f"has no config of a model that is mapped to llama.cpp's {architecture!r:.40}"
        raise CkptError("model-family", message, table.location)
    return model


def _as_model(table: Checkpoint, file: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    own = table.model.config
    if any(map(is_adapter_key, table.entries)):
        table, own = _merged(table, file)
    table = as_numbers_if_read(table)
    model = _text_model(own or config_in_header(file), table, file)
    config = model.decoder.config
    table = model.own_tensors(unwrapped(with_config(as_transformers(table, config), config)))
    table = model.mapped(table)
    entries = {OUTPUT if name == HEAD else name: entry for name, entry in table.entries.items()}
    if own is not None:
        entries |= rope_of(model).tensors
    elif tables := [name for name in ROPE_TENSORS if name in file.entries]:
        note = f"Not compared, as the other side has no config to make them from: {', '.join(tables)}."
        file = amended(without(file, set(tables)), notes=[note])
    # llama.cpp takes the embedding for an output layer that the file lacks, and so does a tied model.
    if OUTPUT in entries and OUTPUT not in file.entries and TOKENS in file.entries:
        file = amended(file, {**file.entries, OUTPUT: file.entries[TOKENS]})
    if own is not None and model.is_tied and OUTPUT in file.entries and (tied := {TOKENS, OUTPUT} & entries.keys()):
        entries = dict.fromkeys((TOKENS, OUTPUT), entries[min(tied)]) | entries
    note = f"Its tensors were named and arranged as llama.cpp's {model.family.architecture} has them."
    return with_config(amended(table, entries, [note]), None), with_config(file, None)


def _merged(table: Checkpoint, file: Checkpoint) -> tuple[Checkpoint, ModelConfig | None]:
    """As `export` merges it for the file's dtype, since sums that are rounded twice may differ in the last bit."""
    dtype = file.tensors[TOKENS].dtype if TOKENS in file.tensors else FLOAT32
    request = MergeRequest(None, None, None, dtype, (), allow_missing=False, has_config=True, side=SideFiles())
    merged = merge(table, request)
    return amended(merged.table, notes=["Its adapter was merged into its base."]), merged.side.config()


def _as_adapter(table: Checkpoint, file: Checkpoint) -> Checkpoint:
    from_base = None
    if not any(map(is_adapter_key, table.entries)):
        raise CkptError("no-adapter", "has no adapter, and the GGUF file is one", table.location)
    name, config = chosen_adapter(table, None, None)
    if table.model.config is None and (base := named_base(config)):
        from_base = read_config(base / CONFIG)
    model = _text_model(table.model.config or from_base, table, file)
    adapter = adapter_of(adapter_only(table, name, config, None), None, config)
    used = {key for layer in adapter.layers for key in layer.factors}
    rest = {key: entry for key, entry in adapter.checkpoint.entries.items() if key not in used}
    if file.client_state.get("adapter.lora.alpha"):
        raise CkptError("unmapped", "has an alpha of its own, so its factors are scaled otherwise", file.location)
    note = "Its factors were named, arranged and scaled as in a GGUF adapter."
    return with_config(amended(table, {**gguf_factors(adapter, config, model), **rest}, [note]), None)


def quantized_alike(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Q8_0 is a rounding too, so one side must hold exactly what quantizing the other gives."""
    if rounded := _quantized_like(a, b):
        return rounded, b
    return a, _quantized_like(b, a) or b


def _quantized_like(table: Checkpoint, file: Checkpoint) -> Checkpoint | None:
    quantized = {
        name: replace(tensor, data=as_q8_0(tensor.data))
        for name, tensor in table.tensors.items()
        if (other := file.tensors.get(name)) and other.shape == tensor.shape and tensor.holds_numbers
        if isinstance(other.data, GgmlNumbers) and other.data.block_type == Q8_0
        if not isinstance(tensor.data, GgmlNumbers)
    }
    if not quantized:
        return None
    return amended(table, {**table.entries, **quantized}, ["It was rounded to Q8_0 wherever the other side is."])
