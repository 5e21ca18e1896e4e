"""Reading over HTTP, from Python's own server and from ones that behave as others do."""

import io
import re
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from safetensors.numpy import save_file
from safetensors.torch import load_file

from ckpt_cli.core.io import retry
from support import corpus
from support.cli import ckpt

CASE = "z3-bf16-w3"
USUAL = {"ranges": True, "shift": 0, "hides_with": None, "page": None, "fault": lambda path: None}


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_head(self):
        server, path = self.server, Path(self.translate_path(self.path))
        if status := server.fault(self.path) or (not path.is_file() and server.hides_with):
            return self.send_error(status)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if path.is_dir() and server.page and urlsplit(self.path).path.endswith("/"):
            return self.answer(200, server.page(path).encode(), {"Content-Type": "text/html"})
        if not (asked and server.ranges and path.is_file()):
            return super().send_head()
        start, last = (int(each) + server.shift for each in asked.groups())
        return self.answer(206, path.read_bytes()[start : last + 1], {"Content-Range": f"bytes {start}-{last}/*"})

    def answer(self, status, body, headers):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        return io.BytesIO(body)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    run = Path(shutil.copytree(corpus.source(CASE), root / "run"))
    (run / "global_step3").rename(run / "step #3 & 50%")
    (run / "latest").write_text("step #3 & 50%")
    shutil.copytree(corpus.source("z2-bf16-w2-three-tags"), root / "tags", ignore=shutil.ignore_patterns("latest"))
    ckpt("convert-zero", run, root / "model", "--max-shard-size", "2KB").expect(0)
    (root / "model/config.json").write_text("{}")
    save_file({"a": np.ones(300_000, np.float32)}, root / "large.safetensors")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root))
    server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY_S", 0)
    vars(running).update(USUAL)
    return running


def assert_converts(url, tmp_path):
    ckpt("convert-zero", url, tmp_path / "out", "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out/model.safetensors"), corpus.expected(CASE))


def error_of(*command):
    error = ckpt(*command, "--json").expect(2).json["error"]
    return error["kind"], f"{error['message']} {error['hint']}"


@pytest.mark.parametrize("path", ["run", "run/", "run/step%20%233%20%26%2050%25", "run/latest", "model"])
def test_a_listed_folder_reads_as_a_local_one(path, server, tmp_path):
    assert_converts(f"{server.url}/{path}", tmp_path)
    assert (tmp_path / "out/config.json").exists() == (path == "model")


def test_every_command_takes_a_folder(server):
    ckpt("inspect", f"{server.url}/run", "--verify").expect(0)
    ckpt("diff-state", f"{server.url}/run", f"{server.url}/model").expect(0)
    ckpt("load-mismatch", f"{server.url}/run", f"{server.url}/model").expect(0)
    assert ckpt("restore", f"{server.url}/run", "--json").expect(0).json["tag"] == "step #3 & 50%"


@pytest.mark.parametrize("link", ["{}", "./{}", "/model/{}"])
def test_links_that_are_not_files_are_passed_over(link, server, tmp_path):
    others = ["?C=N;O=D", "../", "/", "#top", "/icons/a.gif", "gone.safetensors"]
    server.page = lambda folder: "".join(
        f'<a href="{each}">x</a>' for each in [*others, *(link.format(file.name) for file in folder.iterdir())]
    )
    assert_converts(f"{server.url}/model", tmp_path)


def test_a_token_reaches_every_file_and_no_message(server, tmp_path):
    server.fault = lambda path: None if path.endswith("?token=hunter2") else 403
    assert_converts(f"{server.url}/run?token=hunter2", tmp_path)
    result = ckpt("inspect", f"{server.url}/nothing?token=hunter2", "--debug")
    assert result.code == 2
    assert "hunter2" not in result.err


@pytest.mark.parametrize(("status", "kind"), [(404, "not-found"), (403, "permission")])
def test_without_listings_a_folder_is_explained_and_an_index_is_read(status, kind, server, tmp_path):
    server.hides_with = status
    found, words = error_of("inspect", f"{server.url}/model")
    assert found == kind
    assert f"the server answers {status}" in words
    assert "only if the server lists it" in words
    assert_converts(f"{server.url}/model/model.safetensors.index.json", tmp_path)


def test_a_page_is_not_called_an_empty_folder(server):
    server.page = lambda folder: "<h1>Welcome</h1>"
    assert "web page that lists no files" in error_of("inspect", f"{server.url}/run")[1]


def test_without_ranges_small_files_are_read_and_large_ones_explained(server, tmp_path):
    server.ranges = False
    assert_converts(f"{server.url}/run", tmp_path)
    assert "does not follow `Range`" in error_of("inspect", f"{server.url}/large.safetensors")[1]


def test_another_range_than_the_one_asked_for_is_not_taken(server):
    server.shift = 4
    assert "does not follow `Range`" in error_of("inspect", f"{server.url}/large.safetensors")[1]


@pytest.mark.parametrize("failing", ["/model", "/model/", "-00002-of-", "config.json"])
def test_a_busy_server_is_not_said_to_lack_the_file(failing, server, tmp_path):
    server.fault = lambda path: 503 if failing in path else None
    kind, words = error_of("convert-zero", f"{server.url}/model", tmp_path / "out")
    assert kind == "io"
    assert "the server answers 503" in words


@pytest.mark.parametrize(
    ("path", "failing"),
    [("tags", "/global_step10"), ("tags", "/best"), ("model/model.safetensors.index.json", "/model/")],
)
def test_a_folder_that_is_busy_is_not_passed_over(path, failing, server, tmp_path):
    """Otherwise an older tag would be converted, or the config be left out, with exit 0."""
    server.fault = lambda path: 503 if path.endswith((failing, f"{failing}/")) else None
    assert "the server answers 503" in error_of("convert-zero", f"{server.url}/{path}", tmp_path / "out")[1]


def test_a_passing_503_is_retried(server, tmp_path):
    seen = []
    server.fault = lambda path: seen.append(path) or (503 if seen.count(path) < 4 else None)
    assert_converts(f"{server.url}/run", tmp_path)


def test_a_listed_file_that_is_refused_is_not_called_missing(server):
    server.fault = lambda path: 403 if "-00002-of-" in path else None
    assert error_of("inspect", f"{server.url}/model")[0] == "permission"


def test_a_server_that_has_stopped_is_not_said_to_lack_the_file(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as deaf:
        deaf.server_bind()
        kind, words = error_of("inspect", f"http://127.0.0.1:{deaf.server_port}/run")
    assert kind == "io"
    assert "connect" in words.lower()


def test_an_output_is_refused(server, tmp_path):
    source = corpus.source(CASE)
    assert "can only be read" in error_of("convert-zero", source, f"{server.url}/out.safetensors")[1]
    assert "can only be read" in error_of("restore", source, "--to", f"{server.url}/copy")[1]
    assert "can only be read" in error_of("inspect", source, "--report", f"{server.url}/report.md")[1]


def test_a_missing_back_end_names_its_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    assert 'pip install ".[azure]"' in error_of("inspect", "abfs://container/run")[1]
