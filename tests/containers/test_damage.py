"""One tiny malformed file for each way that a container can be wrong, and that very error."""

import io
import json
import pickle
import struct
import zipfile
from collections import OrderedDict

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from ckpt_cli.core import limits
from ckpt_cli.core.containers.copies import checked_copy, files_below
from ckpt_cli.core.containers.repickle import repickle
from ckpt_cli.core.containers.safetensors_file import parse_json
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.containers.unpickle import CutShortError, unpickle, unpickle_whole
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from support import corpus
from support.cli import ckpt
from support.reading import opened

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

LEGACY_MAGIC, LEGACY_VERSION = torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION
STORAGE = {"label": "storage", "kind": torch.FloatStorage, "key": "0", "device": "cpu", "numel": 4}
LOCAL, CENTRAL, END, END_64 = b"PK\3\4", b"PK\1\2", b"PK\5\6", b"PK\6\6"


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def pickled(offset=0, shape=(4,), strides=(1,), **storage):
    """A state dict of one tensor, with whatever is given in the place of what torch would write."""
    out, marker = io.BytesIO(), object()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return tuple((STORAGE | storage).values()) if value is marker else None

    view = (marker, offset, shape, strides, False, OrderedDict())
    Pickler(out, 2).dump({"weight": Call(torch._utils._rebuild_tensor_v2, view)})
    return out.getvalue()


def archive(entries=None, **tensor):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as zipped:
        for name, content in ({"a/data.pkl": pickled(**tensor), "a/data/0": bytes(16)} | (entries or {})).items():
            if content is not None:
                zipped.writestr(name, content)
    return out.getvalue()


def legacy(little_endian=True, keys=None, count=4, **tensor):
    head = (LEGACY_MAGIC, LEGACY_VERSION, {"little_endian": little_endian})
    pickles = [*(pickle.dumps(each, 2) for each in head), pickled(**tensor), pickle.dumps(keys or ["0"], 2)]
    return b"".join(pickles) + struct.pack("<Q", count) + bytes(16)


def saved_by_torch():
    torch.save({"weight": torch.zeros(4)}, out := io.BytesIO())
    return out.getvalue()


def patched(raw, record, at, new):
    """`at` counts from the start of the last zip record of that kind."""
    start = raw.rindex(record) + at
    return raw[:start] + new + raw[start + len(new) :]


def safetensors(header=None, nbytes=16, **entry):
    entry = {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]} | entry
    text = (header or json.dumps({"weight": entry})).encode()
    return struct.pack("<Q", len(text)) + text + bytes(nbytes)


def converted(source, folder):
    if isinstance(source, bytes):
        (folder / "in").write_bytes(source)
        source = folder / "in"
    return ckpt("convert-zero", source, folder / "out.safetensors", "--json")


def assert_refused(source, folder, kind, words):
    result = converted(source, folder).expect(2)
    assert result.kinds("error") == [kind]
    assert words in result.json["error"]["message"]
    assert not (folder / "out.safetensors").exists()


def rows(*table):
    return pytest.mark.parametrize(("kind", "words", "source"), table, ids=[row[1] for row in table])


@pytest.mark.parametrize("make", [archive, legacy, safetensors, saved_by_torch])
def test_the_files_are_sound_before_they_are_damaged(make, tmp_path):
    converted(make(), tmp_path).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), {"weight": torch.zeros(4)})


@rows(
    ("corrupt", "begins with zeros", bytes(100)),
    ("truncated", "only 2 bytes", archive()[:2]),
    ("truncated", "only 5 bytes", legacy()[:5]),
    ("corrupt", "header of entry data/0", patched(archive(), LOCAL, 0, b"QK")),
    ("corrupt", "header of entry data/0", patched(archive(), LOCAL, 28, b"\xff\xff")),
    ("corrupt", "entry data/0 is missing", archive({"a/data/0": None})),
    ("corrupt", "contradicts itself", patched(archive(), CENTRAL, 0, b"QK")),
    ("corrupt", "contradicts itself", patched(archive(), CENTRAL, 42, b"\xff\xff")),
    ("corrupt", "contradicts itself", archive({"a/data/1": b"x" * 16}).replace(b"data/1", b"data/0")),
    ("corrupt", "two different folders", archive({"b/version": b"3"})),
    ("corrupt", "two sizes", patched(archive(), CENTRAL, 20, b"\x08")),
    ("corrupt", "directory ends too early", patched(archive(), CENTRAL, 24, b"\xff" * 4)),
    ("corrupt", "bytes were lost or added", patched(saved_by_torch(), END_64, 0, b"QK")),
    ("corrupt", "bytes were lost or added", saved_by_torch()[:-43] + saved_by_torch()[-42:]),
    ("corrupt", "lies outside", patched(archive(), END, 16, b"\xff\xff")),
    ("corrupt", "lies outside", patched(archive(), END, 10, b"\xff")),
    ("torchscript", "TorchScript", archive({"a/constants.pkl": b"."})),
    ("big-endian", "big-endian", archive({"a/byteorder": b"big"})),
    ("big-endian", "big-endian", legacy(little_endian=False)),
    ("corrupt", "list of storages", legacy(keys=("0",))),
    ("corrupt", "list of storages", legacy(keys=["0", 1])),
    ("corrupt", "list of storages", legacy(keys=["1"])),
    ("corrupt", "size that its pickle gives", legacy(count=3)),
    ("truncated", "inside its pickle", legacy()[:100]),
    ("truncated", f"found {len(legacy()) - 1}", legacy()[:-1]),
)
def test_torch_files(kind, words, source, tmp_path):
    assert_refused(source, tmp_path, kind, words)


