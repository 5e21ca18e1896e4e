"""Reading from and writing to a real S3 server."""

import itertools
import sys

import pytest
import s3fs
import torch
from safetensors.torch import load, load_file, save_file

from ckpt_cli.core.io import retry
from ckpt_cli.core.io.remote import location_of
from support import corpus, synthetic
from support.cli import ckpt
from support.s3 import KEY, SECRET, running_s3


@pytest.fixture(scope="module")
def server():
    with running_s3() as s3, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.env.items():
            patch.setenv(name, value)
        patch.setattr(retry, "FIRST_DELAY_S", 0.001)
        patch.setattr(s3fs.S3FileSystem, "retries", 1)  # so that it is our retries that are tested
        patch.setattr(s3fs.S3FileSystem, "cachable", False)
        yield s3


@pytest.fixture
def s3(server):
    server.fault = lambda request: None
    return server


@pytest.fixture(scope="module")
def large(server, tmp_path_factory):
    run = tmp_path_factory.mktemp("large") / "run"
    weights = synthetic.stage_3(run, 4, [3_000_001, 17, 1_500_000])
    return run, server.upload(run, "large"), weights


@pytest.mark.parametrize(
    "case",
    [
        "z2-bf16-w2-three-tags",
        "hf-llama-z3",
        "z0-bf16-w2",
        "dcp-tp-dim1-w2",
        "universal-z3-bf16-w2",
        "z3-bf16-w2-python-writer",
    ],
)
def test_layouts_read_the_same_from_a_url(case, s3, tmp_path):
    url = s3.upload(corpus.source(case), case)
    ckpt("convert-zero", url, tmp_path / "remote", "--strict").expect(0)
    ckpt("convert-zero", corpus.source(case), tmp_path / "local").expect(0)
    assert corpus.snapshot(tmp_path / "remote") == corpus.snapshot(tmp_path / "local")


def test_only_the_needed_bytes_are_fetched(s3, large, tmp_path):
    run, url, weights = large
    total = sum(path.stat().st_size for path in run.rglob("*.pt"))
    s3.served_nbytes = 0
    assert ckpt("inspect", url, "--json").expect(0).json["path"] == "s3://bucket/large/tag"
    assert 0 < s3.served_nbytes < total / 1000
    s3.served_nbytes = 0
    ckpt("convert-zero", url, tmp_path / "out.safetensors").expect(0)
    assert 0.33 < s3.served_nbytes / total < 0.34
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), weights)


def test_the_client_has_a_connection_for_each_request_in_flight(s3):
    location = location_of(s3.upload(corpus.source("z3-bf16-w3"), "pool"))
    assert location.is_folder()
    assert location.filesystem.s3.meta.config.max_pool_connections >= 64


def test_every_command_takes_urls(s3, tmp_path):
    url = s3.upload(corpus.source("z3-bf16-w3"), "every")
    ckpt("convert-zero", url, "s3://bucket/every-out/model.safetensors").expect(0)
    ckpt("inspect", url, "--verify").expect(0)
    ckpt("diff-state", url, "s3://bucket/every-out").expect(0)
    ckpt("load-mismatch", url, "s3://bucket/every-out/model.safetensors").expect(0)
    assert ckpt("restore", url, "--json").expect(0).json["tag"] == "global_step3"


@pytest.mark.parametrize("fault", [500, 503, "short"])
def test_transient_faults_are_retried(fault, s3, tmp_path):
    url, seen = s3.upload(corpus.source("z3-bf16-w3"), "flaky"), set()

    def first_try_fails(request):
        asked = (request.method, request.path, request.headers.get("Range"))
        is_first = asked not in seen
        seen.add(asked)
        return fault if is_first and (asked[2] or request.method == "PUT") else None

    s3.fault = first_try_fails
    ckpt("convert-zero", url, f"s3://bucket/flaky-{fault}/out.safetensors").expect(0)
    s3.fault = lambda request: None
    corpus.assert_same_bits(load(s3.contents(f"flaky-{fault}")["out.safetensors"]), corpus.expected("z3-bf16-w3"))


@pytest.mark.parametrize("format_name", ["safetensors", "torch"])
def test_upload_equals_a_local_output_and_its_index_comes_last(format_name, s3, large, tmp_path):
    flags = ["--format", format_name, "--max-shard-size", "12000005"]
    ckpt("convert-zero", large[0], tmp_path / "out", *flags).expect(0)
    parts = itertools.count()
    s3.fault = lambda request: 500 if "partNumber" in request.args and next(parts) < 4 else None
    ckpt("convert-zero", large[0], f"s3://bucket/{format_name}", *flags).expect(0)
    assert [path for method, path, _ in s3.requests if method in ("PUT", "POST")][-1].endswith(".index.json")
    assert s3.contents(format_name) == corpus.snapshot(tmp_path / "out")
    assert ckpt("convert-zero", large[0], f"s3://bucket/{format_name}", "--json").expect(2).kinds("error") == ["exists"]
    ckpt("convert-zero", corpus.source("z2-bf16-w3"), f"s3://bucket/{format_name}", "--force").expect(0)
    assert list(s3.contents(format_name)) == ["model.safetensors"]


def test_a_corrupt_source_publishes_nothing(s3, tmp_path):
    synthetic.stage_3(tmp_path / "run", 2, [3_000_000, 5], moments=False)
    corpus.flip_master_bit(corpus.only(tmp_path, "*rank_1*optim*"))
    result = ckpt("convert-zero", tmp_path / "run", "s3://bucket/never", "--max-shard-size", "1MB", "--json").expect(2)
    assert result.kinds("error") == ["crc-mismatch"]
    assert s3.contents("never") == {}
    assert not [
        each for each in s3.client.list_multipart_uploads(Bucket="bucket").get("Uploads", []) if "never" in each["Key"]
    ]


def test_credentials_never_appear(s3):
    url = s3.upload(corpus.source("z2-bf16-w3"), "private")
    s3.fault = lambda request: 403
    for target in (url, f"s3://{KEY}:{SECRET}@bucket/private", f"nosuch://{KEY}:hunter2@host/run?token=hunter2"):
        result = ckpt("inspect", target, "--json", "--debug")
        assert result.code == 2
        assert not any(secret in result.out + result.err for secret in (KEY, SECRET, "hunter2"))


def test_a_missing_back_end_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert 'pip install ".[gcs]"' in ckpt("inspect", "gs://bucket/run").expect(2).err


def test_the_parts_of_an_upload_are_of_one_size(s3, tmp_path):
    sizes = {}

    def note(request):
        if "partNumber" in request.args and request.path.endswith("/model.safetensors"):
            nbytes = request.headers.get("X-Amz-Decoded-Content-Length", request.content_length)
            sizes[int(request.args["partNumber"])] = int(nbytes)

    tensors = {f"w{at}": torch.rand(1_300_001 + at).to([torch.float32, torch.float16][at % 2]) for at in range(10)}
    save_file(tensors, tmp_path / "mixed.safetensors")
    s3.fault = note
    ckpt(
        "convert-zero", tmp_path / "mixed.safetensors", "s3://bucket/parts/model.safetensors", "--dtype", "bf16"
    ).expect(0)
    assert [sizes[number] for number in sorted(sizes)][:-1] == [8 << 20] * 3
    wanted = {name: each.bfloat16() for name, each in tensors.items()}
    corpus.assert_same_bits(load(s3.contents("parts")["model.safetensors"]), wanted)
