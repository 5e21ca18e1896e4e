"""Between torch's tensors and the table's data, in both directions."""

from __future__ import annotations

from typing import Any

from ckpt_cli.core import dtypes
from ckpt_cli.core.data.computed import NoValues
from ckpt_cli.core.data.pieces import Batch, Data
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import UnsupportedError, missing_extra
from ckpt_cli.core.stream.engine import Stream, read_into
from ckpt_cli.core.stream.output import NonFinite


def import_torch(purpose: str) -> Any:
    try:
        import torch
    except ImportError:
        raise missing_extra("torch", purpose) from None
    return torch


class LiveData(Data):
    """The elements of a tensor in memory, on any device."""

    __slots__ = ("_flat", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.dtype, self.numel = tensor, dtype_of(tensor), tensor.numel()
        self._flat: Any = None

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        flat = self._flat if self._flat is not None else self.tensor.detach().reshape(-1)
        self._flat = flat if stop < self.numel else None  # flattening may have made a copy
        out[:] = bytes_of(flat[start:stop])


def has_known_dtype(tensor: Any) -> bool:
    """False for torch's quantized and sub-byte types, which only their module knows how to load."""
    return str(tensor.dtype).removeprefix("torch.") in dtypes.BY_NAME


def dtype_of(tensor: Any) -> dtypes.DType:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in dtypes.BY_NAME:
        raise UnsupportedError("dtype", f"tensors of the dtype {name} are not supported")
    return dtypes.BY_NAME[name]


def data_of(tensor: Any) -> Data:
    return NoValues(dtype_of(tensor), tensor.numel()) if tensor.is_meta else LiveData(tensor)


def bytes_of(tensor: Any) -> memoryview:
    torch = import_torch("Reading a tensor")
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
    if not flat.numel():
        return memoryview(b"")
    # One element counts as contiguous whatever its stride, but only a stride of 1 can be viewed as bytes.
    return memoryview(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy())


def read_tensor(stream: Stream, data: Data, shape: Shape) -> Any:
    """A tensor on the CPU, or the one that `data` came from. It is not checked until `stream` has ended."""
    if isinstance(data, LiveData):
        return data.tensor.reshape(shape) if data.tensor.shape != shape else data.tensor
    torch = import_torch("Loading tensors")
    tensor = torch.empty(shape, dtype=getattr(torch, data.dtype.name), device="cpu")
    if data.numel:
        read_into(stream, data, memoryview(tensor.view(-1).view(torch.uint8).numpy()))
    return tensor


def non_finite_in(tensor: Any) -> NonFinite:
    """Counted where this rank's elements lie, so nothing leaves the device."""
    own = _elements_of(tensor)
    if not own.is_floating_point() or _extremes(own).isfinite().all():
        return NonFinite()
    return NonFinite(int(own.isnan().sum()), int(own.isinf().sum()), int(own.isneginf().sum()))


def overflowed_in(tensor: Any, dtype: Any) -> Any:
    """The finite elements that `dtype` cannot hold. Rounding to a floating dtype is no loss; a cut fraction is."""
    torch, own = import_torch("Reading a tensor"), _elements_of(tensor)
    if tensor.dtype == dtype or dtype.is_complex:
        return own.new_empty(0)
    if own.is_complex():
        return own[own.imag != 0].abs()
    if not dtype.is_floating_point:
        return own[own.to(dtype).to(own.dtype) != own]

    def is_beyond(values: Any) -> Any:  # float8 has no Inf, and a cast to it may stop at its largest number
        return values.abs() > torch.finfo(dtype).max if dtype.itemsize == 1 else values.to(dtype).isinf()

    own = own if own.is_floating_point() else own.double()
    ends = _extremes(own)
    return own[is_beyond(own) & own.isfinite()] if (is_beyond(ends) | ends.isnan()).any() else own.new_empty(0)


def _elements_of(tensor: Any) -> Any:
    """This rank's, in a dtype that torch can test. None of a tensor whose storage does not hold its numbers."""
    torch = import_torch("Reading a tensor")
    own = getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor)).data
    if own.layout != torch.strided or own.is_meta or own.is_nested or hasattr(own, "__tensor_flatten__"):
        return torch.empty(0, device="cpu")
    return own.float() if own.is_floating_point() and own.itemsize == 1 else own


def _extremes(tensor: Any) -> Any:
    """One pass, without a temporary of the tensor's size. A NaN anywhere shows in both."""
    return import_torch("Reading a tensor").stack(tensor.aminmax()) if tensor.numel() else tensor
