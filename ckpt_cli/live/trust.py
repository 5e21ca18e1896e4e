"""Whether DeepSpeed may open a tag. Its `torch.load` calls whatever a pickle names, so the names are checked first.

The list is exact. A prefix such as `torch.` would not do: `torch.storage._load_from_bytes` unpickles its argument,
and `torch.hub.load` runs a script. The pickles are found and followed as torch does it, by its zip reader and Python's
unpickler, since a file could be made to look harmless to any other reader.
"""

from __future__ import annotations

import glob
import io
import os
import pickle
import re
import tarfile
from collections.abc import Iterator
from typing import IO, Any

from ckpt_cli.core import dtypes
from ckpt_cli.core.errors import Problem, UnsupportedError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.live.tensors import import_torch

_BUILTINS = "bool bytearray bytes complex dict float frozenset int list long range set slice str tuple unicode xrange"
_PATHS = "PosixPath PurePosixPath PureWindowsPath"
_TENSOR_MAKERS = (
    "_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_sparse_tensor _rebuild_meta_tensor_no_storage"
)
_NAMES = {
    "torch": " ".join(["Size Tensor device", *dtypes.BY_NAME, *dtypes.BY_STORAGE_CLASS]),
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": f"{_TENSOR_MAKERS} _rebuild_parameter _rebuild_parameter_with_state",
    "torch.nn.parameter": "Parameter",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
    "deepspeed.checkpoint.universal_checkpoint": "SubparamShape",
    "deepspeed.runtime.fp16.loss_scaler": "DynamicLossScaler LossScaler",
    "deepspeed.runtime.zero.config": "ZeroStageEnum",
    "deepspeed.runtime.zero.offload_config": "OffloadDeviceEnum",
    "deepspeed.runtime.zero.partition_parameters": "ZeroParamStatus",
    "deepspeed.runtime.swap_tensor.partitioned_param_swapper": "PartitionedParamStatus",
    "deepspeed.utils.tensor_fragment": "fragment_address",
    # Plain values, which schedulers and frameworks save too.
    "builtins": _BUILTINS,
    "__builtin__": _BUILTINS,
    "_codecs": "encode",
    "argparse": "Namespace",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime timedelta timezone",
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
    "types": "SimpleNamespace",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
}
_HARMLESS = frozenset((module, name) for module, names in _NAMES.items() for name in names.split())
_NUMBER_CODE = re.compile(r"[biufc]\d{1,2}")
_LEGACY_PICKLES = 5


def require_harmless(tag: Location) -> None:
    """Raises unless every file that `load_checkpoint` may open in this folder makes only tensors and plain values."""
    problems = [
        Problem("holds-objects", f"would run code if DeepSpeed loaded it: {some_of(names)}", path)
        for path in _loaded_files(tag.path)
        if (names := _calls_in_file(path))
    ]
    if problems:
        first, hint = problems[0], "Nothing was loaded. If you trust the checkpoint, pass trusted=True."
        raise UnsupportedError(first.kind, first.message, first.path, hint, problems[1:5])


def calls_in_saving(value: Any) -> list[str]:
    """What `require_harmless` would object to in a file that held `value`."""
    file = io.BytesIO()
    import_torch("Restorer").save(value, file, _use_new_zipfile_serialization=False)
    file.seek(0)
    return _calls_in(file, _LEGACY_PICKLES)


def _calls_in(stream: IO[bytes], pickles: int = 1) -> list[str]:
    """What is not known to be harmless among all that these pickles name."""
    found: dict[str, None] = {}
    try:
        for _ in range(pickles):
            _Follower(stream, found).load()
    except OSError:
        raise
    except Exception as error:
        return list(found) or [f"a pickle that cannot be checked ({error!s:.100})"]
    return list(found)


def _loaded_files(tag: str) -> Iterator[str]:
    # DeepSpeed takes the path for a pattern when it looks for the model files.
    for folder in dict.fromkeys([tag, *glob.glob(tag)]):
        for pattern in ("*_states.pt", "zero/**/*.pt", "zero/**/.*.pt"):
            found = glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True)
            yield from filter(os.path.isfile, sorted(found))


def _calls_in_file(path: str) -> list[str]:
    with open(path, "rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        if not is_zip:
            return ["torch's tar format"] if tarfile.is_tarfile(path) else _calls_in(file, _LEGACY_PICKLES)
        try:
            archive = import_torch("resume")._C.PyTorchFileReader(file)
            if "constants.pkl" in archive.get_all_records():
                return ["a TorchScript program"]
            return _calls_in(io.BytesIO(archive.get_record("data.pkl")))
        except RuntimeError as error:
            return [f"an archive that cannot be checked ({error!s:.100})"]


class _StandIn:
    """Takes the place of whatever a pickle names, and of what calling that would make.

    State that is given to the class itself, which would alter the real one, fails for want of an argument.
    """

    named = ("", "")

    def __new__(cls, *args: Any, **kwargs: Any) -> _StandIn:
        _check_call(cls.named[1], args)
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        if self.named == ("numpy", "dtype") and tuple(state[2:]) != (None, None, None, -1, -1, 0):
            raise ValueError("a numpy dtype that is not a number's")

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, members: Any) -> None:
        pass


def _check_call(name: str, args: tuple[Any, ...]) -> None:
    """A few of the names are harmless only as torch and numpy use them. An array of objects is one of raw pointers."""
    if name == "ndarray" or (name == "dtype" and not _NUMBER_CODE.fullmatch(args[0])):
        raise ValueError("a numpy array that is not of numbers")
    if name == "_rebuild_from_type_v2" and args[0].named[1] not in _TENSOR_MAKERS.split():
        raise ValueError(f"a tensor that is made by {args[0].named[1]}")


class _Follower(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], found: dict[str, None]) -> None:
        super().__init__(stream, encoding="utf-8")
        self._found = found

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _HARMLESS:
            self._found[f"{module}.{name}"] = None
        return type("StandIn", (_StandIn,), {"named": (module, name)})

    def persistent_load(self, reference: Any) -> Any:
        # The legacy format's other kind, "module", makes torch compare source files and write patches.
        if reference[0] != "storage":
            raise ValueError("a reference to something other than a storage")
        return _StandIn()
