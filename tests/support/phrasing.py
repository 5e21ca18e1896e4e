"""Large pickles, and a judge of whether reading them in phrases gives what reading each instruction gives."""

import io
import pickle
import random
from functools import partial

import torch
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ckpt_cli.core import dtypes
from ckpt_cli.core.containers.nodes import Instance, Ordered, Size, Storage, TorchTensor
from ckpt_cli.core.containers.phrases import torch_phrases
from ckpt_cli.core.containers.repickle import repickle
from ckpt_cli.core.containers.unpickle import unpickle_whole
from ckpt_cli.core.data.pieces import Zeros
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.layouts.dcp.records import Chunk, ChunkPlace, Index, record_phrases
from support.fuzzing import mutated

SHAPES = [(0,), (), (3,), (2, 300), (2, 1, 3), (1, 2, 1, 2, 3), (70_000, 0)]
_OPCODES = b"hjKMJ\x8a\x8cXrq\x94\x85\x86\x87()}]tRQubs0N\x88\x89\x81"


def torch_pickle(count=70):
    """As `torch.save` pickles views, parameters and sizes on two devices."""
    tensors = {f"w{index}": torch.zeros(SHAPES[index % len(SHAPES)]) for index in range(count)}
    value = {**tensors, "view": tensors["w3"].t()[7:], "tied": tensors["w66"], "sizes": [*map(torch.Size, SHAPES)]}
    value |= {"parameter": torch.nn.Parameter(torch.ones(2)), "grad": torch.ones(2, requires_grad=True)}
    out, keys = io.BytesIO(), {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, storage):
            if not isinstance(storage, torch.storage.TypedStorage):
                return None
            key = keys.setdefault(storage._untyped_storage._cdata, str(len(keys)))
            return "storage", torch.FloatStorage, key, f"cuda:{key[0]}" if int(key) % 2 else "cpu", storage._size()

    Pickler(out, 2).dump(value)
    return out.getvalue()


def own_pickle():
    return bytes(repickle(unpickle_whole(torch_pickle(), "test", storage_of))[0])


def dcp_pickle(ranks=5):
    tensors, places = {}, {}
    for rank in range(ranks):
        file, shared = f"__{rank}_0.distcp", torch.Size((rank, 1))
        for number, shape in enumerate(SHAPES):
            name, corner = f"weight.{number}" + "é" * (number == 2), [rank * size for size in shape]
            properties = described.TensorProperties(torch.float32)
            tensor = tensors.setdefault(name, described.TensorStorageMetadata(properties, torch.Size(shape), []))
            size = shared if number in (3, 4) else torch.Size(shape)
            tensor.chunks.append(described.ChunkStorageMetadata(torch.Size(corner), size))
            if any(corner) or not rank:
                index = described.MetadataIndex(name, corner, rank or None)
                places[index] = _StorageInfo(file, 70**number, 200 * number)
    plans = [tensor.chunks[-1] for tensor in tensors.values()]  # as Megatron refers to its chunks again
    return pickle.dumps([described.Metadata(tensors, storage_data=places), plans], 4)


def storage_of(reference):
    label, kind, key, device, numel = reference
    if label != "storage" or type(numel) is not int:
        raise ValueError("not a storage")
    return Storage(Zeros(dtypes.FLOAT32, numel), (kind, key, device))


SAMPLES = {
    "torch": (torch_pickle, partial(torch_phrases, storage_of)),
    "own": (own_pickle, partial(torch_phrases, storage_of)),
    "dcp": (dcp_pickle, record_phrases),
}


def outcome(data, phrases):
    """What the pickle holds, with the sharing among its nodes, or the error."""
    try:
        return _spelled(unpickle_whole(data, "test", storage_of, phrases=phrases), {})
    except CkptError as error:
        return error.kind


def _spelled(node, seen):
    spell = partial(_spelled, seen=seen)
    if record := _record(node):
        return record
    if type(node) in (tuple, Size):
        return type(node).__name__, [*map(spell, node)]
    if type(node) not in (dict, Ordered, list, Instance, TorchTensor, Storage):
        return repr(node)
    if id(node) in seen:
        return "again", seen[id(node)][0]
    seen[id(node)] = len(seen), node
    if type(node) is list:
        return [*map(spell, node)]
    if type(node) is Storage:
        return spell(node.key), node.data.numel
    if isinstance(node, dict):
        # An index is one key however often it stands there, as it is for torch.
        pairs = {_record(key) or index: (key, value) for index, (key, value) in enumerate(node.items())}
        return type(node).__name__, [*map(spell, pairs.values())], spell(getattr(node, "state", None))
    return [spell(getattr(node, name)) for name in node.__slots__ if name != "typed"]


def _record(node):
    if type(node) in (Chunk, Index, ChunkPlace):
        return type(node).__name__, *node
    if type(node) is not Instance or not node.by_new or node.args or type(node.state) is not dict:
        return None
    match list(node.state), list(node.state.values()):
        case ["offsets", "sizes"], [Size() as corner, Size() as size]:
            return "Chunk", corner, size
        case ["fqn", "index", "offset"], [str(name), _, Size() as corner]:
            return "Index", name, corner
        case ["relative_path", "offset", "length"], [str(name), int(offset), int(nbytes)]:
            return "ChunkPlace", name, offset, nbytes
    return None


class PhraseBench:
    """For `scripts/fuzz`, like `Bench`. An attempt is many inputs, as each takes a millisecond."""

    def __init__(self, sample, inputs=100):
        make, self.phrases = SAMPLES[sample]
        self.name, self.data, self.inputs = f"phrases-{sample}", make(), inputs

    def attempt(self, seed):
        rng = random.Random(f"{self.name} {seed}")
        for _ in range(self.inputs):
            data = mutated(self.data, rng) if rng.random() < 0.3 else self._reworded(rng)
            assert outcome(data, self.phrases) == outcome(data, None), "phrases change what is read"

    def _reworded(self, rng):
        """Damage that often leaves a pickle readable: another instruction, or a nearby operand."""
        data = bytearray(self.data)
        for _ in range(rng.choice([1, 1, 2, 3])):
            at = rng.randrange(len(data))
            data[at] = rng.choice(_OPCODES) if rng.random() < 0.3 else (data[at] + rng.randint(-9, 9)) % 256
        return bytes(data)