@rows(
    ("corrupt", "should have 16 bytes, not 12", archive({"a/data/0": bytes(12)})),
    ("corrupt", "should have 16 bytes, not 20", archive({"a/data/0": bytes(20)})),
    ("corrupt", "needs 5 elements", archive(offset=1)),
    ("corrupt", "offset, shape and strides", archive(offset=-1)),
    ("corrupt", "offset, shape and strides", archive(offset=0.0)),
    ("corrupt", "offset, shape and strides", archive(strides=(1, 1))),
    ("corrupt", "not a sequence", archive(shape=4)),
    ("corrupt", "other than sizes", archive(shape=(4.0,))),
    ("corrupt", "other than sizes", archive(strides=(-1,))),
    ("limit", "dimensions", archive(shape=(1,) * 33, strides=(1,) * 33)),
    ("corrupt", "malformed", archive(label="store")),
    ("corrupt", "malformed", archive(kind="FloatStorage")),
    ("corrupt", "malformed", archive(key=0)),
    ("corrupt", "not a count", archive(numel=4.0)),
    ("corrupt", "not a count", legacy(numel=-4)),
    ("corrupt", "not a kind of storage", archive(kind=OrderedDict)),
    ("quantized", "quantized", archive(kind=torch.QInt8Storage)),
    ("old-torch", "views of storages", legacy(view=("1", 0, 4))),
)
def test_tensors_in_torch_files(kind, words, source, tmp_path):
    assert_refused(source, tmp_path, kind, words)


@rows(
    ("corrupt", "ends too early", b"]"),
    ("corrupt", "do not fit together", b"0" * 20),
    ("corrupt", "not an instruction", b"\xff."),
    ("corrupt", "not a set", b"](N\x90."),
    ("corrupt", "takes none", b"]Nb."),
    ("corrupt", "not a tuple", b"ca\nb\n]R."),
    ("corrupt", "not a mapping", b"]NNs."),
    ("corrupt", "not a list", b"}Na."),
    ("limit", "size of a dictionary key", pickle.dumps({(0,) * 100: None}, 2)),
    ("limit", "bits in a dictionary key", pickle.dumps({2**64: None}, 2)),
    ("limit", "nesting", b"(" * 300 + b"N."),
    ("limit", "nesting", b"N" + b"\x85" * 5000 + b"."),
    ("limit", "nesting", b"N" + b"\x85" * 150 + b"q\0h\0" + b"\x85" * 150 + b"\x86."),
)
def test_pickles(kind, words, source):
    with pytest.raises(CkptError, match=words) as caught:
        unpickle_whole(source, "test")
    assert caught.value.kind == kind


def test_a_pickle_that_is_cut_anywhere_asks_for_more():
    """That is how the pickles of a legacy file, whose length nothing records, are read."""
    whole = pickle.dumps(["héllo wörld", 70_000, 2.5, 2**70, OrderedDict()], 2)
    for end in range(len(whole)):
        with pytest.raises(CutShortError):
            unpickle(whole[:end], "test")


@rows(
    ("corrupt", "leave a gap", safetensors(nbytes=20, data_offsets=[4, 20])),
    ("corrupt", f"expected {len(safetensors())} bytes", safetensors(nbytes=20)),
    ("truncated", f"expected {len(safetensors())} bytes", safetensors(nbytes=12)),
    ("corrupt", "stands twice", safetensors('{"a": 1, "a": 2}')),
    ("corrupt", "known dtype", safetensors(dtype="F33")),
    ("dtype", "packed dtype", safetensors(dtype="F4")),
    ("corrupt", "does not match", safetensors(shape=[3])),
    ("corrupt", "does not match", safetensors(shape=[-2, -2])),
    ("limit", "dimensions", safetensors(shape=[4] + [1] * 32)),
    ("dtype", "cannot hold", archive(kind=torch.ComplexDoubleStorage, numel=1, shape=(1,))),
)
def test_safetensors_files(kind, words, source, tmp_path):
    assert_refused(source, tmp_path, kind, words)


def test_the_safetensors_library_has_the_last_word_here_and_at_a_url(tmp_path):
    raw, url = safetensors('{"__metadata__": {"step": 1}}', nbytes=0), f"memory://{tmp_path.name}/in"
    with fsspec.open(url, "wb") as file:
        file.write(raw)
    for source in (raw, url):
        assert_refused(source, tmp_path, "corrupt", "library rejects it")


