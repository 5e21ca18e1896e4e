"""Past a limit, the refusal is clean under a 1 GiB memory cap."""

import json
import pickle
import struct
import zipfile

import pytest
import torch

from support.cli import ckpt_process

CAPPED = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))"
HUGE = struct.pack("<Q", 2**40)


def archive(pickled):
    def write(path):
        with zipfile.ZipFile(path, "w") as out:
            out.writestr("archive/data.pkl", b"\x80\x02" + pickled() + b".")

    return write


def safetensors(header):
    def write(path):
        text = header().encode()
        path.write_bytes(struct.pack("<Q", len(text)) + text)

    return write


def sparse_header(path):
    with open(path, "wb") as out:
        out.write(struct.pack("<Q", 2**31) + b"{")
        out.truncate(2**31 + 8)


def doubling(leaf):
    """Each level holds the one before it twice."""
    return leaf + b"q\x00" + b"".join(b"h%c\x86q%c" % (level, level + 1) for level in range(80))


EMPTY = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
FILES = {
    "pickle size": (archive(lambda: b"N0" * (65 * 2**20)), "limit"),
    "instructions": (archive(lambda: b"}" * 30_000_000), "limit"),
    "sets": (archive(lambda: b"\x8f" * 9_000_000), "limit"),
    "nested tuples": (archive(lambda: b"N" + b"\x85" * 1_000_000), "limit"),
    "nested marks": (archive(lambda: b"(" * 1_000_000), "limit"),
    "nested key": (archive(lambda: b"}N" + b"\x85" * 1_000_000 + b"Ns"), "limit"),
    "expansion": (archive(lambda: doubling(b"N\x85")), "limit"),
    "expanding key": (archive(lambda: b"}" + doubling(b"N\x85") + b"Ns"), "limit"),
    "memo index": (archive(lambda: b"Nr\xff\xff\xff\x7f"), "corrupt"),
    "length past the end": (archive(lambda: b"\x8e" + HUGE), "corrupt"),
    "integer": (archive(lambda: pickle.dumps(1 << 10**6, 2)[2:-1]), "limit"),
    "broadcast": (lambda path: torch.save({"weight": torch.ones(1).expand(2**50)}, path), "limit"),
    "header size": (sparse_header, "limit"),
    "header past the end": (lambda path: path.write_bytes(HUGE + b"{}"), "truncated"),
    "header nesting": (safetensors(lambda: '{"a":' + "[" * 1_000_000), "corrupt"),
    "header values": (safetensors(lambda: '{"a":[' + "{}," * 20_000_000 + "0]}"), "limit"),
    "tensor count": (safetensors(lambda: json.dumps(dict.fromkeys(map(str, range(500_001)), EMPTY))), "limit"),
    "tensor past the end": (
        safetensors(lambda: json.dumps({"a": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}})),
        "truncated",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_refused_under_a_memory_cap(name, tmp_path):
    write, kind = FILES[name]
    write(tmp_path / "in")
    result = ckpt_process("convert-zero", tmp_path / "in", tmp_path / "out.pt", "--json", prelude=CAPPED)
    (tmp_path / "in").unlink()
    assert result.expect(2).kinds("error") == [kind]


@pytest.mark.parametrize("key", ["dp_world_size", "mp_world_size"])
def test_rank_counts(key, tmp_path):
    torch.save(
        {"module": {}, "param_shapes": [] if key == "dp_world_size" else None, key: 2**40},
        tmp_path / "mp_rank_00_model_states.pt",
    )
    result = ckpt_process("inspect", tmp_path, "--json", prelude=CAPPED)
    assert result.expect(2).kinds("error") == ["limit"]


def test_limits_can_be_raised(tmp_path):
    torch.save({"weight": torch.ones(1).expand(2**32)}, tmp_path / "in.pt")
    assert ckpt_process("inspect", tmp_path / "in.pt", "--json").expect(2).kinds("error") == ["limit"]
    assert (
        ckpt_process("inspect", tmp_path / "in.pt", "--json", env={"CKPT_LIMIT_SCALE": "4"})
        .expect(0)
        .json["parameters"]
        == 2**32
    )
