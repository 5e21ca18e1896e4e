"""Every output format, and which one a name or `--format` means. Nothing else in the core names one."""

from __future__ import annotations

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import require_writable
from ckpt_cli.core.writers.gguf import GgufLoraWriter, GgufWriter
from ckpt_cli.core.writers.lightning import LightningWriter
from ckpt_cli.core.writers.peft import PeftWriter
from ckpt_cli.core.writers.safetensors import SafetensorsWriter
from ckpt_cli.core.writers.torch import TorchWriter
from ckpt_cli.core.writers.writer import Destination, Writer

WRITERS: tuple[Writer, ...] = (
    SafetensorsWriter(),
    TorchWriter(),
    LightningWriter(),
    PeftWriter(),
    GgufWriter(),
    GgufLoraWriter(),
)
"""The first is the default."""
BY_SUFFIX = {suffix: writer for writer in WRITERS for suffix in writer.suffixes if not writer.is_adapter}
_OTHER_SUFFIXES = {
    *("ggml", "llamafile", "onnx", "ort", "engine", "plan", "trt", "tflite", "pb", "pte", "pt2", "ptl", "jit"),
    *("h5", "hdf5", "keras", "msgpack", "npz", "npy", "pkl", "pickle", "joblib", "nemo", "distcp", "zarr", "mlmodel"),
    *("mlpackage", "pdparams", "torchscript", "tar", "gz", "tgz", "zip", "zst", "xz", "bz2", "json", "yaml", "yml"),
    *("safetensor", "savetensors", "pytorch", "torch", "cpkt"),
}
"""Of formats that are not written, and slips for those that are. A folder's name may have dots too, as in `v1.5`."""


def destination_of(out: Location, format: str | None = None) -> Destination:
    """A writer's suffix means one file of its format, and any other name a folder."""
    require_writable(out)
    suffix = out.name.rpartition(".")[2].lower() if "." in out.name else ""
    implied = BY_SUFFIX.get(suffix)
    if implied is None and suffix in _OTHER_SUFFIXES and not out.is_folder():
        hint = f"End its name with {', '.join(f'.{each}' for each in BY_SUFFIX)}, or with no suffix for a folder."
        raise CkptError(
            "usage", f"its name asks for a .{out.name.rpartition('.')[2]} file, which is not written", out, hint
        )
    writer = writer_named(format) if format else implied or WRITERS[0]
    if implied is None and not writer.writes_folders:
        raise CkptError(
            "usage", f"{writer.title} is one file", out, f"End the output's name with .{writer.suffixes[0]}."
        )
    if implied is not None and not writer.suffixes:
        raise CkptError("usage", f"{writer.title} is a folder, with its config", out, "Give a folder's name.")
    if implied is not None and (implied.container or implied.name) != (writer.container or writer.name):
        message = f"its name says {implied.name}, but the format asked for is {format}"
        raise CkptError("usage", message, out, "Change one.")
    return Destination(out, writer, is_folder=implied is None)


def writer_named(format: str) -> Writer:
    writers = {writer.name: writer for writer in WRITERS}
    if format not in writers:
        raise CkptError("usage", f"--format {format} is not known", hint=f"Choose from: {', '.join(writers)}.")
    return writers[format]