def test_an_index_that_is_no_object():
    with pytest.raises(CkptError, match="not a JSON object"):
        parse_json(b"[]", "test", "index")


@pytest.mark.parametrize(
    ("limit", "words", "source"),
    [
        ("PICKLE_NBYTES", "size of its pickle", archive()),
        ("PICKLE_NBYTES", "size of its pickle", legacy()),
        ("PICKLE_NBYTES", "size of its pickle", corpus.source("dcp-fsdp2-w2")),
        ("HEADER_NBYTES", "size of its zip directory", archive()),
        ("TENSOR_COUNT", "number of tensors", safetensors(dtype="never parsed")),
        ("HEADER_NBYTES", "size of its header", safetensors()),
        ("JSON_VALUES", "values in its header", safetensors()),
    ],
    ids=["zip", "legacy", "dcp", "zip directory", "tensors", "header", "values"],
)
def test_limits_come_before_parsing(limit, words, source, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, 0)
    assert_refused(source, tmp_path, "limit", words)


def test_overlapping_entries_are_not_copied(tmp_path):
    too_long = struct.pack("<I", len(pickled()) + 50) * 2
    (tmp_path / "in.pt").write_bytes(archive().replace(struct.pack("<I", len(pickled())) * 2, too_long))
    with pytest.raises(CkptError, match="overlap"):
        checked_copy("out.pt", opened(tmp_path / "in.pt"))


def test_links_that_lead_in_a_circle_are_not_copied(tmp_path):
    (tmp_path / "again").symlink_to(".")
    with pytest.raises(CkptError, match="depth of its folders"):
        list(files_below(Location(str(tmp_path)), "out"))


def test_what_cannot_be_written_back():
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(CkptError, match="nested too deeply"):
        repickle(nested)
    with pytest.raises(TypeError, match="not a node"):
        repickle(object())


@rows(
    ("bad-settings", "key 'a' twice", '{"a": 1, "a": 2}'),
    ("bad-settings", "not valid JSON", '{"a": 1'),
    ("bad-settings", "not valid YAML", "a: [1"),
    ("limit", "its nesting", "[" * 5000 + "]" * 5000),
    ("limit", r"its nesting \(201\)", "[" * 300 + "]" * 300),
    ("limit", r"number of values \(", str([0] * 10_001)),
    ("limit", "not plain JSON", "#" * 2**21),
    (
        "limit",
        "aliases expanded",
        "0: &0 {a: 1}\n" + "".join(f"{n + 1}: &{n + 1} {{<<: [*{n}, *{n}]}}\n" for n in range(15)),
    ),
    ("not-found", "no such file", None),
)
def test_settings_files(kind, words, source, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JSON_VALUES", 10_000)
    path = tmp_path / ("in.json" if str(source).startswith(("[", "{")) else "in.yaml")
    path.mkdir() if source is None else path.write_text(source)
    with pytest.raises(CkptError, match=words) as caught:
        read_settings(Location(str(path)))
    assert caught.value.kind == kind


def metadata(change):
    def damage(folder):
        saved = pickle.loads((folder / ".metadata").read_bytes())
        change(saved, saved.state_dict_metadata["weight"], *saved.storage_data.values())
        (folder / ".metadata").write_bytes(pickle.dumps(saved))

    return damage


def content(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def chunk(value):
    def damage(folder):
        torch.save(value, folder / "__0_0.distcp")
        metadata(lambda _, __, place: vars(place).update(length=(folder / "__0_0.distcp").stat().st_size))(folder)

    return damage


@rows(
    ("dcp-per-rank", "for each rank", lambda folder: (folder / ".metadata").rename(folder / "__0.metadata")),
    ("corrupt", "expected the metadata", content(".metadata", lambda _: pickle.dumps({}))),
    ("truncated", "bytes, found", content("__0_0.distcp", lambda raw: raw[:-1])),
    ("dcp-safetensors", "safetensors variant", content("__0_0.distcp", lambda raw: safetensors(nbytes=len(raw)))),
    ("dcp-transform", "compressed", metadata(lambda _, __, place: vars(place).update(transform_descriptors=["zstd"]))),
    ("dtype", "not read", metadata(lambda _, tensor, __: vars(tensor.properties).update(dtype=torch.qint8))),
    ("corrupt", "no place", metadata(lambda _, tensor, __: vars(tensor.chunks[0]).update(offsets=(1,)))),
    ("corrupt", "too small", metadata(lambda _, __, place: vars(place).update(length=8))),
    ("corrupt", "cannot be put together", metadata(lambda _, tensor, __: vars(tensor).update(size=(5,)))),
    ("corrupt", "float32 chunk", chunk(torch.zeros(5))),
    ("corrupt", "float32 chunk", chunk(torch.zeros(4, dtype=torch.int32))),
    ("corrupt", "float32 chunk", chunk([0.0] * 4)),
)
def test_distributed_checkpoints(kind, words, source, tmp_path):
    dcp.save({"weight": torch.zeros(4)}, checkpoint_id=tmp_path / "saved")
    source(tmp_path / "saved")
    assert_refused(tmp_path / "saved", tmp_path, kind, words)
