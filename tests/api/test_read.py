"""One tensor, or a slice of one, from an open checkpoint."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from safetensors.torch import save_file

import ckpt_cli
from ckpt_cli.core.io import system
from support import corpus

# Beside the data, a zip entry's header is read once, to find where its data starts.
HEADER_NBYTES = 30


@pytest.fixture
def reads(monkeypatch):
    sizes, read_at = [], system.read_at
    monkeypatch.setattr(system, "read_at", lambda file, out, at: sizes.append(len(out)) or read_at(file, out, at))
    return sizes


@pytest.mark.parametrize("case", ["z2-bf16-w3", "z3-bf16-w3", "safetensors"])
def test_only_the_wanted_bytes_are_read(case, reads):
    is_file = case == "safetensors"
    wanted = corpus.expected("z2-bf16-w3" if is_file else case)
    path = corpus.CORPUS / "z2-bf16-w3/expected.safetensors" if is_file else corpus.source(case)
    matrices = [name for name, tensor in wanted.items() if tensor.ndim == 2]
    assert matrices
    for name in matrices:
        for index in (..., 1, np.s_[2:4]):
            checkpoint = ckpt_cli.open_checkpoint(path)
            reads.clear()
            found = checkpoint.read(name, index)
            np.testing.assert_array_equal(found, wanted[name].numpy()[index], strict=True)
            assert found.nbytes <= sum(reads) <= found.nbytes + (0 if is_file else 3 * HEADER_NBYTES)


@pytest.mark.parametrize("case", ["z3-bf16-w3", "dcp-fsdp2-w2"])
def test_any_index_gives_what_numpy_gives(case):
    checkpoint = ckpt_cli.open_checkpoint(corpus.source(case))
    wanted = {name: tensor.numpy() for name, tensor in corpus.expected(case).items()}

    @settings(max_examples=150)
    @given(st.data())
    def check(data):
        name = data.draw(st.sampled_from(sorted(wanted)))
        index = data.draw(basic_indices(wanted[name].shape))
        found = checkpoint.read(name, index)
        np.testing.assert_array_equal(found, np.asarray(wanted[name][index]), strict=True)
        assert found.flags.writeable
        assert found.flags.c_contiguous

    check()


def test_dtypes_that_numpy_lacks_are_widened_exactly(tmp_path):
    values = torch.randn(3, 4, 5)
    tensors = {str(dtype): values.to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float16)}
    save_file(tensors | {"step": torch.tensor(7), "none": torch.empty(0, 2)}, tmp_path / "in.safetensors")
    checkpoint = ckpt_cli.open_checkpoint(tmp_path / "in.safetensors")
    for name, tensor in tensors.items():
        found = torch.from_numpy(checkpoint.read(name, np.s_[1:, ..., ::2]))
        assert found.dtype == (torch.float16 if tensor.dtype == torch.float16 else torch.float32)
        assert torch.equal(found.float(), tensor.float()[1:, ..., ::2])
    assert (checkpoint.read("step"), checkpoint.read("none").shape) == (7, (0, 2))


def test_a_checksum_is_compared_when_it_is_free_or_asked_for(tmp_path):
    torch.save({"w": torch.zeros(4, 4)}, tmp_path / "in.pt")
    corpus.flip_bit(tmp_path / "in.pt", corpus.entry_offset(tmp_path / "in.pt", "data/0") + 60)
    checkpoint = ckpt_cli.open_checkpoint(tmp_path / "in.pt")
    assert not checkpoint.read("w", 0).any()
    for index, verify in ((..., False), (0, True)):
        with pytest.raises(ckpt_cli.DamagedError, match="CRC-32"):
            checkpoint.read("w", index, verify=verify)


@pytest.mark.parametrize(
    ("name", "index", "error", "words"),
    [
        ("v", ..., ckpt_cli.CkptError, "no tensor named v"),
        ("w", 4, IndexError, "4 is outside dimension 0"),
        ("w", (0, 0, 0), IndexError, "the tensor has 2"),
        ("w", [0, 1], TypeError, "found list"),
        ("w", True, TypeError, "found bool"),
        ("w", (..., ...), TypeError, "one ellipsis"),
    ],
)
def test_what_cannot_be_read(name, index, error, words, tmp_path):
    save_file({"w": torch.zeros(4, 4)}, tmp_path / "in.safetensors")
    with pytest.raises(error, match=words):
        ckpt_cli.open_checkpoint(tmp_path / "in.safetensors").read(name, index)
