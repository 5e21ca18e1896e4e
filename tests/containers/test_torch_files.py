"""Our readers and writer against real `torch.save` and `torch.load`."""

import io
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from ckpt_cli.core import dtypes
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.containers.safetensors_file import read_safetensors
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.data.pieces import InMemory, Zeros, chain
from ckpt_cli.core.stream.reader import Reader
from support.cli import ckpt
from support.corpus import assert_same_bits, raw_bytes
from support.reading import materialise, opened, write

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def noise(name, numel, seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = dtypes.BY_NAME[name].itemsize
    raw = torch.randint(2 if name == "bool" else 256, (numel * size,), dtype=torch.uint8, generator=generator)
    return raw.view(getattr(torch, name))


@st.composite
def views(draw):
    """Tensors with any offset and strides, several on one storage."""
    name = draw(st.sampled_from(sorted(dtypes.BY_NAME)))
    storage = noise(name, 5000, draw(st.integers(0, 99)))
    found = {}
    for index in range(draw(st.integers(1, 3))):
        shape = draw(st.lists(st.integers(0, 5), max_size=4))
        strides = [draw(st.sampled_from([0, 1, 2, 3, 5, 20, 300])) for _ in shape]
        found[f"view{index}"] = storage.as_strided(shape, strides, draw(st.integers(0, 50)))
    return found


@settings(max_examples=250)
@given(views(), st.booleans(), st.sampled_from([2, 4, 5]), st.data())
def test_reads_any_view_that_torch_saved(tmp_path_factory, tensors, is_zip, protocol, data):
    path = tmp_path_factory.getbasetemp() / "views.pt"
    torch.save(tensors, path, _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol)
    saved = read_torch(opened(path))
    assert_same_bits({name: materialise(each.data, each.shape) for name, each in saved.items()}, tensors)
    first = saved["view0"]
    start = data.draw(st.integers(0, first.numel))
    stop = data.draw(st.integers(start, first.numel))
    with Reader() as reader:
        (part,) = reader.read((first.data, start, stop))
    size = first.dtype.itemsize
    assert bytes(part) == (raw_bytes(tensors["view0"]) if first.numel else b"")[start * size : stop * size]


@given(views())
def test_writes_back_views_and_their_sharing(tmp_path_factory, tensors):
    folder = tmp_path_factory.getbasetemp()
    torch.save(tensors, folder / "before.pt")
    path = write(torch_file("after.pt", read_torch(opened(folder / "before.pt"))), folder)
    loaded = torch.load(path, weights_only=True, mmap=True)
    assert_same_bits(loaded, tensors)
    assert [each.stride() for each in loaded.values()] == [each.stride() for each in tensors.values()]
    assert len({each.untyped_storage().data_ptr() for each in loaded.values()}) == 1
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("name", sorted(each.name for each in dtypes.BY_SAFETENSORS_CODE.values()))
def test_safetensors_dtypes_agree_with_the_library(name, tmp_path):
    tensors = {"matrix": noise(name, 12).view(3, 4), "scalar": noise(name, 1)[0], "empty": noise(name, 8)[:0].clone()}
    save_file(tensors, tmp_path / "in.safetensors")
    saved = read_safetensors(opened(tmp_path / "in.safetensors"))
    assert_same_bits({key: materialise(each.data, each.shape) for key, each in saved.items()}, tensors)
    if name not in ("float16", "bfloat16"):
        ckpt("convert-zero", tmp_path / "in.safetensors", tmp_path / "out.safetensors").expect(0)
        assert_same_bits(load_file(tmp_path / "out.safetensors"), tensors)


def test_large_transposed_and_channels_last_tensors_span_many_windows(tmp_path):
    tensors = {
        "transposed": torch.randn(1500, 900).t(),
        "channels_last": torch.randn(300, 160, 5, 5).to(memory_format=torch.channels_last),
        "columns": torch.randn(3000, 400)[:, 7:19],
    }
    torch.save(tensors, tmp_path / "in.pt")
    ckpt("convert-zero", tmp_path / "in.pt", tmp_path / "out.safetensors").expect(0)
    assert_same_bits(load_file(tmp_path / "out.safetensors"), tensors)


def test_parameters_attributes_and_file_objects(tmp_path):
    marked = torch.arange(3.0)
    marked.ds_id = "0_7"
    buffer = io.BytesIO()
    torch.save({"parameter": torch.nn.Parameter(torch.ones(2)), "marked": marked}, buffer)
    (tmp_path / "renamed").write_bytes(buffer.getvalue())
    loaded = torch.load(write(torch_file("out.pt", read_torch(opened(tmp_path / "renamed"))), tmp_path))
    assert isinstance(loaded["parameter"], torch.nn.Parameter)
    assert loaded["parameter"].requires_grad
    assert (loaded["marked"].ds_id, loaded["marked"].tolist()) == ("0_7", [0, 1, 2])


def test_file_without_crcs_is_not_checkable_rather_than_corrupt(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weight": torch.ones(4)}, tmp_path / "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    result = ckpt("inspect", tmp_path / "in.pt", "--verify").expect(0)
    assert "Not checkable" in result.out
    assert "Verified" not in result.out
    assert "not checkable" in ckpt("convert-zero", tmp_path / "in.pt", tmp_path / "out.pt").expect(0).out


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.empty(3, device="meta"), "meta device"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "not read"),
    ],
)
def test_tensors_that_we_cannot_give_exactly_are_refused_by_name(tensor, words, tmp_path):
    torch.save({"fine": torch.ones(2), "odd": tensor()}, tmp_path / "in.pt")
    result = ckpt("convert-zero", tmp_path / "in.pt", tmp_path / "out.pt").expect(2)
    assert "odd" in result.err
    assert words in result.err


def test_compressed_archive_is_refused(tmp_path):
    torch.save({"weight": torch.ones(400)}, tmp_path / "in.pt")
    with (
        zipfile.ZipFile(tmp_path / "in.pt") as old,
        zipfile.ZipFile(tmp_path / "new.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert ckpt("inspect", tmp_path / "new.pt", "--json").expect(2).kinds("error") == ["compressed-zip"]


@pytest.mark.slow
def test_entries_over_4_gib(tmp_path):
    """Both ways: torch maps what we wrote, and we read what torch saved."""
    size = 2**32 + 4096
    big = chain([InMemory(b"head"), Zeros(dtypes.UINT8, size - 8), InMemory(b"tail")])
    ours = write(
        torch_file("ours.pt", {"big": TorchTensor.of(big), "after": TorchTensor.of(InMemory(b"end"))}), tmp_path
    )
    theirs = tmp_path / "theirs.pt"
    try:
        loaded = torch.load(ours, mmap=True, weights_only=True)
        assert (len(loaded["big"]), bytes(loaded["big"][-4:]), bytes(loaded["after"])) == (size, b"tail", b"end")
        torch.save({"tail": loaded["big"][-4:], "after": loaded["after"]}, theirs)
        del loaded
        ours.unlink()
        ckpt("convert-zero", theirs, tmp_path / "out.safetensors").expect(0)  # checks the CRC of all 4 GiB
        assert {name: bytes(each) for name, each in load_file(tmp_path / "out.safetensors").items()} == {
            "tail": b"tail",
            "after": b"end",
        }
    finally:
        ours.unlink(missing_ok=True)
        theirs.unlink(missing_ok=True)
