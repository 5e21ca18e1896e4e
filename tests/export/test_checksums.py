"""What ckpt writes as safetensors can be verified, and so can a Megatron save with its manifest."""

import hashlib
import json
import zlib

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support.cli import ckpt


@pytest.fixture
def source(tmp_path):
    save_file({"a.weight": torch.rand(700, 1000), "b.steps": torch.arange(5)}, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


def test_a_file_has_the_same_checksum_on_a_disk_and_at_a_url(source, tmp_path):
    url = f"memory://{tmp_path.name}/out.safetensors"
    for out in (tmp_path / "out.safetensors", url):
        ckpt("export", source, out, "--dtype", "bf16").expect(0)
    content = (tmp_path / "out.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    assert json.loads(content[8:start])["__metadata__"]["ckpt_crc32"] == f"{zlib.crc32(content[start:]):08x}"
    with fsspec.open(url) as file:
        assert file.read() == content


def test_an_edit_under_the_old_metadata_is_found_and_named(source, tmp_path):
    out, again = tmp_path / "out.safetensors", tmp_path / "again.safetensors"
    ckpt("export", source, out).expect(0)
    assert ckpt("inspect", out, "--verify", "--json").expect(0).json["verify"]["not_checkable"] == []
    with safe_open(out, "pt") as file:
        metadata = file.metadata()
    save_file(
        {name: each + 1 for name, each in load_file(out).items()}, edited := tmp_path / "edited.safetensors", metadata
    )
    assert ckpt("inspect", edited, "--verify", "--json").expect(1).kinds("problems") == ["crc-mismatch"]
    assert "old metadata" in ckpt("export", edited, again).expect(2).err
    ckpt("export", edited, again, "--no-crc").expect(0)
    ckpt("inspect", again, "--verify").expect(0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_megatrons_manifest_is_checked(tmp_path):
    dcp.save({"weight": torch.rand(9, 9)}, checkpoint_id=tmp_path, no_dist=True)
    (tmp_path / "notes.txt").write_text("as saved")
    digests = {each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in tmp_path.iterdir()}
    (tmp_path / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": digests}))
    assert ckpt("inspect", tmp_path, "--verify", "--json").expect(0).json["verify"]["not_checkable"] == []
    (tmp_path / "notes.txt").write_text("changed")
    assert ckpt("inspect", tmp_path, "--verify", "--json").expect(1).kinds("problems") == ["crc-mismatch"]
