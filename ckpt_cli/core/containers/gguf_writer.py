"""Lays out a GGUF file. The gguf package packs its header, and the tensors' bytes go through the engine."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from ckpt_cli.core.containers.gguf_reader import PLAIN_TYPES
from ckpt_cli.core.data.ggml import GgmlNumbers
from ckpt_cli.core.data.pieces import Data, InMemory, Zeros
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.stream.output import OutputFile

_TYPE_OF = {dtype: kind for kind, dtype in PLAIN_TYPES.items()}
_Value = gguf.GGUFValueType
# llama.cpp checks each key's type. Its counts are unsigned, and its lists of numbers signed.
_SCALARS = {bool: _Value.BOOL, int: _Value.UINT32, float: _Value.FLOAT32, str: _Value.STRING}
_MEMBERS = {**_SCALARS, int: _Value.INT32}


def gguf_file(name: str, tensors: Mapping[str, tuple[Shape, Data]], metadata: Mapping[str, Any]) -> OutputFile:
    writer = gguf.GGUFWriter(None, metadata[gguf.Keys.General.ARCHITECTURE])
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_key_value(key, value, _Value.ARRAY, _MEMBERS[type(value[0])])
        elif key != gguf.Keys.General.ARCHITECTURE:
            writer.add_key_value(key, value, _SCALARS[type(value)])
    stored = {}
    for key, (shape, data) in tensors.items():
        if isinstance(data, GgmlNumbers):
            stored[key], kind = data.blocks, gguf.GGMLQuantizationType[data.block_type.name]
        else:
            stored[key], kind = data, _TYPE_OF[data.dtype]
        writer.add_tensor_info(key, shape, np.dtype(np.float32), stored[key].nbytes, kind)
    header = _packed(writer)
    parts: list[Data] = [InMemory(header), _padding(len(header))]
    watched = {}
    for key, data in stored.items():
        watched[len(parts)] = key
        parts += [data, _padding(data.nbytes)]
    return OutputFile(name, parts, watched)


def _packed(writer: Any) -> bytes:
    buffer = io.BytesIO()
    writer.fout, writer.state = [buffer], gguf.WriterState.EMPTY  # as if it had opened its file
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return buffer.getvalue()


def _padding(nbytes: int) -> Data:
    return Zeros(UINT8, -nbytes % gguf.GGUF_DEFAULT_ALIGNMENT)
