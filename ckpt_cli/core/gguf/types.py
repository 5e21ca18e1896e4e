"""Which type each tensor of a GGUF file has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import gguf

from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.ggml import Q8_0, as_q8_0
from ckpt_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.table.checkpoint import Checkpoint, amended

_FILE_TYPES = {
    FLOAT32: gguf.LlamaFileType.ALL_F32,
    FLOAT16: gguf.LlamaFileType.MOSTLY_F16,
    BFLOAT16: gguf.LlamaFileType.MOSTLY_BF16,
}


def in_types(table: Checkpoint, dtype: DType, is_quantized: bool = False) -> Checkpoint:
    """llama.cpp wants vectors and routers in fp32. With `is_quantized`, `dtype` is for rows that fill no blocks."""
    entries, ragged = dict(table.entries), []
    for name, tensor in table.tensors.items():
        if len(tensor.shape) < 2 or name.endswith(".ffn_gate_inp.weight"):
            data = cast(tensor.data, FLOAT32)
        elif is_quantized and not tensor.shape[-1] % Q8_0.numel:
            data = as_q8_0(tensor.data)
        else:
            data = cast(tensor.data, dtype)
            ragged.append(name)
        entries[name] = replace(tensor, data=data)
    note = f"Written as {dtype.name}, since Q8_0 needs rows of a multiple of {Q8_0.numel}: {folded_text(ragged, 3)}."
    return amended(table, entries, [note] if is_quantized and ragged else [])


def type_keys(dtype: DType, is_quantized: bool = False) -> dict[str, Any]:
    file_type = gguf.LlamaFileType.MOSTLY_Q8_0 if is_quantized else _FILE_TYPES[dtype]
    return {"general.file_type": int(file_type), "general.quantization_version": gguf.GGML_QUANT_VERSION}
