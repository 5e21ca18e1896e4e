"""A table in which each quantized weight is one tensor: its true name and shape, and the numbers that it stands for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ckpt_cli.core.dtypes import BFLOAT16, BY_PRECISION, FLOAT32, UINT8, DType
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.quantization.decoding import decoded, state_of
from ckpt_cli.core.quantization.settings import (
    METHODS_WITH_CODES,
    READ_METHODS,
    block_shapes_in,
    has_rotations,
    method_in,
    plain_config,
)
from ckpt_cli.core.stream.reader import Reader
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Tensor, amended, with_config
from ckpt_cli.core.table.keys import rekeyed
from ckpt_cli.core.table.schemes import Scheme

_CACHE_SCALE = re.compile(r".*att(n|ention)\.(q|k|v|kv|prob)_scale")
# Quantizing makes linear layers of these, so their codes lie transposed, and an adapter's factors do too.
_WITH_CONV1D = ("clvp", "decision_transformer", "gpt2", "imagegpt", "openai-gpt")
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_fc|c_proj)\.weight$")
_WEIGHT_SCALES = (".weight_scale", "_scale_inv")
_READ = "ckpt reads FP8, MXFP4, and bitsandbytes' NF4, FP4 and int8."
_WITH_CONFIG = "Keep all of the model's files together, with its config.json."


def codes_in(table: Checkpoint) -> dict[str, Tensor]:
    return {name: each for name, each in table.tensors.items() if each.quantization and each.quantization.is_codes}


def schemes_in(table: Checkpoint) -> Counter[Scheme]:
    """How many weights each scheme has, as codes or decoded."""
    return Counter(each.scheme for each in table.tensors.values() if each.scheme is not None)


def schemes_text(table: Checkpoint) -> str:
    """A config names the schemes that the tensors do not."""
    names = (each.value if each.is_read else method_in(table.model.config) or each.value for each in schemes_in(table))
    return " and ".join(dict.fromkeys(names))


def unpaired(table: Checkpoint) -> list[str]:
    """What looks like codes without their scales, or scales without their codes. Only a config can confirm that."""

    def is_half(name: str, tensor: Tensor) -> bool:
        if name.endswith(_WEIGHT_SCALES):
            return True
        if len(tensor.shape) < 2:
            return False
        if name.endswith(("_blocks", "_scales")) and tensor.dtype is UINT8:
            return True
        return tensor.dtype.is_float8 or (not tensor.dtype.is_floating and "weight" in name)

    return [name for name, each in table.tensors.items() if not each.is_quantized and is_half(name, each)]


def is_plain_despite(table: Checkpoint, config: ModelConfig | None) -> bool:
    """Whether `config` promises codes, and the table has no trace of any."""
    has_codes = any(each.is_quantized for each in table.tensors.values())
    if method_in(config) == "bitsandbytes":
        # Under ZeRO-3 its codes may lie in one column of a floating dtype, without their scales.
        has_codes |= any(name.endswith(".weight") and each.shape[1:] == (1,) for name, each in table.tensors.items())
    return method_in(config) in METHODS_WITH_CODES and not has_codes and not unpaired(table)


def dequantized(table: Checkpoint, config: ModelConfig | None = None, keeps_accessories: bool = False) -> Checkpoint:
    """Raises unless every weight can be given as numbers. `config` stands in if the table has none of its own.

    Accessories are the scales of activations and caches, which a plain model has no place for.
    """
    config = table.model.config or config
    codes, method = codes_in(table), method_in(config)
    _require_readable(table, codes, config)
    if not codes:
        return table if method is None else with_config(table, plain_config(config))
    blocks, held_as = block_shapes_in(config), _usual_dtype(table)
    states = states_of(codes)
    entries: dict[str, Entry] = dict(table.entries)
    names: dict[str, str | None] = {}
    used: set[int] = set()
    for name, tensor in codes.items():
        assert tensor.quantization is not None
        try:
            shape, data = decoded(tensor, blocks, states.get(name, b""))
        except ValueError as error:
            message = f"has {name} as {tensor.quantization.scheme.value}, but {error}"
            raise UnsupportedError("quantized", message, table.location, _WITH_CONFIG, tensors=[name]) from None
        dtype = held_as if data.dtype is FLOAT32 else data.dtype
        entries[name] = Tensor(shape, data, tensor.role, tensor.tied_to, held_as=dtype, decoded_from=tensor)
        names[name] = name.removesuffix("_blocks") if tensor.scheme is Scheme.MXFP4 else name
        used.update(id(each.data) for each in tensor.quantization.scales.values())
    for name, tensor in table.tensors.items():
        is_accessory = name not in codes and (tensor.is_quantized or _CACHE_SCALE.fullmatch(name))
        if id(tensor.data) in used or (is_accessory and not keeps_accessories):
            names[name] = None
    plain = amended(table, rekeyed(entries, lambda name: names.get(name, name)))
    return with_config(plain, plain_config(table.model.config))


def as_numbers_if_read(table: Checkpoint, keeps_accessories: bool = False) -> Checkpoint:
    """For jobs that can also do with codes as they are."""
    if not codes_in(table):
        return table
    try:
        return dequantized(table, keeps_accessories=keeps_accessories)
    except UnsupportedError:
        return table


def why_not_read(table: Checkpoint) -> Problem | None:
    """None unless it holds codes that cannot be given as numbers."""
    try:
        if codes_in(table):
            dequantized(table)
    except UnsupportedError as error:
        return error.problems[0]
    return None


def _require_readable(table: Checkpoint, codes: Mapping[str, Tensor], config: ModelConfig | None) -> None:
    method = method_in(config)
    unread = {name: each.scheme for name, each in codes.items() if each.scheme and not each.scheme.is_read}
    if method is not None and not is_plain_despite(table, config):
        if method not in READ_METHODS:
            raise _not_read(table, method, list(codes))
        if has_rotations(config):
            raise _not_read(table, f"{method} and a `transform_config`", list(codes))
    is_turned = config is not None and config.model_type in _WITH_CONV1D
    if is_turned and (turned := [name for name in codes if _CONV1D.search(name)]):
        raise _not_read(table, f"{method or 'a scheme'} in place of `Conv1D` layers", turned)
    if unread:
        scheme = next(iter(unread.values())).value
        raise _not_read(table, f"a form of {method}" if method else scheme, list(unread))
    if method is not None and not codes and not is_plain_despite(table, config):
        message = f"has a config that says {method}, and holds no codes together with their scales"
        raise UnsupportedError("quantized", message, table.location, _WITH_CONFIG)
    if codes and (halves := unpaired(table)):
        message = f"has codes without their scales, or scales without their codes: {folded_text(halves, 3)}"
        raise UnsupportedError("quantized", message, table.location, _WITH_CONFIG, tensors=halves)


def _not_read(table: Checkpoint, scheme: str, names: Sequence[str]) -> UnsupportedError:
    message = f"is quantized with {scheme}, whose numbers are not read" + (
        f": {folded_text(names, 3)}" if names else ""
    )
    hint = f"{_READ} Give the 16-bit model that it was made from, or dequantize it with its own library."
    return UnsupportedError("quantized", message, table.location, hint, tensors=names)


def _usual_dtype(table: Checkpoint) -> DType:
    """That of the weights which were left plain, and so the one that the model computes in."""
    sizes = Counter({BFLOAT16: 0})
    for tensor in table.tensors.values():
        if tensor.holds_numbers and (dtype := tensor.model_dtype or tensor.stored_dtype) in BY_PRECISION.values():
            sizes[dtype] += tensor.numel
    return sizes.most_common(1)[0][0]


def states_of(codes: Mapping[str, Tensor]) -> dict[str, bytes]:
    """No checksum is compared here, as it may cover a whole file. That is done when the weight is read."""
    states = {name: state for name, each in codes.items() if (state := state_of(each)) is not None}
    with Reader() as reader:
        buffers = reader.read(*((state, 0, state.numel) for state in states.values()))
        return dict(zip(states, map(bytes, buffers), strict=True))
