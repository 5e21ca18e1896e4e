"""The tensors of torch's own layers, as formulas of their arguments."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from ckpt_cli.core.models.hub_names.formulas import UnknownError, evaluate

UNKNOWN = "unknown"
"""A formula that never has a value."""
OPEN = ("open",)
NOTHING = ("module", ())
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand)
_CONVOLUTIONS = {nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3, nn.ConvTranspose1d: 1, nn.ConvTranspose2d: 2}
_WITHOUT_TENSORS = (
    "dropout",
    "activation",
    "pooling",
    "padding",
    "loss",
    "flatten",
    "upsampling",
    "pixelshuffle",
    "fold",
)


def choice(test: str, one: Any, other: Any) -> Any:
    try:
        return one if evaluate(test, {}) else other
    except UnknownError:
        return one if one == other else ("if", test, one, other)


def torch_call(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """`("values", SHAPE)` is a tensor that is neither a parameter nor a buffer."""
    first = [*arguments, OPEN][0]
    if function in _FACTORIES and arguments and all(isinstance(each, str) for each in arguments):
        return ("values", first if len(arguments) == 1 else tuple(arguments))
    if function is nn.Parameter:
        return ("tensor", first[1] if first[0] == "values" else UNKNOWN)
    if function is nn.Buffer:
        held = ("buffer", first[1]) if first[0] == "values" else OPEN
        return choice(_text(keywords.get("persistent", "True")), held, ("unsaved",))
    if not (isinstance(function, type) and issubclass(function, nn.Module)):
        return OPEN
    is_bare = function.__module__.rpartition(".")[2] in _WITHOUT_TENSORS
    if function is nn.Identity or (is_bare and function not in (nn.PReLU, nn.MultiheadAttention)):
        return NOTHING
    try:
        bound = inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return OPEN
    given = {name: repr(each.default) for name, each in inspect.signature(function).parameters.items()}
    tensors = _tensors(function, given | {name: _text(each) for name, each in bound.arguments.items()})
    return OPEN if tensors is None else ("module", tuple(tensors.items()))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else UNKNOWN


def _tensors(layer: type, given: dict[str, str]) -> dict[str, Any] | None:
    def tensor(shape: Any, *tests: str, kind: str = "tensor") -> Any:
        test = " and ".join(given.get(each, "True") for each in tests) or "True"
        return choice(f"({test})", (kind, shape), "None")

    if layer is nn.Linear:
        rows = given["out_features"]
        return {"weight": tensor((rows, given["in_features"])), "bias": tensor((rows,), "bias")}
    if layer is nn.Embedding:
        return {"weight": tensor((given["num_embeddings"], given["embedding_dim"]))}
    if layer in (nn.LayerNorm, nn.RMSNorm):
        shape = given["normalized_shape"]
        bias = tensor(shape, "elementwise_affine", "bias") if layer is nn.LayerNorm else "None"
        return {"weight": tensor(shape, "elementwise_affine"), "bias": bias}
    if layer is nn.GroupNorm:
        return {
            "weight": tensor(given["num_channels"], "affine"),
            "bias": tensor(given["num_channels"], "affine", "bias"),
        }
    if layer in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
        size = given["num_features"]
        statistics = dict.fromkeys(("running_mean", "running_var"), tensor(size, "track_running_stats", kind="buffer"))
        affine = {"weight": tensor(size, "affine"), "bias": tensor(size, "affine", "bias")}
        return affine | statistics | {"num_batches_tracked": tensor((), "track_running_stats", kind="buffer")}
    if layer in _CONVOLUTIONS:
        size, sides = given["kernel_size"], (given["out_channels"], given["in_channels"])
        first, second = reversed(sides) if "Transpose" in layer.__name__ else sides
        kernel = (f"({size})[{axis}] if is_list({size}) else {size}" for axis in range(_CONVOLUTIONS[layer]))
        return {"weight": tensor((first, f"{second} // {given['groups']}", *kernel)), "bias": tensor(sides[:1], "bias")}
    return None
